"""The least that must be declared for a result to be sound."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from accuracy.budget.widths import Widths
from accuracy.floats import format_of
from accuracy.floats.dtypes import is_wider
from accuracy.floats.numerics import FAST_TENSOR_CORES, NAMED, TENSOR_CORES, Numerics
from accuracy.oracle.program import Program
from accuracy.oracle.rules import Trait, has_trait

_HALVES = ("float16", "bfloat16")
_NARROW_SUMS = [Numerics(accumulator=half) for half in _HALVES]
_NARROW_STEPS = [Numerics(intermediates=half) for half in _HALVES]
#: These widen a budget so far that many a fault would hide in it, so the cause must agree.
_BY_CAUSE = {
    "narrow_accumulator": _NARROW_SUMS,
    "precision_leak": [Numerics(operands="bfloat16"), *_NARROW_STEPS],
}
#: No declaration makes such a kernel sound, though it may stop the tests from seeing the fault.
_MISTAKES = ("logic", "tail", "layout", "stale_guard", "special_values")


def least_numerics(
    program: Program,
    outputs: Sequence[Tensor],
    declared: Numerics,
    causes: Sequence[str],
    passes: Callable[[Numerics], bool],
) -> Numerics | None:
    """The first of the usual declarations under which `passes`, from the narrowest on."""
    if causes and causes[0] in _MISTAKES:
        return None
    if narrow := _returned_in(program, outputs):
        additions = [Numerics(intermediates=narrow)]
    elif all(ref.dtype == torch.float64 for ref in program.outputs):  # half formats allow anything
        additions = [Numerics(subnormals="flush")]
        if any(name in _BY_CAUSE for name in causes):
            additions.append(Numerics(intermediates="float32"))
    else:
        additions = [*_shortcuts(program), *(x for name in causes for x in _BY_CAUSE.get(name, ()))]
    if "narrow_accumulator" in causes:  # its noise may be no larger than that of TF32
        additions = [x for x in additions if not x.operands]
    if torch.bfloat16 in {ref.dtype for ref in program.leaves}:
        # Its kernels round to the format of their data, though many float16 steps may err as much.
        additions.sort(key=lambda x: "float16" in (x.accumulator, x.intermediates))
    wider = dict.fromkeys(declared | addition for addition in additions)
    return next((x for x in wider if x != declared and passes(x)), None)


def _shortcuts(program: Program) -> Iterator[Numerics]:
    """Those that hardware offers and that bear on the program, alone and then in pairs."""
    widths = Widths(program, program)
    products = [step for step in program.steps if has_trait(step, Trait.PRODUCT)]
    found = [Numerics(subnormals="flush"), Numerics(functions="fast")]
    if products:
        yield Numerics(accumulator=TENSOR_CORES)
    if any(map(widths.multiplies_codes, products)):
        found.append(Numerics(accumulator=FAST_TENSOR_CORES))
    if any(widths.storage(step).bits >= 32 for step in products):
        found.append(NAMED["tf32"])
    yield from found
    yield from (a | b for a, b in itertools.combinations(found, 2))


def _returned_in(program: Program, outputs: Sequence[Tensor]) -> str | None:
    """The dtype of an output that is narrower than `fn`'s, which nothing else can allow."""
    for ref, output in zip(program.outputs, outputs, strict=True):
        floats = output.is_floating_point() and ref.dtype.is_floating_point
        if floats and is_wider(ref.dtype, output.dtype):
            return format_of(output.dtype).name
    return None
