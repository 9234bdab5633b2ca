"""From names and dtypes to formats."""

from __future__ import annotations

import re
from typing import Any, overload

import torch

from accuracy.errors import AccuracyError
from accuracy.floats import formats as f
from accuracy.floats.blocks import BLOCK_FORMATS, BlockFormat
from accuracy.floats.formats import ELEMENT_FORMATS, FORMATS, Format

_BY_DTYPE = {fmt.dtype: fmt for fmt in FORMATS}
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_ELEMENTS = {fmt.name: fmt for fmt in ELEMENT_FORMATS}
_ELEMENTS |= {short: _ELEMENTS[name] for short, name in _SHORT_NAMES.items()}
_ELEMENTS |= {f"{x.name}fn": x for x in (f.FLOAT4_E2M1, f.FLOAT6_E2M3, f.FLOAT6_E3M2)}
_BLOCKS = {fmt.name: fmt for fmt in BLOCK_FORMATS}
_BLOCKS |= {"mxfp8_e4m3": _BLOCKS["mxfp8"], "mxfp6_e2m3": _BLOCKS["mxfp6"]}
#: What a name such as "int4_group128" may begin with.
_SCALED = _ELEMENTS | {"float8": f.FLOAT8_E4M3FN, "int8": f.INT8, "int4": f.INT4}
_GRAIN = re.compile(r"(\w+?)_(?:(tensor|row)|(group|tile)([1-9]\d*))(_affine)?")


def dtype_name(dtype: torch.dtype) -> str:
    """The name without its prefix: "float16"."""
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """A dtype from itself or from a name such as "float16", "torch.half" or "bf16"."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if (found := _dtype(_plain(dtype))) is None:
        raise AccuracyError(f"{dtype!r} is not a dtype; use one such as {_list(FORMATS)}")
    return found


@overload
def format_of(name: Format | torch.dtype) -> Format: ...
@overload
def format_of(name: BlockFormat) -> BlockFormat: ...
@overload
def format_of(name: str) -> Any: ...
def format_of(name: Format | BlockFormat | torch.dtype | str) -> Format | BlockFormat:
    """The format with this name, of a float dtype, or of the components of a complex one.

    An element's name with `_tensor`, `_row`, `_group<size>` or `_tile<size>` is that element
    under float32 scales. `_affine` after it adds offsets.

    >>> format_of("int4_group128").block, format_of("tf32").bits
    ((128,), 19)
    """
    if isinstance(name, Format | BlockFormat):
        return name
    if isinstance(name, torch.dtype):
        found: Any = _of_dtype(name)
    else:
        text = _plain(name)
        found = _ELEMENTS.get(text) or _BLOCKS.get(text) or _scaled(text) or _of_dtype(_dtype(text))
    if found is None:
        raise AccuracyError(
            f"{_plain(name)} is not a known float format; use {_list(ELEMENT_FORMATS)}, "
            f"{_list(BLOCK_FORMATS)}, or a scaled one such as float8_tensor, int8_row, "
            "int4_group128 or float8_tile128"
        )
    return found


def element_format(name: Format | BlockFormat | torch.dtype | str) -> Format:
    """`format_of`, where a block format would make no sense."""
    fmt = format_of(name)
    if isinstance(fmt, BlockFormat):
        raise AccuracyError(
            f"{fmt.name} is a block format, whose values depend on a scale; use floats.quantize, "
            f"or the format of its elements, {fmt.element.name}"
        )
    return fmt


def storage_of(name: Format | torch.dtype | str) -> tuple[torch.dtype, Format | None]:
    """Any dtype, or the one that carries a format that torch lacks, beside that format."""
    dtype = name if isinstance(name, torch.dtype) else _dtype(_plain(name))
    if dtype is not None:
        return dtype, None
    fmt = element_format(name)
    return fmt.storage, None if fmt.is_native else fmt


def _plain(name: object) -> str:
    return str(name).strip().lower().removeprefix("torch.")


def _dtype(text: str) -> torch.dtype | None:
    found = vars(torch).get(_SHORT_NAMES.get(text, text))
    return found if isinstance(found, torch.dtype) else None


def _of_dtype(dtype: torch.dtype | None) -> Format | None:
    return _BY_DTYPE.get(dtype.to_real() if dtype.is_complex else dtype) if dtype else None


def _scaled(text: str) -> BlockFormat | None:
    match = _GRAIN.fullmatch(text)
    if not match or match[1] not in _SCALED:
        return None
    size = int(match[4] or 0)
    blocks = {"tensor": (), "row": (-1,), "group": (size,), "tile": (size, size)}
    block = blocks[match[2] or match[3]]
    return BlockFormat(text, _SCALED[match[1]], f.FLOAT32, block, affine=bool(match[5]))


def _list(formats: tuple[Format | BlockFormat, ...]) -> str:
    return ", ".join(fmt.name for fmt in formats)
