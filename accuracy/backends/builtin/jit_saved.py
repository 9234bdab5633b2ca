"""TorchScript after a round trip through its file format."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accuracy.backends.builtin.jit import trace, warm_up
from accuracy.backends.flat import Tensors, specialize
from accuracy.backends.prepared import Prepared


def _compile(module: nn.Module, tensors: Tensors) -> Callable[..., Tensors]:
    file = io.BytesIO()
    torch.jit.save(trace(module, tensors), file)
    file.seek(0)
    return warm_up(torch.jit.load(file), tensors)


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return specialize(_compile, fn, inputs)
