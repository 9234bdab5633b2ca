"""How an elementwise primitive carries the errors of its operands, and what it adds to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.budget.noisy import (
    NONE,
    REACH,
    Error,
    Noisy,
    each,
    finite,
    fits,
    nearest,
    rounding,
)
from accuracy.budget.setting import Setting
from accuracy.floats import Format, format_of
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Function

#: An elementary function errs like this many roundings, and mostly in the same way everywhere.
ELEMENTARY = 2.0
#: Special functions are pieced together from series and recurrences, and get twice that.
_SPECIAL = 4.0
ARITHMETIC = (f.ADD, f.SUBTRACT, f.MULTIPLY, f.DIVIDE, f.SQUARE)
#: Slopes are those of chords over this many deviations, which also holds where they bend.
_CHORD = 3.0
#: The shortest chord, relative to the argument, whose slope float64 resolves.
_SHORTEST = 2.0**-46
#: A chord stops this far, relative to its start, from the edge of the function's domain.
_MARGIN = 2.0**-10
#: Over a chord this long, a sine may take any value.
_PERIODIC = 3.0
#: The relative change of an operand by which a function's condition is measured.
NUDGE = 2.0**-24
_FLOAT32 = format_of(torch.float32)


def is_exact(function: Function) -> bool:
    return function.ulps == 0


def is_special(function: Function) -> bool:
    return function.ulps is None and function not in ARITHMETIC


def of_exponent(deviation: Tensor) -> Tensor:
    """The relative deviation of an exponential, from that of its argument."""
    return (deviation * _CHORD).clamp_(max=100).expm1_().div_(_CHORD)


def carried(function: Function, operands: Sequence[Noisy], count: Callable[[Tensor], int]) -> Noisy:
    """The function's values, with the errors that its operands bring."""
    result = each(function.float64, *operands)
    if is_exact(function):
        result = replace(result, grid=widest_grid(operands))
    if not any(x.error for x in operands):
        return result
    operands = [
        x.broadcast(count(x.value)) if count(x.value) < count(result.value) else x for x in operands
    ]
    error = _error(function, operands, result.value)
    if not result.value.sum().isfinite():
        special = ~result.value.isfinite()
        error = error.map(lambda part: part.expand(special.shape).masked_fill(special, 0))
    return replace(result, error=error)


def by_reciprocal(quotient: Noisy, divisor: Noisy, fmt: Format) -> Noisy:
    """With the known error of a reciprocal that is rounded to the format."""
    inverse = 1 / divisor.twin
    change = finite(nearest(inverse, fmt) / inverse - 1) * (inverse.abs() >= fmt.smallest_normal)
    if not change.any():
        return quotient
    shifted = replace(quotient, twin=quotient.twin * (1 + change))
    return shifted.plus(Error.systematic(finite(quotient.value) * change / 3))


def widest_grid(operands: Sequence[Noisy]) -> Format | None:
    """A format that holds them all. A constant such as the 0 of a ReLU need only fit it."""
    constants = [x for x in operands if x.grid is None and not x.error and x.value.numel() == 1]
    others = [x for x in operands if not any(x is constant for constant in constants)]
    for grid in (x.grid for x in others if x.grid):
        if all(grid.holds(x.grid) for x in others):
            return grid if all(fits(x.value, grid).all() for x in constants) else None
    return None


