"""The least that must be declared for a result to be sound."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from accuracy.budget.widths import Widths
from accuracy.floats import format_of
from accuracy.floats.numerics import FAST_TENSOR_CORES, NAMED, TENSOR_CORES, Numerics
from accuracy.oracle.program import Program
from accuracy.oracle.rules import find_rule

_HALVES = ("float16", "bfloat16")


def least_numerics(
    program: Program,
    outputs: Sequence[Tensor],
    declared: Numerics,
    passes: Callable[[Numerics], bool],
) -> Numerics | None:
    """The first of the usual declarations under which `passes`, from the narrowest on."""
    for addition in _usual(program, outputs):
        wider = declared | addition
        if wider != declared and passes(wider):
            return wider
    return None


def _usual(program: Program, outputs: Sequence[Tensor]) -> Iterator[Numerics]:
    """Those that bear on the program. Hardware's own shortcuts come first, also in pairs."""
    widths, steps = Widths(program, program), [step for step in program.steps if not step.moves]
    products = [step for step in steps if (rule := find_rule(step.op)) and rule.product]
    formats = {widths.of(ref) for step in steps for ref in step.outputs if not ref.is_discrete}
    wide = any(fmt.bits >= 32 for fmt in formats)
    single = [step for step in products if widths.storage(step).bits == 32]
    coded = any(map(widths.multiplies_codes, products))
    shortcuts = [
        *[Numerics(accumulator=TENSOR_CORES)]
        * (coded or len(single) < len(products) or wide)
        * bool(products),
        Numerics(subnormals="flush"),
        Numerics(functions="fast"),
        *[NAMED["tf32"]] * bool(single),
        *[Numerics(accumulator=FAST_TENSOR_CORES)] * coded,
    ]
    if narrow := _returned_in(program, outputs):
        yield Numerics(intermediates=narrow)
        return
    yield from shortcuts
    for pair in itertools.combinations(shortcuts[bool(products) :], 2):
        yield functools.reduce(operator.or_, pair)
    if single:
        yield Numerics(operands="bfloat16")
    for half in _HALVES:
        if any(not step.pointwise for step in steps):
            yield Numerics(accumulator=half)
        if any(not format_of(half).holds(fmt) for fmt in formats):
            yield Numerics(intermediates=half)


def _returned_in(program: Program, outputs: Sequence[Tensor]) -> str | None:
    """The dtype of an output that is narrower than `fn`'s, which nothing else can allow."""
    for ref, output in zip(program.outputs, outputs, strict=True):
        floats = output.is_floating_point() and ref.dtype.is_floating_point
        if floats and output.itemsize < ref.dtype.itemsize:
            return format_of(output.dtype).name
    return None
