"""`torch.export`, after a round trip through its file format."""

import io
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from accuracy.backends.flat import Tensors, specialize
from accuracy.backends.prepared import Prepared, Skipped
from accuracy.backends.quiet import quiet
from accuracy.errors import describe
from accuracy.oracle.recording.isolation import isolated

_REFUSAL = re.compile(
    r"not supported|unsupported|not implemented|cannot access data pointer|no fake impl", re.I
)


def refuse_if_uncapturable(error: Exception) -> None:
    """Skip if the error says that the program is beyond graph capture, not that capture broke."""
    from accuracy.internals.compiler import CANNOT_CAPTURE

    if isinstance(error, CANNOT_CAPTURE) or _REFUSAL.search(describe(error)):
        raise Skipped(f"the function cannot be captured as one graph: {describe(error)}") from error


def capture(module: nn.Module, tensors: Tensors) -> ExportedProgram:
    """The exported program, which every ahead-of-time runtime starts from."""
    try:
        return torch.export.export(module, tensors, strict=False)
    except Exception as error:
        refuse_if_uncapturable(error)
        raise


@quiet()
def _compile(module: nn.Module, tensors: Tensors) -> Callable[..., Tensors]:
    file = io.BytesIO()
    torch.export.save(capture(module, tensors), file)
    file.seek(0)
    loaded = torch.export.load(file).module()

    def call(*tensors: Tensor) -> Tensors:
        with isolated(loaded):
            return loaded(*tensors)

    return call


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return specialize(_compile, fn, inputs)
