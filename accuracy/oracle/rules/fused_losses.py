"""The chunked forms of `linear_cross_entropy`, which PyTorch defines as custom operators."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import Definition, existing, rule

if hasattr(F, "linear_cross_entropy"):  # this registers the operators
    importlib.import_module("torch.nn.modules.linear_cross_entropy")


def _unfused(
    x: Tensor, matrix: Tensor, target: Tensor, bias: Any, weight: Any, *settings: Any
) -> Tensor:
    reduction, ignored, smoothing = settings
    logits = F.linear(x, matrix, bias)
    return F.cross_entropy(
        logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )


@rule(*existing(torch.ops.torch_nn, "_linear_cross_entropy_batch_chunked"), verbatim=True)
def reduced(math: Math, *arguments: Any) -> list[Any]:
    loss = Definition(_unfused, arguments[:8])
    return [loss, *[math.no_value("has no rule for its gradients")] * 3]


@rule(
    *existing(torch.ops.torch_nn, "_linear_cross_entropy_batch_chunked_no_reduction"), verbatim=True
)
def unreduced(math: Math, *arguments: Any) -> Any:
    settings = ("none", arguments[5], 0.0)
    return Definition(_unfused, (*arguments[:5], *settings))
