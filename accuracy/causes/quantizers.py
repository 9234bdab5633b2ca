"""The faults of quantizers and of products of quantized data, as emulations.

No cause is named after this module. Each function's candidates belong to the cause that it says.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.emulation import DIRECTIONS, Change, Decisive, Emulator, directed, nearest
from accuracy.floats import format_of
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Decision, Function, Relation, RowFunction

#: In place of a decision: from its function and its operand to a result.
Decider = Callable[[Function, Tensor], Tensor]

_HALVES = [format_of(name) for name in ("float16", "bfloat16")]
_FLOAT8 = [format_of(f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")]
#: What a scale is, if it is made from a block's largest magnitude times this factor.
_WRONG_SCALES = {
    2.0: "twice as large",
    0.5: "half as large",
    **{448 / 240: "made for a largest code of 240", 240 / 448: "made for a largest code of 448"},
    **{
        right / wrong: f"made for a largest code of {wrong:g}, not {right:g}"
        for right, wrong in ((127, 127.5), (127, 128), (7, 7.5), (7, 8), (6, 4), (4, 6), (15, 16))
    },
}
#: The same for a scale that is a power of two, and whose exponent is rounded down.
_WRONG_EXPONENTS = {
    2.0**0.5: "rounded to the nearest power of two",
    **dict.fromkeys((8 / 6, 512 / 448), "rounded up so far that nothing clips (rceil)"),
    **dict.fromkeys((8 / 7, 512 / 496), "taken from the rounded largest magnitude (even)"),
    **dict.fromkeys((4 / 6, 256 / 448), "taken after dividing by the largest code, and so too low"),
}


class _Overruling(Emulator):
    """Makes the decisions at some places, or at all, in another way."""

    def __init__(self, ruling: Decider, places: set[int] | None = None) -> None:
        super().__init__()
        self.ruling, self.places, self.made = ruling, places, 0

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if not Decisive.counts(function):
            return super().apply(function, *operands)
        self.made += 1
        overruled = self.places is None or self.made - 1 in self.places
        return self.ruling(function, *operands) if overruled else function.float64(*operands)


class _Unsaturated(Emulator):
    """Clamps a tensor of codes at another `limit`."""

    def __init__(self, size: int, limit: float) -> None:
        super().__init__()
        self.size, self.limit = size, limit

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        x, bound = operands[0], operands[-1]
        clamps = function in (f.MAXIMUM, f.MINIMUM) and x.numel() >= self.size and not bound.ndim
        if clamps and bound.abs() > 1:
            return function.float64(x, bound.sign() * self.limit)
        return super().apply(function, *operands)


class _Maxima(Emulator):
    """Finds the largest element of each row of `length` in another way."""

    def __init__(self, length: int, largest: Change) -> None:
        super().__init__()
        self.length, self.largest = length, largest

    def rows(self, function: RowFunction, x: Tensor) -> Tensor:
        if function is f.MAX and x.shape[-1] == self.length:
            return self.largest(x)
        return super().rows(function, x)


class _Thresholds(Emulator):
    """Takes every comparison of `size` elements or more as strict, or every one as not."""

    def __init__(self, relation: Relation, size: int) -> None:
        super().__init__()
        self.relation, self.size = relation, size

    def compare(self, relation: Relation, a: Tensor, b: Tensor) -> Decision:
        orders = relation in ("less", "less_equal") and max(a.numel(), b.numel()) >= self.size
        return super().compare(self.relation if orders else relation, a, b)


def best(
    case: CaseFile, faults: Callable[[CaseFile], Iterator[Candidate]], most_left: float
) -> Reproduction | None:
    """Among so many guesses, one would match a few codes by luck."""
    enough = case.subject is not None and len(case.sample) >= 16
    return case.best(faults(case), most_left=most_left) if enough else None


def _through(first: Change, function: Function, x: Tensor) -> Tensor:
    return function.float64(first(x))


def _instead(change: Change, _: Function, x: Tensor) -> Tensor:
    return change(x)


def _shifted(shift: int, function: Function, x: Tensor) -> Tensor:
    return function.float64(x) + shift


def misrounding(direction: Change, places: set[int] | None = None) -> Emulator:
    """Rounds by `direction` wherever the program rounds."""

    def ruling(function: Function, x: Tensor) -> Tensor:
        fmt, _ = f.FORMAT_ROUNDINGS.get(function, (None, None))
        return directed(fmt, direction)(x) if fmt else direction(x)

    return _Overruling(ruling, places)


def _groups(case: CaseFile) -> Iterator[tuple[str, set[int], Function]]:
    """The decisions that go together: those of elements, and those that elements share."""
    found: dict[tuple[bool, Function], set[int]] = {}
    for place, decision in enumerate(case.census.decisions):
        found.setdefault((decision.shared, decision.function), set()).add(place)
    for (shared, function), places in found.items():
        noun = "zero points" if function is f.ROUND else "scales"
        noun = noun if shared else "elements"
        yield noun, places, function
        for count, place in enumerate(sorted(places) if len(places) == 2 else ()):
            yield f"{noun} of the {('first', 'second')[count]} quantizer", {place}, function


def of_direction(case: CaseFile) -> Iterator[Candidate]:
    """`biased_rounding`: another tie rule, or a truncation, where `fn` rounds to nearest."""
    groups = [
        (noun, places) for noun, places, function in _groups(case) if f.is_to_nearest(function)
    ]
    if len(groups) > 1:
        groups.append(("values", set().union(*(places for _, places in groups))))
    for noun, places in groups:
        for name, direction in DIRECTIONS.items():
            text = f"the result when the {noun} are rounded {name}"
            yield text, case.emulate(misrounding(direction, places))
    for relation in ("less", "less_equal") if case.census.maxima else ():
        text = "the result when a tie with a threshold goes the other way"
        yield text, case.emulate(_Thresholds(relation, case.shape.numel()))


def of_precision(case: CaseFile) -> Iterator[Candidate]:
    """`precision_leak`: a stop at a half format on the way, or a coarser format."""
    for noun, places, function in _groups(case):
        for half in _HALVES:
            text = f"the result of double rounding: the {noun} go to {half.name} first"
            yield text, case.emulate(_Overruling(partial(_through, nearest(half)), places))
        own = f.FORMAT_ROUNDINGS[function][0].precision if function in f.FORMAT_ROUNDINGS else 0
        for fmt in (fmt for fmt in (*_HALVES, *_FLOAT8) if fmt.precision < own):
            coarser = _Overruling(partial(_instead, nearest(fmt)), places)
            yield f"the result with the {noun} in {fmt.name}", case.emulate(coarser)


def of_logic(case: CaseFile) -> Iterator[Candidate]:
    """`logic`: another scale, block, limit, zero point or order."""
    yield from _of_packing(case)
    yield from _of_given_scales(case)
    for noun, places, function in _groups(case):
        skipped = _Overruling(lambda _, x: x, places)
        yield f"the result if the {noun} are not quantized at all", case.emulate(skipped)
        if noun.startswith("scales") and not f.is_to_nearest(function):
            for name, direction in (("up", torch.ceil), ("down", torch.floor)):
                text = f"the result with the {noun} rounded {name} to a power of two"
                yield text, case.emulate(misrounding(direction, places))
        for shift in (1, -1) if noun == "zero points" else ():
            shifted = _Overruling(partial(_shifted, shift), places)
            yield f"the result with the zero points off by {shift}", case.emulate(shifted)
    if not case.census.decisions:
        return
    size = min((x.size for x in case.census.decisions if not x.shared), default=case.shape.numel())
    yield "the result without saturation", case.emulate(_Unsaturated(size, math.inf))
    yield "the result saturated at 240", case.emulate(_Unsaturated(size, 240))
    for length in sorted(case.census.maxima):
        yield from _of_scales(case, length)
        yield from _of_blocks(case, length)


def _of_scales(case: CaseFile, length: int) -> Iterator[Candidate]:
    by_exponent = any(x.shared and not f.is_to_nearest(x.function) for x in case.census.decisions)
    wrong = {2.0: _WRONG_SCALES[2], 0.5: _WRONG_SCALES[0.5]} | _WRONG_EXPONENTS
    for factor, text in (wrong if by_exponent else _WRONG_SCALES).items():
        fault = _Maxima(length, partial(_largest_times, factor))
        yield f"the result with each scale {text}", case.emulate(fault)


def _largest_times(factor: float, x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True) * factor


def _largest_of_neighbours(times: int, x: Tensor) -> Tensor:
    own = x.amax(-1, keepdim=True)
    if own.numel() % times:
        return own
    return own.reshape(-1, times).amax(-1).repeat_interleave(times).view(own.shape)


def _largest_of_part(times: int, part: int, x: Tensor) -> Tensor:
    return x.chunk(times, -1)[part].amax(-1, keepdim=True)


def _of_blocks(case: CaseFile, length: int) -> Iterator[Candidate]:
    in_order = case.shape.numel() % length == 0 and not case.census.products
    for times in (2, 4, 8):
        longer = _Maxima(length, partial(_largest_of_neighbours, times))
        yield f"the result with blocks of {length * times}, not {length}", case.emulate(longer)
        if in_order and length % (8 * times) == 0:  # each part of a block in a run of its own
            faults = (_Maxima(length, partial(_largest_of_part, times, k)) for k in range(times))
            parts = [x for x in map(case.emulate, faults) if x is not None]
            own = case.picked[None] % length // (length // times)
            shorter = torch.stack(parts).gather(0, own)[0] if parts else None
            yield f"the result with blocks of {length // times}, not {length}", shorter
    whole = _Maxima(length, lambda x: x.amax().expand(*x.shape[:-1], 1))
    yield "the result with one scale for the whole tensor", case.emulate(whole)


def _swapped(x: Tensor) -> Tensor:
    return x << 4 & 0xF0 | x >> 4 & 0x0F


def _of_packing(case: CaseFile) -> Iterator[Candidate]:
    assert case.subject is not None
    program, truth = case.subject.program, case.sample.truth
    if program.outputs[case.place].dtype == torch.uint8:
        yield "the precise result with its nibbles swapped", _swapped(truth.long()).double()
    if case.census.decisions and len(case.whole) % 2 == 0:
        yield (
            "the precise result with each pair swapped, as nibbles in the wrong order are",
            case.whole.truth[case.picked ^ 1],
        )
    for ref, leaf in program.leaves.items():
        if ref.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2) and leaf.ndim:
            swapped = _swapped(leaf.view(torch.uint8)).view(ref.dtype)
            text = f"the result with the nibbles of {case.name_of(ref)} swapped"
            yield text, case.emulate(leaves={ref: swapped})


def _of_given_scales(case: CaseFile) -> Iterator[Candidate]:
    """Beside codes, a smaller tensor of positive floats is taken to be their scales."""
    assert case.subject is not None
    narrow = (ref for ref in case.subject.program.leaves if ref.dtype.itemsize == 1)
    size = max((ref.shape.numel() for ref in narrow if ref.dtype != torch.bool), default=0)
    for ref, leaf in case.leaves.items():
        if not (8 * leaf.numel() <= size and (leaf > 0).all()):
            continue
        x = leaf.double()
        changes = {
            "inverted": 1 / x,
            "rounded up to powers of two": x.log2().ceil().exp2(),
            "rounded down to powers of two": x.log2().floor().exp2(),
        }
        if x.numel() > 1:
            changes["all taken as the first"] = x.flatten()[0].expand(x.shape)
            changes |= {f"moved by {k} along their rows": x.roll(k, -1) for k in (1, -1)}
        if x.ndim == 2 and min(x.shape) > 1:
            changes["read in column-major order"] = x.T.reshape(x.shape)
            changes["stored in column-major order"] = x.reshape(x.T.shape).T
        for text, changed in changes.items():
            text = f"the result with the scales in {case.name_of(ref)} {text}"
            yield text, case.emulate(leaves={ref: changed})
