"""The last elements, which do not fill a vector or a block, are left out or mishandled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.constants import least_squares
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import correlation, flat_real, rms, same, share
from accuracy.causes.emulation import Emulator
from accuracy.causes.probes import with_values
from accuracy.oracle.enclosures.arithmetic import Function, Mover

_WIDTHS = tuple(2**k for k in range(1, 15))


def _tails(length: int) -> list[int]:
    """The likely numbers of elements to lose: a remainder, one, or a whole last block."""
    remainders = [length % width for width in _WIDTHS if width < length]
    blocks = [w for w in _WIDTHS if length % w == 0 and 2 * w <= length and 4 <= w <= 1024]
    return [count for count in dict.fromkeys([*remainders, 1, *blocks]) if 0 < count < length]


def _remainder(length: int, count: int) -> str:
    width = next((w for w in _WIDTHS if w < length and length % w == count), None)
    return f", which is what blocks of {width} leave over" if width and count > 1 else ""


@detector(Tier.DIRECT, rank=50)
def at_the_end(case: CaseFile) -> str | None:
    """Only the last positions are wrong, or only they are zero, along a dimension or in memory."""
    whole = case.whole
    if not case.at_the_corner:
        return None
    # Against the bulk of the errors, since two tensors alone do not say what is innocent.
    floor = max(8.0, float(whole.size.max()) * 1e-9 if case.subject is None else 0.0)
    for marks, what in ((whole.size, "wrong"), (whole.size * whole.blank, "zero")):
        size = marks.view(*case.shape, -1).amax(-1)
        if case.window is None:
            end = _end(case, size, floor)
        else:  # a tile is too small to show where the failures begin
            end = None if case.window.failing is None else _end(case, case.window.failing.byte(), 0)
        if end is None or not (wrong := (size > floor).flatten()).any():
            continue
        dim, length, count = end
        if _follows_the_values(case, wrong) or not _is_unwritten(case, marks > floor, end):
            return None
        where = "elements" if dim is None else f"along dimension {dim}"
        zeros = what == "wrong" and share(whole.actual[whole.bad] == 0) == 1
        return (
            f"only the last {count:,} of {length:,} {where} {'are' if count > 1 else 'is'} "
            f"{what}{' (left at zero)' if zeros else ''}{_remainder(length, count)}"
        )
    return None


def _end(case: CaseFile, size: Tensor, floor: float) -> tuple[int | None, int, int] | None:
    """The dimension (None for memory order) at whose end the errors lie, its length, and theirs."""
    for dim in (None, *(range(size.ndim) if size.ndim > 1 else ())):
        rows = size.reshape(-1, 1) if dim is None else size.movedim(dim, 0).flatten(1)
        hit = (rows > floor).any(1)
        if not hit.any():
            return None
        length, found = len(rows), len(rows) - int(hit.byte().argmax())
        if hit.count_nonzero() == 1 and found > 1:  # one position, and not the last
            continue
        count = min((n for n in _tails(length) if n >= found), default=found)
        count = count if count <= 2 * found + 2 else found
        innermost = dim is None or dim == size.ndim - 1
        if 2 * count > length or length < (8 if innermost else 16):
            continue
        # Some head or tile has to be the last, and it fills its block.
        if dim is None and size.ndim > 1 and count % size.shape[-1] == 0:
            continue
        small = size.ndim == 1 or (count < 16 and (innermost or size.ndim == 2))
        of_a_row = innermost and not case.census.products and case.census.longest_sum == length
        if length % count == 0 and not (small or (of_a_row and share(rows[-count:] > floor) > 0.9)):
            continue
        # An error that grows along a scan also ends up in the last positions, but gradually.
        worst = rows.amax(1)
        sudden = worst[-count:][:3].max() > 4 * worst[:-count][-8:].max()
        if sudden and share(rows[-count:] > floor) >= 0.3:
            return dim, length, count
    return None


def _is_unwritten(case: CaseFile, wrong: Tensor, end: tuple[int | None, int, int]) -> bool:
    """Whether an end says more than a mask, a window or a scan that goes wrong from there on."""
    whole, (_, length, count) = case.whole, end
    if case.subject is None or case.is_elementwise:  # only the kernel knows of positions
        # A rare small error has to fall somewhere.
        gross = whole.mismatch.any() or whole.relative.max() > 0.02
        return bool(gross) or (count / length) ** min(count, int(wrong.sum())) <= 1e-3
    actual, truth = whole.actual[wrong], whole.truth[wrong]
    if actual.any() and count not in _tails(length):  # as when an overflow spoils all that follows
        return False
    if not (actual.isfinite() & (actual != 0)).any():
        return True
    return len(actual) >= 8 and correlation(actual, truth) < 0.25


def _follows_the_values(case: CaseFile, wrong: Tensor) -> bool:
    """Whether the wrong positions hold unusual inputs, as the end of a sorted range does."""
    if case.subject is not None and case.is_elementwise:
        turned = {p: with_values(x, _turned(x)) for p, x in case.subject.tensors.items()}
        output = case.subject.output(case.place, turned)
        output = None if output is None else case.subject.seen(case.place, _turned(output))
        if output is not None:
            return share(same(output, case.whole.actual)[wrong]) > 0.9 and not _blank(case)
    if case.is_complex:
        return False
    sources = [x.flatten().cpu() for x in case.leaves.values() if x.shape == case.shape]
    for values in (*sources, case.whole.truth):
        inside, outside = values[wrong].double(), values[~wrong].double()
        if not inside.isfinite().any():
            return True
        for a, b in ((inside, outside), (inside.abs(), outside.abs())):
            b = b[b.isfinite()]
            apart = len(b) and (a.min() > b.max() or a.max() < b.min())
            if apart and not (_blank(case) and a.abs().min() > 1e-3 * b.abs().median()):
                return True
    return False


def _turned(x: Tensor) -> Tensor:
    """Back to front. Torch cannot flip float8."""
    return (x.float() if x.itemsize == 1 else x).flatten().flip(0).view(x.shape)


def _blank(case: CaseFile) -> bool:
    """Zeros for values of ordinary size."""
    whole = case.whole
    blank = (whole.actual == 0) & (whole.relative > 0.01)
    return share(blank[whole.bad]) >= 0.9 and case.subject is None


class _Resizing(Emulator):
    """Gives sums of `length` terms `count` more. With `recount`, a mean divides by that number."""

    def __init__(self, length: int, count: int, recount: bool) -> None:
        super().__init__()
        self.length, self.count, self.recount = length, count, recount

    def constant(self, place: int, value: float) -> float:
        return value + self.count if self.recount and value == self.length else value


class _Dropping(_Resizing):
    """Leaves the last terms out of the sums at `places`."""

    def __init__(self, length: int, count: int, recount: bool, places: Collection[int]) -> None:
        super().__init__(length, -count, recount)
        self.places = places

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        kept = terms[..., : self.count] if place in self.places and not running else terms
        return super().total(place, kept, running)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        return a[..., : self.count] @ b[..., : self.count, :] if place in self.places else a @ b


class _Padding(_Resizing):
    """Reads `count` zeros past the end of each input, and lets them into the sums of `length`.

    Beside each tensor it keeps what the program would have computed from those zeros.
    """

    def __init__(self, length: int, count: int, recount: bool) -> None:
        super().__init__(length, count, recount)
        self.padding: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def _alongside(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        result = function(*operands).detach()  # a new object, even if nothing was computed
        if any(x in self.padding for x in operands):
            self.padding[result] = function(*(self.padding.get(x, x) for x in operands))
        return result

    def exact(self, tensor: Tensor) -> Tensor:
        result = tensor.double().detach()
        if self.length in tensor.shape:
            self.padding[result] = torch.zeros_like(result)
        return result

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        return self._alongside(function.float64, *operands)

    def move(self, mover: Mover, *operands: Tensor) -> Tensor:
        return self._alongside(mover, *operands)

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        total = super().total(place, terms, running)
        if running or terms.shape[-1] != self.length or terms not in self.padding:
            return total
        return total + self.count * self.padding[terms][..., -1:]

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        return a @ b if a.shape[-1] == self.length else self._alongside(torch.matmul, a, b)


def _emulations(case: CaseFile) -> Iterator[Candidate]:
    census = case.census
    for length in list(dict.fromkeys(length for length, _ in census.sums))[:4]:
        places = [place for place, (n, _) in enumerate(census.sums) if n == length]
        alone = [[place] for place in places if place not in census.counts]
        recounts = (False, True)[: 1 + any(x == length for x, _ in census.constants)]
        for count in _tails(length):
            for group in [places, *(alone if 1 < len(places) <= 4 else ())]:
                text = (
                    f"the result without the last {count:,} of {length:,} terms in "
                    f"{census.sums[group[0]][1].name}{_remainder(length, count)}"
                )
                for recount in recounts if group is places else (False,):
                    yield text, case.emulate(_Dropping(length, count, recount, group))
        if set(places) <= set(census.products):  # zeros add nothing to these
            continue
        widths = [width for width in _WIDTHS if 8 <= width < 2 * length and length % width]
        for count, width in {-length % width: width for width in reversed(widths)}.items():
            text = (
                f"the result with {count:,} zeros counted after the {length:,} terms in "
                f"{census.sums[places[0]][1].name}, which fill up a block of {width:,}"
            )
            yield from ((text, case.emulate(_Padding(length, count, x))) for x in recounts)


@detector(Tier.EMULATED, rank=120)
def in_a_sum(case: CaseFile) -> Reproduction | None:
    if case.sample.mismatch[case.sample.bad].all():  # NaNs do not show how many terms made them
        return None
    # Any terms that a long sum loses scale it alike, so the last ones must do better than that.
    sample, most_left = case.sample, 0.3
    if len(sample.distinct) >= 4:
        scaled = sample.truth * (1 + least_squares(sample, sample.truth, sample.truth))
        most_left = min(most_left, sample.fit(scaled).left)
    return case.best(_emulations(case), case.may_be_formula, most_left, complete=True)


@detector(Tier.TRACED, rank=80)
def in_whole_blocks(case: CaseFile) -> str | None:
    """The user's kernel is right on inputs that are cut to a multiple of some block."""
    subject = case.subject
    if subject is None or subject.kernel is None or case.window or not case.may_be_formula():
        return None
    if case.is_elementwise or case.format is None:
        return None  # `at_the_end` sees such a tail
    tensors = {place: x for place, x in subject.tensors.items() if x.layout == torch.strided}
    error = rms(case.whole.relative)

    def is_right(length: int, start: int, kept: int) -> bool | None:
        cut = {place: _cut(x, length, start, kept) for place, x in tensors.items()}
        mine, eager = (subject.output(case.place, cut, eager=flag) for flag in (False, True))
        if mine is None or eager is None or mine.shape != eager.shape:
            return None
        left = rms(flat_real(mine) - flat_real(eager)) / (rms(flat_real(eager)) or 1.0)
        return left < error / 30

    for length in sorted({n for x in tensors.values() for n in x.shape}, reverse=True)[:3]:
        widths = [width for width in _WIDTHS if 4 <= width <= length / 2 and length % width]
        for kept, width in {length - length % width: width for width in reversed(widths)}.items():
            # Both ends, in case the cut only took away the values that it is wrong on.
            ends = is_right(length, 0, kept) and is_right(length, length - kept, kept)
            # A fault that comes with size, and not with a remainder, spares shorter inputs too.
            if ends and is_right(length, 0, kept - 1) is False:
                return (
                    f"it is right when the inputs are cut from {length:,} positions to {kept:,}, "
                    f"a multiple of {width}"
                )
    return None


