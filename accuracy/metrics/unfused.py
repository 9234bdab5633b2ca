"""The baseline of FlashAttention's tests: plain operators, each rounding to the inputs' format."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accuracy.internals import OpOverload
from accuracy.oracle.program import Program, Step, collect, needed_steps, recast
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of

_HALVES = (torch.float16, torch.bfloat16)
#: Beyond this many scores, heads are taken one at a time.
_MOST_SCORES = 2**26


def unfused_outputs(program: Program) -> list[Tensor]:
    """The program's outputs with attention written out, and with no upcast of half precision."""
    if not any(has_trait(step, Trait.ATTENTION) or _is_upcast(step) for step in program.steps):
        return list(program.eager) or program.replay()
    try:
        outputs = program.replay(run=_run)
    except RuntimeError as error:  # an operator has no half kernel, so the upcast is needed
        raise_if_out_of_memory(error, "unfused attention")
        return list(program.eager) or program.replay()
    return [x.to(ref.dtype) for x, ref in zip(outputs, program.outputs, strict=True)]


def are_gradients(program: Program) -> list[bool]:
    """For each output, whether a backward pass computed it."""
    behind = (needed_steps(program.steps, [ref]) for ref in program.outputs)
    return [any(step.called in ("grad", "backward") for step in steps) for steps in behind]


def _is_upcast(step: Step) -> bool:
    widens = has_trait(step, Trait.CAST) and step.outputs[0].dtype.itemsize > 2
    return widens and not step.outputs[0].is_discrete and step.operands[0].dtype in _HALVES


def _run(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_upcast(step):
        return args[0].to(step.outputs[0].device)
    pairs = zip(collect((args, kwargs), Tensor), step.operands, strict=True)
    half = next((x.dtype for x, ref in pairs if x.dtype in _HALVES and x.dtype != ref.dtype), None)
    if half:  # what meets a tensor that stayed narrow must be as narrow
        args, kwargs = recast((args, kwargs), lambda x: half if x.is_floating_point else x)
    if not has_trait(step, Trait.ATTENTION):
        return step.op(*args, **kwargs)
    named = dict(zip(arguments_of(step), args, strict=False)) | kwargs
    if not isinstance(step.op, OpOverload):
        return _attention(named)
    if "out" not in named:  # which only a backward kernel is given
        return _attention(named), *step.op(*args, **kwargs)[1:]
    wanted = ("query", "key", "value", "attn_bias")[: max(step.slots) + 1]
    with torch.enable_grad():
        leaves = {name: named[name].detach().requires_grad_() for name in wanted}
        return torch.autograd.grad(_attention(named | leaves), list(leaves.values()), args[0])


def _attention(named: dict[str, Any]) -> Tensor:
    query, key, value = (named[name] for name in ("query", "key", "value"))
    if min(query.ndim, key.ndim) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        group = query.shape[-3] // key.shape[-3]
        key, value = (x.repeat_interleave(group, -3) for x in (key, value))
    mask = named.get("attn_mask", named.get("attn_bias"))
    options = named.get("scale"), named.get("is_causal")
    if query.ndim < 3 or query.shape[:-1].numel() * key.shape[-2] <= _MOST_SCORES:
        return _written_out(query, key, value, mask, *options)

    def head(x: Tensor | None, k: int) -> Tensor | None:
        return x if x is None or x.ndim < 3 or x.shape[-3] == 1 else x.narrow(-3, k, 1)

    heads = ([head(x, k) for x in (query, key, value, mask)] for k in range(query.shape[-3]))
    return torch.cat(
        [checkpoint(_written_out, *x, *options, use_reentrant=False) for x in heads], -3
    )


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Any, causal: Any
) -> Tensor:
    """The keys are scaled, not the queries, as in the baseline that the tests use."""
    scores = query @ (key / math.sqrt(key.shape[-1]) if scale is None else key * scale).mT
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(value.dtype) @ value
