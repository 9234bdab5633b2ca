"""Memory is read or written in the wrong order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

import torch
from torch import Tensor

from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import rms
from accuracy.oracle.program import Ref


def _is_plain(x: Tensor) -> bool:
    if x.layout != torch.strided:
        return True
    return x.is_contiguous() and not x.storage_offset() and not (x.is_conj() or x.is_neg())


def _plain(x: Tensor) -> Tensor:
    copy = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
    return copy.requires_grad_(x.requires_grad)


@detector(Tier.DIRECT, rank=10)
def probed(case: CaseFile) -> str | None:
    """The same values in plain contiguous tensors give the right result."""
    odd = (
        {p: x for p, x in case.subject.tensors.items() if not _is_plain(x)} if case.subject else {}
    )
    whole = case.whole
    output = case.probe({place: _plain(x) for place, x in odd.items()}) if odd else None
    if output is None:
        return None
    left = whole.apart(output, whole.rounded)
    if rms(left) > max(2.0, rms(whole.size) / 1000) or rms(left) > rms(whole.size) / 10:
        return None
    again = case.probe({})  # or else it was the second call that helped
    if again is None or not case.sample.fit(again[case.picked]).holds:
        return None
    layouts = " and ".join(
        f"strides {x.stride()}" + (f" at offset {x.storage_offset()}" if x.storage_offset() else "")
        for x in odd.values()
    )
    return f"it is right on contiguous copies of the inputs, and wrong on {layouts}"


def _misread(x: Tensor, offset: int) -> Tensor | None:
    """What a kernel sees that takes `x` for contiguous memory from `offset` on."""
    memory = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())
    values = memory[offset : offset + x.numel()]
    return values.view(x.shape) if len(values) == x.numel() else None


def _miswritten(case: CaseFile, values: Tensor | None, like: Tensor) -> Tensor | None:
    """Contiguous `values`, read back in the dimension order of `like`."""
    if values is None or len(values) != case.shape.numel() or case.is_complex:
        return None
    if like.ndim != len(case.shape):
        return None
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    stored = values.reshape([case.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(like.ndim)]).flatten()


def _as_given(case: CaseFile) -> dict[Ref, Tensor]:
    """The whole tensor behind each leaf. A tile's slice has a layout that no kernel ever saw."""
    if case.window is None:
        return case.leaves
    leaves = case.window.whole.leaves
    return {ref: leaves[ref.whole].detach() for ref in case.leaves if ref.whole in leaves}


def _emulations(case: CaseFile) -> Iterator[Candidate]:
    given = _as_given(case)
    odd = {ref: x for ref, x in given.items() if not _is_plain(x)}
    for group in [odd, *({ref: x} for ref, x in odd.items() if len(odd) > 1)] if odd else ():
        names = " and ".join(map(case.name_of, group))
        for text, keep in (("strides", 1), ("strides and offset", 0)):
            read = {ref: _misread(x, keep * int(x.storage_offset())) for ref, x in group.items()}
            leaves = {ref: x[ref.index] for ref, x in read.items() if x is not None}
            emulated = case.emulate(leaves=leaves)
            yield f"the result with the {text} of {names} ignored", emulated
            if case.window is None:
                both = f"the result with the {text} of {names} and of the output ignored"
                yield both, _miswritten(case, emulated, next(iter(group.values())))
    squares = [ref for ref, x in given.items() if x.ndim > 1 and x.shape[-1] == x.shape[-2]]
    for ref in squares[:4]:
        text = f"the result with {case.name_of(ref)} read transposed"
        yield text, case.emulate(leaves={ref: given[ref].mT[ref.index]})
    if case.window or case.is_complex or not 2 <= len(case.shape) <= 4:
        return
    truth = case.whole.truth
    for order in list(permutations(range(len(case.shape))))[1:]:
        text = f"the precise result stored in the dimension order {order}"
        yield text, truth.view(case.shape).permute(order).flatten()[case.picked]
        back = torch.tensor(order).argsort().tolist()
        stored = truth.view([case.shape[dim] for dim in order])
        text = f"the precise result read as if it were stored in the dimension order {order}"
        yield text, stored.permute(back).flatten()[case.picked]


@detector(Tier.EMULATED, rank=10)
def reproduced(case: CaseFile) -> Reproduction | None:
    if case.sample.relative.max() < 0.01 and not case.sample.mismatch.any():
        return None
    return case.best(_emulations(case))
