"""The function that a sweep measures: its recording, and its true values at any inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accuracy import internals
from accuracy.backends.choosing import resolve
from accuracy.backends.running import run_backend
from accuracy.errors import AccuracyError
from accuracy.floats import format_of, ulp
from accuracy.metrics.doubts import doubts
from accuracy.oracle.limits import current_limits, limits
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import record, same_values
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.truth.api import Oracle, settle
from accuracy.oracle.truth.elementwise import RunBalls, bound_runs, sharpen
from accuracy.oracle.truth.result import Precise

# Fewer elements than this take longer to launch on a GPU than to settle on the CPU.
_LEAST_FOR_GPU = 2**17
# A streaming sweep resolves close calls where they are accidents. Where they come by the
# thousand, as in x/2 + x² for subnormal x, there are millions more, and a few witnesses serve.
_MOST_CLOSE_CALLS, _WITNESSES, _CLOSE_CALL_BITS = 2**11, 64, 1024
_READS = frozenset(
    {"__bool__", "__int__", "__index__", "__contains__", "is_nonzero", "item", "tolist"}
    | {"equal", "allclose"}
)


@dataclass(frozen=True, eq=False)
class SweepTruth:
    """`reusable`: the recording holds for any inputs, so each block need not be recorded anew.

    `pure`: it is reusable, and `fn` writes neither to its arguments nor to a captured tensor.
    """

    program: Recording
    fn: Callable[..., Any]
    kwargs: Mapping[str, Any] | None
    oracle: Oracle
    casts: str
    reusable: bool
    pure: bool

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        probe: Sequence[Tensor],
        kwargs: Mapping[str, Any] | None,
        oracle: Oracle,
        casts: str,
    ) -> SweepTruth:
        """Record `fn` on some spread-out inputs, and refuse it unless it is elementwise."""
        program = record(fn, probe, kwargs, casts, writes=False)
        if len(program.outputs) != 1:
            raise AccuracyError(
                f"fn returns {len(program.outputs)} tensors, and a sweep measures one; "
                "pick it, as in lambda x: fn(x)[0]"
            )
        reusable = program.is_elementwise and len(program.inputs) == len(probe)
        reads, writes = _watch(fn, probe, kwargs, program) if reusable else (True, True)
        reusable = not reads
        if not (reusable or _acts_on_each(fn, probe, kwargs, program)):
            raise AccuracyError(
                "fn is not elementwise: a sweep needs one result for each input, whatever the "
                "others are; use compare or stress instead"
            )
        return cls(program, fn, kwargs, oracle, casts, reusable, not (reads or writes))

    @property
    def dtype(self) -> torch.dtype:
        return self.program.outputs[0].dtype

    def bound(self, lows: Sequence[Tensor], highs: Sequence[Tensor]) -> RunBalls | None:
        """Balls for whole runs of inputs, where float64 is enough to measure the output."""
        narrow = self.dtype.is_floating_point and self.dtype != torch.float64
        if not (narrow and self.reusable and self.oracle == "auto"):
            return None
        return bound_runs(self.program, lows, highs)

    def at(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor] = (), *, escalate: bool = False
    ) -> Precise:
        """The true values, settled well enough to score `results`."""
        options: dict[str, Any] = {"measured": [[x] for x in results], "escalate": escalate}
        if not self.reusable:
            program = record(self.fn, inputs, self.kwargs, self.casts, writes=False)
            return settle(program, self.oracle, **options)[0]
        if self.oracle != "float64" and len(inputs[0]) < _LEAST_FOR_GPU:
            inputs = [x.cpu() for x in inputs]
        return settle(self.program, self.oracle, inputs=inputs, **options)[0]

    def decided(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], *, thorough: bool
    ) -> tuple[Precise, list[Tensor]]:
        """`at`, with the close calls resolved, and for each result a mask of those that remain."""
        precise = self.at(inputs, results)
        if not (precise.dtype.is_floating_point and any(precise.radius.stride())):
            return precise, []
        fmt, value, radius = format_of(precise.dtype), precise.value, precise.radius
        unsided = precise.known & ~(precise.residual.abs() > radius)
        masks = [
            torch.logical_or(*doubts(x.to(value.device), value, radius, fmt)) & unsided
            for x in results
        ]
        places = torch.stack(masks).any(0).nonzero()[:, 0] if masks else value.new_empty(0)
        if not len(places):
            return precise, []
        tried, caps = places, current_limits()
        if not thorough and len(places) > _MOST_CLOSE_CALLS:
            tried = places[[k * (len(places) - 1) // _WITNESSES for k in range(_WITNESSES + 1)]]
        bits = caps.precision if thorough else min(caps.precision, _CLOSE_CALL_BITS)
        with limits(precision=bits, effort=caps.effort / 4):
            precise, decided = sharpen(precise, tried)
        remaining = torch.zeros_like(unsided).index_fill_(0, places, True)
        remaining[decided] = False
        if len(decided) == len(places):
            return precise, []
        return _guessed(precise, remaining, tried), [mask & remaining for mask in masks]


def _guessed(precise: Precise, close: Tensor, witnesses: Tensor) -> Precise:
    """Put each close call just to the side of its tie on which the witnesses around it both lie.

    Where they differ, or are undecided too, it goes on the tie, and not to one side by chance.
    """
    fmt, point = format_of(precise.dtype), precise.value
    if fmt.bits < 64:
        half = ulp(point, fmt) / 2
        point = (point / half).round() * half
    sides = ((precise.value - point) + precise.residual)[witnesses].sign() * ~close[witnesses]
    places = close.nonzero()[:, 0]
    after = torch.searchsorted(witnesses, places)
    left, right = sides[(after - 1).clamp(min=0)], sides[after]
    residual = precise.residual.clone(memory_format=torch.contiguous_format)
    residual[places] = left * (left == right) * math.ulp(0.0)
    return replace(precise, value=point.where(close, precise.value), residual=residual)


class _Watch(TorchFunctionMode):
    read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read = self.read or getattr(func, "__name__", "") in _READS
        return func(*args, **(kwargs or {}))


def _watch(
    fn: Callable[..., Any], probe: Sequence[Tensor], kwargs: Any, program: Recording
) -> tuple[bool, bool]:
    """Whether Python looks at a tensor's values, and whether `fn` writes to what it is given."""
    watch, writes = _Watch(), [bool(program.mutated)]

    def watched(*args: Any, **kwargs: Any) -> Any:
        versions = [internals.version(x) for x in args]
        with watch:
            result = fn(*args, **kwargs)
        # A write through `.data` counts no version, and the probe may not be changed by a write.
        writes.append(versions != [internals.version(x) for x in args])
        writes.append(not all(map(same_values, args, probe)))
        return result

    run = run_backend(resolve({"fn": watched})["fn"], fn, probe, kwargs, program)
    return watch.read, any(writes) or run.status != "ran"


def _acts_on_each(
    fn: Callable[..., Any], probe: Sequence[Tensor], kwargs: Any, program: Recording
) -> bool:
    """Whether results stay the same when their neighbours' inputs change."""
    before = program.eager[0]
    if before.shape != probe[0].shape:
        return False
    length = len(before)
    halves = [(slice(first, None, 2), length * 3 // 4) for first in (0, 1)]
    alone = [(slice(place, place + 1), place) for place in (0, length // 2, length - 1)]
    for kept, source in (*halves, *alone):
        others = [x[source].expand_as(x).clone() for x in probe]
        for other, x in zip(others, probe, strict=True):
            other[kept] = x[kept]
        run = run_backend(resolve("eager")["eager"], fn, others, kwargs, program)
        if run.status == "ran":
            after = tensors_of(run.output)[0]
            if after.shape != before.shape or not same_values(after[kept], before[kept]):
                return False
    return True
