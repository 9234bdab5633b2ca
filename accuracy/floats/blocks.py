"""Block formats as data: narrow elements that share a scale."""

from __future__ import annotations

from dataclasses import dataclass

from accuracy.errors import AccuracyError
from accuracy.floats import formats as f
from accuracy.floats.formats import Format


@dataclass(frozen=True)
class BlockFormat:
    """Each value is an `element` times its block's `scale`.

    `block` gives a block's size in the last dimensions, where −1 is the whole of one: `(32,)` is
    a group, `(-1,)` a row and `(128, 128)` a tile. With `()` the tensor is one block.
    """

    name: str
    element: Format
    scale: Format
    block: tuple[int, ...]
    #: The format of one more scale for the whole tensor, which brings the others into range.
    tensor_scale: Format | None = None
    #: Each block also has an offset in the format of its scale, and integer elements in two's
    #: complement that span it from its least value to its greatest.
    affine: bool = False

    def __post_init__(self) -> None:
        if problem := _problem(self):
            raise AccuracyError(f"{self.name!r} is no block format: {problem}")
        object.__setattr__(self, "block", tuple(self.block))


def _problem(fmt: BlockFormat) -> str | None:
    parts = {"element": fmt.element, "scale": fmt.scale}
    if fmt.tensor_scale is not None:
        parts["tensor_scale"] = fmt.tensor_scale
    for role, part in parts.items():
        if not isinstance(part, Format):
            return f"{role} must be a Format, as format_of gives, not {part!r}"
    sizes = fmt.block if isinstance(fmt.block, tuple | list) else [None]
    if not all(isinstance(size, int) and (size > 0 or size == -1) for size in sizes):
        return f"block must be a tuple of positive sizes or -1, such as (32,), not {fmt.block!r}"
    if not fmt.element.has_sign:
        return f"{fmt.element.name} has no sign and no zero, so it can only be a scale"
    if fmt.affine and fmt.element.last_code != fmt.element.largest:
        return f"an affine format needs integer elements, not {fmt.element.name}"
    if fmt.affine and (fmt.tensor_scale or fmt.scale.precision == 1):
        return "an affine format needs one level of scales, which are not just powers of two"
    return None


def _microscaling(name: str, element: Format) -> BlockFormat:
    return BlockFormat(name, element, scale=f.FLOAT8_E8M0FNU, block=(32,))


BLOCK_FORMATS = (
    _microscaling("mxfp8", f.FLOAT8_E4M3FN),
    _microscaling("mxfp8_e5m2", f.FLOAT8_E5M2),
    _microscaling("mxfp6", f.FLOAT6_E2M3),
    _microscaling("mxfp6_e3m2", f.FLOAT6_E3M2),
    _microscaling("mxfp4", f.FLOAT4_E2M1),
    BlockFormat("nvfp4", f.FLOAT4_E2M1, f.FLOAT8_E4M3FN, block=(16,), tensor_scale=f.FLOAT32),
)
