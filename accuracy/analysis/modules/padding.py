"""Queries that may attend to nothing, as those of left padding do.

Their attention has no defined result: sound kernels give zeros, or the mean of the values.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import Program, Step, flatten_results
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of
from accuracy.oracle.truth.rerun import run_wide

#: Half of the lowest float16, which no score comes near unless it is masked.
_MASKED = -(2.0**15)


def undefined_elements(program: Program) -> Tensor | None:
    """A mask of the output's elements that come from such queries, if some but not all do."""
    if not any(map(_normalises, program.steps)):
        return None
    try:
        found = program.replay(run=_with_nans)[0].isnan()
    except RuntimeError:  # a step has no float64 kernel, or no room for its scores
        return None
    return found if found.any() and not found.all() else None


def _normalises(step: Step) -> bool:
    return has_trait(step, Trait.SOFTMAX | Trait.ATTENTION)


def _with_nans(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    results = run_wide(step, args, kwargs)
    if not _normalises(step):
        return results
    named = dict(zip(arguments_of(step), args, strict=False)) | kwargs
    if has_trait(step, Trait.SOFTMAX):
        scores, dim = named["self"], named["dim"]
    else:
        scores, dim = named.get("attn_mask", named.get("attn_bias")), -1
    if scores is None:
        return results
    is_open = scores if scores.dtype == torch.bool else ~(scores <= _MASKED)
    first, *others = flatten_results(results)
    return [first.masked_fill(~is_open.any(dim, keepdim=True), math.nan), *others]
