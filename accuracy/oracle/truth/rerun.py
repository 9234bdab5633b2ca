"""`oracle="float64"`: eager again in double precision, as PyTorch's own tests do it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.floats.packing import with_values
from accuracy.oracle.program import Program, Ref, Step, substitute, tensors_of
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.recording.trace import RANDOM
from accuracy.oracle.recording.writes import with_writes
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.tiles.tiling import at_home, with_float64
from accuracy.oracle.truth.draft import Draft, zeros
from accuracy.oracle.truth.result import Precise
from accuracy.words import Status


def _widened(x: Any) -> Any:
    """In float64, and so on the CPU if its device has none."""
    if isinstance(x, torch.device):
        return with_float64(x)
    dtype = x.dtype if isinstance(x, Tensor) else x
    if dtype == torch.float4_e2m1fn_x2 or not (dtype.is_floating_point or dtype.is_complex):
        return at_home(x) if isinstance(x, Tensor) else x
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return at_home(x).to(wide) if isinstance(x, Tensor) else wide


def _wide_argument(x: Tensor | torch.dtype) -> Any:
    """A tensor stays a leaf, so that `fn` can read its `.grad`."""
    if isinstance(x, Tensor) and x.requires_grad:
        return _widened(x.detach()).requires_grad_()
    return _widened(x)


def run_wide(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One step in float64. One that works on a format's bits still sees that format."""
    if has_trait(step, Trait.READS_BITS):
        dtypes = iter(ref.dtype for ref in step.operands)
        args, kwargs = substitute((args, kwargs), Tensor, lambda x: at_home(x).to(next(dtypes)))
    else:
        args, kwargs = substitute((args, kwargs), Tensor | torch.dtype | torch.device, _widened)
    return step.op(*args, **kwargs)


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
    fn = program.function
    arguments = copy_inputs(program.arguments(inputs, with_gradients=True))
    args, kwargs = internals.tree_map_only((Tensor, torch.dtype), _wide_argument, arguments)
    with isolated(fn, program.mutated, inputs=arguments):
        try:
            if isinstance(fn, torch.nn.Module):
                fn = copy.deepcopy(fn)
                stays = all(x.device == with_float64(x.device) for x in fn.parameters())
                fn = (fn if stays else fn.cpu()).double()
            result = with_writes(with_values(fn(*args, **kwargs)), args, kwargs, program.written)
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
    value = _widened(result if result.layout == torch.strided else result.to_dense()).resolve_conj()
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