def _error(function: Function, operands: Sequence[Noisy], value: Tensor) -> Error:
    a, b = operands[0], operands[-1]
    if function is f.ADD:
        return a.error + b.error
    if function is f.SUBTRACT:
        return a.error + -b.error
    if function is f.NEGATE:
        return -a.error
    if function is f.MULTIPLY:
        both = Error(a.error.deviation).scaled(b.error.deviation) if b.error else Error()
        return a.error.scaled(b.value) + b.error.scaled(a.value) + both
    if function is f.SQUARE:
        return a.error.scaled(2 * a.value) + Error.systematic(a.error.deviation.square())
    if function is f.DIVIDE:
        if not b.error:
            return a.error.scaled(1 / b.value)
        nearer = (1 - _CHORD * b.deviation / b.value.abs()).clamp(min=1 / 16) * b.value
        return a.error.scaled(1 / nearer) + b.error.scaled(-value / nearer)
    if function is f.ABS:
        folded = (a.deviation - value / 2).clamp(min=0) / 2  # noise about zero has a positive mean
        return a.error.scaled(torch.ones_like(value).copysign(a.value)) + Error.systematic(folded)
    if function in (f.MAXIMUM, f.MINIMUM):
        return _extreme(a, b, value)
    if function is f.HULL:
        return a.error + flip(b.value - a.value, b.deviation)
    error = Error()
    for place, x in enumerate(operands):
        if x.error:
            error += _chord(function, [y.value for y in operands], place, x, value)
    return error


def _extreme(a: Noisy, b: Noisy, value: Tensor) -> Error:
    """An operand's error counts as far as it can carry that operand past the other."""

    def reaching(x: Noisy) -> Error:
        if not x.error:
            return x.error
        share = 1 - (x.value - value).abs() / (REACH * x.deviation)
        return x.error.scaled(share.nan_to_num(0).clamp(min=0))

    return reaching(a) + reaching(b)


def flip(jump: Tensor, deviation: Tensor = NONE) -> Error:
    """A decision that may go the other way, to a value `jump` off that has its own deviation.

    Flips may all go one way, so an eighth of the jump counts as systematic: then a sum of them
    all is within the ten deviations that a single element is allowed.
    """
    size = jump.abs().nan_to_num(math.inf, math.inf) / 2
    return Error.systematic(size, 1 / 4) + Error(deviation)


def decided(function: Function, x: Noisy, way: Callable[[], bool | None]) -> Noisy:
    """A stepped function. Where the error can cross one jump alone, `way` says if it does."""
    value, grid = function.float64(x.value), f.FORMAT_ROUNDINGS.get(function, [x.grid])[0]
    if not x.error:
        return Noisy.exact(value, grid)
    low, high = (function.float64(x.value + side * REACH * x.deviation) for side in (-1, 1))
    doubtful = (low != high) & x.value.isfinite()
    if not doubtful.any():
        return Noisy.exact(value, grid)
    twofold = doubtful & ((low == value) | (high == value)) & (high - low).isfinite()
    twofold &= high - low > 2 * REACH * x.deviation  # or the ends may have values between them
    if twofold.any() and (flips := way()) is not None:
        value = high.where(low == value, low).where(twofold, value) if flips else value
        if not (doubtful := doubtful & ~twofold).any():
            return Noisy.exact(value, grid)
    error = _steps(function, x, value).map(lambda part: part.where(doubtful, 0))
    return Noisy(value, function.float64(x.twin).where(doubtful, value), error, grid)


def _steps(function: Function, x: Noisy, value: Tensor) -> Error:
    reach = REACH * x.deviation
    low, high = (function.float64(x.value + side * reach) for side in (-1, 1))
    jump = torch.fmax(high - value, value - low)
    # Over many steps the function follows its argument, and only the last one is a flip.
    return flip((jump - reach).clamp(min=0)) + x.error.scaled((jump > 0).double())


