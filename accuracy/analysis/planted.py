"""Typical faults, planted in a program's true result, to try a tolerance on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.budget.probes import root_mean_square
from accuracy.causes.emulation import (
    Census,
    Emulator,
    RunningSum,
    directed,
    narrower_formats,
    nearest,
)
from accuracy.floats import Format, format_of
from accuracy.oracle.program import Program

#: A narrow running sum is emulated in Python, with about this many additions at most.
_ADDITIONS = 4096
#: ...and with about this many operations on elements.
_WORK = 2 * 10**8
#: The SNR of a result that is exact but for the planted outlier.
OUTLIER_DB = 61
OUTLIER = f"one outlier that leaves an SNR of {OUTLIER_DB} dB"


class _WithoutLastTerm(Emulator):
    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        return super().total(place, _shortened(terms), running)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        return _shortened(a) @ b


def _shortened(terms: Tensor) -> Tensor:
    return torch.nn.functional.pad(terms[..., :-1], (0, 1)) if terms.shape[-1] > 1 else terms


def in_the_result(true: Tensor, weights: Tensor, fmt: Format) -> Iterator[tuple[str, Tensor]]:
    """Each fault's name and its values, given rows of finite true components that stand for so
    many elements each. The last stands for itself."""
    count, places = float(weights.sum()), torch.arange(true.numel()).view(true.shape)
    typical = float(root_mean_square(true * (weights[:, None] * len(true) / count).sqrt()))
    yield "a last cast that truncates", directed(fmt)(true)
    for narrow in narrower_formats(fmt)[:1]:
        yield f"the result through {narrow.name}", nearest(narrow)(true)
    for size in (1e-5, 1e-3, 1e-2, 1e-1):
        if size > fmt.epsilon / 8:
            yield f"every value {size * 100:g}% too large", true * (1 + size)
    yield "subnormal results flushed to zero", true * (true.abs() >= fmt.smallest_normal)
    yield "zeros for values under 1% of the typical one", true * (true.abs() >= typical / 100)
    yield "the last element left at zero", true * (places < true.numel() - 1)
    alone = weights == 1
    middling = places[alone].flatten()[true[alone].flatten().abs().median(0).indices]
    hidden = typical * (count * true.shape[1]) ** 0.5 * 10 ** (-OUTLIER_DB / 20)
    yield OUTLIER, true + (places == middling) * hidden


def in_the_steps(program: Program, place: int) -> Iterator[tuple[str, Tensor]]:
    """Each fault's name, and how far it moves one output."""
    program = replace(program, leaves={ref: x.cpu() for ref, x in program.leaves.items()})
    census, fmt = Census(), format_of(program.outputs[place].dtype)
    clean = census.run(program, place, {}, False)
    if clean is None:
        return
    trials = []
    for narrow in narrower_formats(fmt)[:1]:
        rounded = {
            ref: nearest(narrow)(x) for ref, x in program.leaves.items() if x.is_floating_point()
        }
        trials.append((f"inputs and weights rounded to {narrow.name}", Emulator(), rounded))
    if census.longest_sum > 1:
        kept = fmt if fmt.bits <= 16 else format_of("float32" if fmt.bits == 64 else "float16")
        additions = sum(length for length, _ in census.sums)
        block = 1 + max(additions // _ADDITIONS, 32 * census.work // _WORK)
        name = f"sums kept in {kept.name}" + f" between blocks of {block} terms" * (block > 1)
        trials.append((name, RunningSum(lambda x: x.to(kept.dtype).double(), block), {}))
        trials.append(("the last term of each sum dropped", _WithoutLastTerm(), {}))
    for name, emulator, leaves in trials:
        if (result := emulator.run(program, place, leaves, False)) is not None:
            yield name, result - clean
