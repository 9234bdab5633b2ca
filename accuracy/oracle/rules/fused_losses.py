"""The chunked forms of `linear_cross_entropy`, which PyTorch defines as custom operators."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Arguments
from accuracy.oracle.rules.table import Definition, existing, rule

_OPTIONS = ("weight", "ignore_index", "reduction", "label_smoothing")

if hasattr(F, "linear_cross_entropy"):  # this registers the operators
    importlib.import_module("torch.nn.modules.linear_cross_entropy")


def _unfused(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, **options: Any
) -> Tensor:
    return F.cross_entropy(F.linear(x, matrix, bias), target, **options)


def _definition(given: Arguments) -> Definition:
    tensors = tuple(given[name] for name in ("input", "linear_weight", "linear_bias", "target"))
    options = {name: given[name] for name in _OPTIONS if name in given}
    return Definition(_unfused, tensors, {"reduction": "none"} | options)


@rule(*existing(torch.ops.torch_nn, "_linear_cross_entropy_batch_chunked"))
def reduced(math: Math, **given: Any) -> list[Any]:
    return [_definition(given), *[math.no_value("has no rule for its gradients")] * 3]


@rule(*existing(torch.ops.torch_nn, "_linear_cross_entropy_batch_chunked_no_reduction"))
def unreduced(math: Math, **given: Any) -> Definition:
    return _definition(given)