def _chord(function: Function, values: list[Tensor], place: int, x: Noisy, value: Tensor) -> Error:
    unbounded = x.deviation.isinf()
    length = (_CHORD * finite(x.deviation)).maximum(finite(x.value).abs() * _SHORTEST)
    low, high = function.domain if place == 0 else (-math.inf, math.inf)
    slopes = []
    for side, edge in ((-1, low), (1, high)):
        step = length
        if math.isfinite(edge):
            step = length.minimum((x.value - edge).abs() * (1 - _MARGIN))
        moved = function.float64(*values[:place], x.value + side * step, *values[place + 1 :])
        slopes.append(((moved - value) / (side * length)).nan_to_num(0, math.inf, -math.inf))
    slope = slopes[0].where(slopes[0].abs() > slopes[1].abs(), slopes[1])
    if function.curvature:  # a chord across whole periods may be flat by chance
        slope = slope.where(length < _PERIODIC, (1 / finite(x.deviation)).clamp(max=1))
    error = x.error.scaled(slope.masked_fill(unbounded, 1) if unbounded.any() else slope)
    bend = finite((slopes[1] - slopes[0]) * x.deviation) / (2 * _CHORD)  # the mean of f″·e²/2
    return error + Error.systematic(bend)


def added(function: Function, operands: Sequence[Noisy], value: Tensor, setting: Setting) -> Tensor:
    """The deviation of the function's own roundings at the working precision."""
    fmt = setting.working
    size = rounding(value, fmt, inner=setting.composite)
    if setting.exacting and function.is_short:
        size.masked_fill_(function.is_short(*(x.value for x in operands)), 0)
    if function not in ARITHMETIC:
        if is_special(function):
            values = [x.value for x in operands]
            sensitivity = _near_zeros if len(values) == 1 else _with_parameter
            return size.hypot(rounding(sensitivity(function, values, value), fmt)) * _SPECIAL
        return size.mul_(ELEMENTARY)
    a, b = operands[0], operands[-1]
    if function in (f.MULTIPLY, f.DIVIDE):
        scales = (a, b) if function is f.MULTIPLY else (b,)
        for x in scales:
            if setting.exacting or x.value.numel() == 1:
                shifts = f.is_power_of_two(x.value) & (x.deviation == 0)
                if shifts.any():
                    size.masked_fill_(shifts & (value.abs() >= fmt.smallest_normal), 0)
    if function is f.DIVIDE:  # a kernel may multiply by the reciprocal, which is rarely exact
        return size
    if a.error or b.error:
        return size
    exact = fits(value, fmt)
    if function in (f.ADD, f.SUBTRACT):
        other = b.value if function is f.ADD else -b.value
        exact &= (value - a.value == other) & (value - other == a.value)
    elif fmt.bits == 64:
        exact &= fits(a.value, _FLOAT32) & fits(b.value, _FLOAT32)
    return size.masked_fill_(exact, 0)


def _near_zeros(function: Function, values: list[Tensor], value: Tensor) -> Tensor:
    """x·f′(x) where the function heads for a zero, and not for a pole or an asymptote.

    Only a table of its zeros could keep the relative error small there, so a special function
    is held to the absolute error that a rounding of its argument makes.
    """
    (x,) = values
    step = x.abs().clamp(max=64) * 2.0**-16
    low, high = (function.float64(x + side * step) for side in (-1, 1))
    rise, bend = (high - low) / 2, high - 2 * value + low
    no_pole_between = (high - value) * (value - low) > 0
    heads_for_zero = no_pole_between & (value * bend < rise.square() / 2)
    return finite(x * rise / step).masked_fill(~heads_for_zero, 0)


def _with_parameter(function: Function, values: list[Tensor], value: Tensor) -> Tensor:
    """What one rounding of each argument does, in the same units as `_near_zeros`.

    No table covers a function with a parameter, so it is held to being backward stable. An
    argument that only counts is a degree: the steps of a recurrence, with terms like its last two.
    """
    norm = NONE
    for place, x in enumerate(values):
        nudged, before = (
            function.float64(*values[:place], moved, *values[place + 1 :])
            for moved in (x * (1 + NUDGE), x - 1)
        )
        if (nudged == value)[value.isfinite()].all() and (x == x.round())[x.isfinite()].all():
            change = torch.hypot(finite(before), finite(value)) * finite(x).abs().sqrt() / 2
        else:
            change = finite(nudged - value) / (NUDGE * _SPECIAL)
        norm = torch.hypot(norm, change)
    return norm
