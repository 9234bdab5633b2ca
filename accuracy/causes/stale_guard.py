"""The kernel goes on using something from an earlier call."""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import noise_like, rms, same, share
from accuracy.causes.probes import Suspect, with_values


@detector(Tier.DIRECT, rank=60)
def until_repeated(case: CaseFile) -> str | None:
    """The first call is wrong, and every repeat of it is right."""
    whole = case.whole
    if case.subject is None or case.subject.kernel is None:
        return None
    for _ in range(3):
        again = case.probe({})
        if again is None or rms(whole.apart(again, whole.rounded)) > min(2, rms(whole.size) / 10):
            return None
    # A fault that strikes at random also goes away, but does not come back on demand.
    others = {place: _other(case.subject, place) for place in case.subject.tensors}
    case.probe({place: x for place, x in others.items() if x is not None})
    after = case.probe({})
    if after is None or rms(whole.apart(after, whole.rounded)) <= 2:
        return None
    return "it is wrong after a call with other inputs, and right when the call is repeated"


def _other(subject: Suspect, place: int) -> object:
    argument = subject.given[place]
    if isinstance(argument, bool):
        return not argument
    if isinstance(argument, int | float):
        return argument * 2 + 1
    if isinstance(argument, Tensor) and argument.numel() and argument.layout == torch.strided:
        if argument.is_floating_point():
            return subject.altered(place, lambda x: x * 0.5 + (1.5 + noise_like(x)) / 4)[0]
        return with_values(argument, argument.flatten().roll(1).view(argument.shape))
    return None


def _neutral(argument: object) -> list[object]:
    """The values that an argument has in effect when it is simply forgotten."""
    if isinstance(argument, Tensor):
        return [torch.zeros_like(argument), torch.ones_like(argument)]
    return [type(argument)(value) for value in (0, 1)]  # type: ignore[call-arg]


@detector(Tier.DIRECT, rank=80)
def ignores_an_argument(case: CaseFile) -> str | None:
    """An argument has no effect, and the result is not that of leaving it out."""
    subject, actual = case.subject, case.whole.actual
    if subject is None or subject.kernel is None or not actual.nan_to_num(0.0, 0.0, 0.0).any():
        return None
    if share(case.whole.finite[case.whole.bad]) < 0.5:
        return None
    for place, argument in enumerate(subject.given[:8]):
        other = _other(subject, place)
        output = None if other is None else case.probe({place: other})
        if output is None or not same(output, actual).all():
            continue
        # A sum that has stalled is also deaf to small changes, but not to zeros.
        zeroed = case.probe({place: _neutral(argument)[0]})
        if zeroed is not None and not same(zeroed, actual).all():
            continue
        before, after = case.probe({}, eager=True), case.probe({place: other}, eager=True)
        if before is None or after is None or same(before, after).all():
            continue
        # An earlier value errs by about as much as another one moves the result.
        if case.sample.reach(after[case.picked], before[case.picked]) < 0.1:
            continue
        forgotten = (case.probe({place: value}, eager=True) for value in _neutral(argument))
        if any(x is not None and case.sample.fit(x[case.picked]).holds for x in forgotten):
            continue
        if not case.may_be_formula():  # it uses the right value, however it came by it
            continue
        return f"argument {place} has no effect on the result, as if an earlier value were kept"
    return None


@detector(Tier.EMULATED, rank=140)
def in_a_copy(case: CaseFile) -> Reproduction | None:
    """The kernel holds its own copy of a parameter, with other values."""
    if case.subject is None or (trace := case.trace) is None:
        return None
    theirs = [x for ref, x in trace.program.leaves.items() if ref not in trace.program.inputs]
    swaps = {}
    for ref, leaf in case.leaves.items():
        alike = [x.to(leaf.dtype) for x in theirs if (x.shape, x.dtype) == (ref.shape, ref.dtype)]
        if ref.shape.numel() > 1 and alike and not any(same(x, leaf).all() for x in alike):
            distances = [rms(x.double() - leaf.double()) for x in alike]
            swaps[ref] = alike[distances.index(min(distances))]
    if not swaps:
        return None
    names = " and ".join(map(case.name_of, swaps))
    text = f"the result with the kernel's own, different copy of {names}"
    return case.best([(text, case.emulate(leaves=swaps))])