def _cut(x: Tensor, length: int, start: int, kept: int) -> Tensor:
    window = tuple(slice(start, start + kept) if n == length else slice(None) for n in x.shape)
    return x.detach()[window].contiguous().requires_grad_(x.requires_grad)


@detector(Tier.PATTERN, rank=40)
def probed(case: CaseFile) -> str | None:
    """The end of an input has no effect on the result, though it should."""
    whole = case.whole
    if case.subject is None or case.is_elementwise or not case.may_be_formula():
        return None
    floats = [(p, x) for p, x in case.subject.tensors.items() if x.is_floating_point()]
    for place, x in floats[:3]:
        for dim in (dim for dim in range(x.ndim) if x.shape[dim] >= 5):
            last, first, middle = (_spiked(x, dim, i) for i in (-1, 0, x.shape[dim] // 3))
            output = case.probe({place: last})
            if output is None or not same(output, whole.actual).all():
                continue
            before, after = case.probe({}, eager=True), case.probe({place: last}, eager=True)
            if before is None or after is None or share(~same(before, after)[whole.bad]) < 0.5:
                continue
            # Where an output has that position too, only it is wrong: `at_the_end` judges those.
            if x.shape[dim] in case.shape and share(~same(before, after)) <= 1 / x.shape[dim]:
                continue
            others = (case.probe({place: spiked}) for spiked in (first, middle))
            if all(other is not None and not same(other, whole.actual).all() for other in others):
                return (
                    f"changing the last of {x.shape[dim]:,} positions along dimension {dim} of "
                    f"argument {place} has no effect on the result, though it should"
                )
    return None


def _spiked(x: Tensor, dim: int, index: int) -> Tensor:
    wide = x.detach().float() if x.itemsize == 1 else x.detach()
    largest = float(wide.abs().nan_to_num_(0.0, 0.0).max())
    spiked = with_values(x, x)
    spiked.detach().select(dim, index).copy_(
        torch.tensor(2 * largest + 1, dtype=torch.float64).to(x.dtype)
    )
    return spiked
