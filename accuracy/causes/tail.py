"""The last elements, which do not fill a vector or a block, are left out or mishandled."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from accuracy.causes.case import Candidate, Case, Reproduction
from accuracy.causes.elements import flat_real, rms, same, share
from accuracy.causes.emulation import Emulator
from accuracy.causes.probes import with_values

_WIDTHS = tuple(2**k for k in range(1, 15))


def _tails(length: int) -> list[int]:
    """The likely numbers of elements to lose: a remainder, one, or a whole last block."""
    remainders = [length % width for width in _WIDTHS if width < length]
    blocks = [w for w in _WIDTHS if length % w == 0 and 2 * w <= length and 4 <= w <= 256]
    return [count for count in dict.fromkeys([*remainders, 1, *blocks]) if 0 < count < length]


def _remainder(length: int, count: int) -> str:
    width = next((w for w in _WIDTHS if w < length and length % w == count), None)
    return f", which is what blocks of {width} leave over" if width and count > 1 else ""


def at_the_end(case: Case) -> str | None:
    """Only the last positions are wrong, along some dimension or in memory."""
    whole = case.whole
    size = whole.size.view(*case.shape, -1).amax(-1) if len(whole) else whole.size
    # Against the bulk of the errors, since two tensors alone do not say what is innocent.
    wrong = size > max(8.0, float(size.max()) * 1e-9 if case.subject is None else 0.0)
    views = [(wrong.flatten(), 0), *((wrong, dim) for dim in range(wrong.ndim) if wrong.ndim > 1)]
    for view, dim in views:
        rows = view.movedim(dim, 0).reshape(view.shape[dim], -1)
        hit = rows.any(1).nonzero()[:, 0]
        if not len(hit):
            return None
        length, found = len(rows), len(rows) - int(hit[0])
        if len(hit) == 1 and found > 1:  # one position, and not the last
            continue
        count = min((n for n in _tails(length) if n >= found), default=found)
        count = count if count <= 2 * found + 2 else found
        if 2 * count > length or share(rows[-count:]) < 0.3 or length < 5:
            continue
        if not _is_sudden(size.flatten() if view.ndim == 1 else size, dim, count):
            continue
        # A rare small error has to fall somewhere.
        gross = whole.mismatch.any() or whole.relative.max() > 0.02
        if not gross and (count / length) ** len(hit) > 1e-3:
            continue
        if _follows_the_values(case, wrong.flatten()):
            return None
        where = f"along dimension {dim}" if view.ndim > 1 else "elements"
        zeros = share(whole.actual[whole.bad] == 0) == 1
        return (
            f"only the last {count:,} of {length:,} {where} {'are' if count > 1 else 'is'} "
            f"wrong{' (left at zero)' if zeros else ''}{_remainder(length, count)}"
        )
    return None


def _is_sudden(size: Tensor, dim: int, count: int) -> bool:
    """An error that grows along a scan also ends up in the last positions, but gradually."""
    rows = size.movedim(dim, 0).reshape(size.shape[dim], -1).amax(1)
    return bool(rows[-count:][:3].max() > 4 * rows[:-count][-8:].max())


def _follows_the_values(case: Case, wrong: Tensor) -> bool:
    """Whether the wrong positions hold unusual inputs, as the end of a sorted range does."""
    if case.subject is not None and case.is_elementwise:
        turned = {
            p: with_values(x, x.flatten().flip(0).view(x.shape))
            for p, x in case.subject.tensors.items()
        }
        if (output := case.probe(turned)) is not None:
            return share(same(output.flip(0), case.whole.actual)[wrong]) > 0.9 and not _blank(case)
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


def _blank(case: Case) -> bool:
    """Zeros for values of ordinary size."""
    whole = case.whole
    blank = (whole.actual == 0) & (whole.relative > 0.01)
    return share(blank[whole.bad]) >= 0.9 and case.subject is None


class _Dropping(Emulator):
    """Leaves the last terms out of some sums. `rescale` makes a mean of the others."""

    def __init__(self, places: Collection[int], count: int, rescale: bool = False) -> None:
        super().__init__()
        self.places, self.count, self.rescale = places, count, rescale

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        if place not in self.places or running:
            return super().total(place, terms, running)
        length = terms.shape[-1]
        total = terms[..., : -self.count].sum(-1, keepdim=True)
        return total * (length / (length - self.count)) if self.rescale else total

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        if place not in self.places:
            return a @ b
        return a[..., : -self.count] @ b[..., : -self.count, :]


def _emulations(case: Case) -> Iterator[Candidate]:
    sums = case.census.sums
    for length in list(dict.fromkeys(length for length, _ in sums))[:4]:
        places = [place for place, (n, _) in enumerate(sums) if n == length]
        alone = [[place] for place in places if place not in case.census.counts]
        groups = [places, *(alone if 1 < len(places) <= 4 else ())]
        for count in _tails(length):
            for group in groups:
                text = (
                    f"the result without the last {count:,} of {length:,} terms in "
                    f"{sums[group[0]][1].name}{_remainder(length, count)}"
                )
                yield text, case.emulate(_Dropping(group, count))
                if any(math.isclose(x, length, abs_tol=1) for x, _ in case.census.constants):
                    yield text, case.emulate(_Dropping(group, count, rescale=True))


def in_a_sum(case: Case) -> Reproduction | None:
    return case.best(_emulations(case), case.may_be_formula, most_left=0.3)


def in_whole_blocks(case: Case) -> str | None:
    """The user's kernel is right on inputs that are cut to a multiple of some block."""
    subject = case.subject
    if subject is None or subject.kernel is None or not case.may_be_formula():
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


def probed(case: Case) -> str | None:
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
            others = (case.probe({place: spiked}) for spiked in (first, middle))
            if all(other is not None and not same(other, whole.actual).all() for other in others):
                return (
                    f"changing the last of {x.shape[dim]:,} positions along dimension {dim} of "
                    f"argument {place} has no effect on the result, though it should"
                )
    return None


def _spiked(x: Tensor, dim: int, index: int) -> Tensor:
    values = x.detach().to(torch.float64, copy=True)
    values.select(dim, index).fill_(2 * float(values.abs().nan_to_num(0.0, 0.0).max()) + 1)
    return with_values(x, values)
