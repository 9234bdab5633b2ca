"""`oracle="float64"`: eager again in double precision, as PyTorch's own tests do it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.floats.dtypes import double_of
from accuracy.floats.packing import with_values
from accuracy.oracle.program import Program, Ref, Step, recast, substitute, tensors_of
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.result import Recording, opened
from accuracy.oracle.recording.trace import RANDOM
from accuracy.oracle.recording.writes import with_writes
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.tiles.tiling import at_home, with_float64
from accuracy.oracle.truth.draft import Draft, zeros
from accuracy.oracle.truth.result import Precise
from accuracy.words import Status


def _at_home(tree: Any) -> Any:
    """On the CPU, if their own device has no float64."""
    return substitute(substitute(tree, Tensor, at_home), torch.device, with_float64)


def run_wide(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One step in float64. One that works on a format's bits still sees that format."""
    args, kwargs = _at_home((args, kwargs))
    if has_trait(step, Trait.READS_BITS):
        dtypes = iter(ref.dtype for ref in step.operands)
        args, kwargs = substitute((args, kwargs), Tensor, lambda x: x.to(next(dtypes)))
    else:
        args, kwargs = recast((args, kwargs), double_of)
    return step.op(*args, **kwargs)


def wide_call(fn: Callable[..., Any], arguments: Any) -> Any:
    """`(fn, args, kwargs)` in float64: copies of the arguments, and of `fn` if it is a module."""

    def widened(x: Tensor | torch.dtype) -> Any:
        if not isinstance(x, Tensor):
            return double_of(x)
        return at_home(x.detach()).to(double_of(x.dtype)).requires_grad_(x.requires_grad)

    if isinstance(fn, torch.nn.Module):
        module = copy.deepcopy(fn)
        stays = all(x.device == with_float64(x.device) for x in module.parameters())
        fn = (module if stays else module.cpu()).double()
    return fn, *internals.tree_map_only((Tensor, torch.dtype), widened, copy_inputs(arguments))


def _replay(program: Program, inputs: Sequence[Tensor] | None) -> list[Tensor]:
    def run(step: Step, args: Any, kwargs: Any) -> Any:
        try:
            return run_wide(step, args, kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            raise_if_out_of_memory(error, "fn in float64")
            raise AccuracyError(
                f'{step.name} does not run in float64; use oracle="auto"'
            ) from error

    return program.replay(inputs, run)


def _rerun(program: Program, inputs: Sequence[Tensor] | None) -> list[Tensor]:
    if not isinstance(program, Recording) or program.restated:
        return _replay(program, inputs)
    arguments = program.arguments(inputs, with_gradients=True)
    with isolated(program.function, program.mutated, inputs=arguments):
        try:
            fn, args, kwargs = wide_call(program.function, arguments)
            result = with_values(opened(fn(*args, **kwargs)))
            result = with_writes(result, args, kwargs, program.written)
            return [x.detach().clone() for x in tensors_of(result)]
        except Exception as error:
            raise_if_out_of_memory(error, "fn in float64")
            if program.undefined:
                raise AccuracyError(
                    f'fn raised {describe(error)} in float64; use oracle="auto"'
                ) from error
    return _replay(program, inputs)  # fn holds narrower tensors that it cannot mix with these


def by_rerun(program: Program, inputs: Sequence[Tensor] | None) -> list[Precise]:
    random = next((x for x in program.undefined.values() if x.endswith(RANDOM)), "")
    results = _rerun(program, inputs)
    if len(results) != len(program.outputs):
        raise AccuracyError('fn returns other tensors in float64; use oracle="auto"')
    return [
        _unknown(ref, x, random) if random else _unchecked(ref, x)
        for ref, x in zip(program.outputs, results, strict=True)
    ]


def _unchecked(ref: Ref, result: Tensor) -> Precise:
    value = at_home(result.to_dense()).to(double_of(result.dtype)).resolve_conj()
    residual = zeros(value.shape, value.device, torch.float64 if ref.is_discrete else value.dtype)
    reason = "a float64 rerun of eager, which has no error bound"
    return Precise(
        value, residual, zeros(value.shape, value.device), Status.UNCHECKED, reason, ref.dtype
    )


def _unknown(ref: Ref, result: Tensor, reason: str) -> Precise:
    draft = Draft(ref, result.shape, with_float64(result.device))
    draft.reason = reason
    for part in draft.parts:
        part.leave(torch.arange(result.numel()))
    return draft.finish(None, with_float64(result.device))
