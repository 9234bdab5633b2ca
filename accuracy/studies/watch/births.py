"""Where a hazard begins: in the call that made a tensor with its signs, and was handed none."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from accuracy.floats import dtype_name
from accuracy.floats.dtypes import is_finite
from accuracy.studies.watch.result import HazardName
from accuracy.studies.watch.sightings import Extent, Handover, WatchedCall

#: Near overflow is within this factor of the largest value: three binades.
_HEADROOM = 8
#: A tensor whose largest value is this far under the normal range has lost two bits of that
#: value, and more of the others.
_SHORTFALL = 4
#: Masks add this, or the format's lowest value, to what is to be ignored.
_CUSTOMARY_MASK = -1e4
#: A scaled gradient is not blamed for an infinity below the first size, nor a NaN below the
#: second: no ordinary module magnifies those beyond float16's range.
_SAFE_GRADIENTS = 2.0**6, 2.0**10

Birth = tuple[HazardName, str, str]


@functools.cache
def _limits(dtype: torch.dtype) -> tuple[float, float, float]:
    """The largest value, the smallest normal one, and the smallest of all."""
    info = torch.finfo(dtype)
    return info.max, info.smallest_normal, info.smallest_normal * info.eps


def is_masked(x: Extent) -> bool:
    """Whether its lowest value is one that marks what is to be ignored."""
    lowest = -_limits(x.dtype)[0]
    customary = abs(x.low / _CUSTOMARY_MASK - 1) < 0.05
    apart = x.low / 2 < x.high < -lowest / _HEADROOM
    return (apart and (x.low < 0.99 * lowest or customary)) or (x.high == 0 and x.low < -1e3)


def _signs(sighting: Handover) -> tuple[str, ...]:
    x = sighting.extent
    top, normal, least = _limits(x.dtype)
    largest, is_gradient = x.largest, sighting.role == "gradient"
    if normal <= largest < top / _HEADROOM:
        return ()
    if largest == math.inf:
        if is_gradient or not x.high < math.inf:
            return ("nonfinite",)
        return () if x.high == 0 else ("minus_infinity",)
    if largest >= normal:
        return () if is_masked(x) and not is_gradient else ("near_overflow",)
    if largest:
        # A bias before a normalisation has no gradient but the noise of rounding.
        is_noise = sighting.parameter and len(x.shape) < 2
        return ("underflow",) if largest < normal / _SHORTFALL and not is_noise else ()
    if is_gradient:
        handed = max((each.extent.largest for each in sighting.maker.gradients), default=0.0)
        return ("underflow",) if 0 < handed < normal / _SHORTFALL else ()
    return ("underflow",) if 0 < sighting.flushed < least else ()


def _handed(sighting: Handover) -> list[Handover]:
    return sighting.maker.gradients if sighting.role == "gradient" else sighting.maker.values


def mark(sightings: Sequence[Handover]) -> list[tuple[str, Handover]]:
    """Give each its signs, in the order they were made. Returns those that are new with it."""
    new = []
    for sighting in sightings:
        if signs := _signs(sighting):
            inherited = {sign for each in _handed(sighting) for sign in each.signs}
            new += [(sign, sighting) for sign in signs if sign not in inherited]
            sighting.signs = signs
    return new


def _subject(sighting: Handover) -> str:
    dtype = dtype_name(sighting.extent.dtype)
    if sighting.parameter:
        return f"the {dtype} gradient of {sighting.parameter}"
    if sighting.role == "gradient" and sighting.maker.module is None:
        return f"the {dtype} gradient that the loss hands to the model"
    return {
        "result": f"its {dtype} result",
        "operand": f"a {dtype} tensor that it computes for one of its modules",
        "input": f"the model's {dtype} input",
        "loss": f"the {dtype} loss",
        "gradient": f"the {dtype} gradient that it passes back",
    }[sighting.role]


def out_of_range(new: Sequence[tuple[str, Handover]]) -> Iterator[Birth]:
    for sign, sighting in new:
        x, where = sighting.extent, sighting.maker.path
        top, normal, least = _limits(x.dtype)
        if sign == "near_overflow":
            share = f"{x.largest / top:.0%} of the format's largest value, {top:.5g}"
            yield "near_overflow", where, f"{_subject(sighting)} reaches {x.largest:.4g}, {share}"
        elif sign == "underflow" and x.largest:
            bits = int(x.largest / least).bit_length()
            size = f"is at most {x.largest:.3g}, under the smallest normal value, {normal:.3g}"
            yield "underflow", where, f"{_subject(sighting)} {size}, and keeps {bits} bits or fewer"
        elif sign == "underflow":
            why = f"in float64 it reaches {sighting.flushed:.3g}"
            if not sighting.flushed:
                why = f"the one that it was handed reaches only {_largest_handed(sighting):.3g}"
            zeros = f"is all zeros: {why}, and the format ends at {least:.3g}"
            yield "underflow", where, f"{_subject(sighting)} {zeros}"


def silent_loss(gradients: Sequence[Handover]) -> Iterator[Birth]:
    """The loss lies outside the model, so what its gradient should have been is not seen."""
    first = [x for x in gradients if x.maker.module is None]
    if first and all(x.extent.dtype == torch.float16 and not x.extent.largest for x in first):
        least = _limits(torch.float16)[2]
        why = f"unless the loss is flat here, it fell under {least:.3g}; scale the loss"
        yield "underflow", "", f"{_subject(first[0])} is all zeros: {why}"


def _largest_handed(sighting: Handover) -> float:
    sizes = (x.extent.largest for x in _handed(sighting))
    return max((size for size in sizes if size < math.inf), default=math.nan)


def source_of(sighting: Handover, masks: set[str]) -> Handover:
    """Back along the negative infinities that led to it, other than those known to be masks."""
    seen = [sighting]
    while earlier := [
        x
        for x in _handed(seen[-1])
        if "minus_infinity" in x.signs and x.maker.path not in masks and x not in seen
    ]:
        seen.append(earlier[-1])
    return seen[-1]


def broken_parameter(call: WatchedCall) -> str:
    own = call.module.named_parameters(call.path, recurse=False) if call.module else ()
    return next((name for name, x in own if not is_finite(x)), "")


def nonfinite(sighting: Handover) -> Birth:
    x = sighting.extent
    kind = "a NaN" if math.isnan(x.high) else "an infinity"
    way = "backward" if sighting.role == "gradient" else "forward"
    evidence = f"in the {way} pass, {_subject(sighting)} is the first to hold {kind}"
    if way == "forward" and (name := broken_parameter(sighting.maker)):
        evidence += f"; its parameter {name} is not finite"
    elif not math.isnan(handed := _largest_handed(sighting)):
        evidence += f"; what went in was finite, and at most {handed:.4g}"
    return "nonfinite", sighting.maker.path, evidence


def may_be_overflow(gradient: Handover) -> bool:
    """Whether a smaller scale of the loss might keep this gradient finite."""
    handed = [x.extent for x in _handed(gradient) if x.extent.largest < math.inf]
    if gradient.parameter or not handed:
        return True
    terms = max(x.shape.numel() for x in handed) / gradient.extent.shape.numel()
    size = max(x.largest for x in handed) * max(terms, 1)
    return size >= _SAFE_GRADIENTS[math.isnan(gradient.extent.high)]
