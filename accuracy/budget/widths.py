"""What an upcast in `fn` asks of a kernel: no more than a sound one of the inputs' dtype gives.

People write a reference as `op(x.double()).float()` or `op(q.float(), ...).to(q.dtype)`. No kernel
follows the first, so it is budgeted as if it were not there. The second is what a sound kernel
does itself: it works in float32, and rounds a product's operands to the half format of the data.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from accuracy.budget.setting import GRIDS
from accuracy.floats import Format, format_of
from accuracy.oracle.program import Program, Ref, Step
from accuracy.oracle.rules import Trait, has_trait, is_decision

_SINGLE, _DOUBLE = GRIDS[torch.float32], GRIDS[torch.float64]


def format_or_exact(dtype: torch.dtype) -> Format:
    """A step on integers alone has no format; whatever it makes of them is exact."""
    return format_of(dtype) if dtype.is_floating_point or dtype.is_complex else _DOUBLE


@dataclass(frozen=True)
class _Origin:
    """The data that a value comes from. Positions and constants have none, and stay wide."""

    narrowest: Format | None = None
    #: It depends on a float64 input.
    wide: bool = False
    #: It is that data still, only moved or widened.
    untouched: bool = False
    #: The format that it would have without upcasts to float64; None for a lone number.
    held: Format | None = None
    #: It is float8 data, at most scaled.
    coded: bool = False


class Widths:
    """`whole` is the program that `program` is a part of, whose outputs say what is asked.

    Any value may be held in the format `declared`, if there is one.
    """

    def __init__(self, program: Program, whole: Program, declared: Format | None = None) -> None:
        self.declared = declared
        self.returned, self.upcasts = _returned(whole), upcasts(whole)
        self.pulls, self.decides = _pulls(whole), any(map(is_decision, whole.steps))
        self.origins = {
            ref: _Origin(fmt, fmt.bits == 64 and ref in program.inputs, True, fmt, fmt.bits == 8)
            for ref in program.leaves
            if (fmt := GRIDS.get(ref.dtype.to_real()))
            and (ref.whole_shape or ref in program.inputs)
        }
        for step in program.steps:
            read = [self.origins[ref] for ref in step.operands if ref in self.origins]
            formats = [x.narrowest for x in read if x.narrowest]
            narrowest = min(formats, key=lambda fmt: (fmt.bits != 16, fmt.precision), default=None)
            copies = has_trait(step, Trait.COPIES)
            wide, untouched = any(x.wide for x in read), copies and all(x.untouched for x in read)
            scales = copies or has_trait(step, Trait.SCALES)
            for ref in step.outputs:
                if not ref.is_discrete:
                    coded = ref.dtype.itemsize == 1 or (scales and any(x.coded for x in read))
                    held = _held(step, ref, read)
                    self.origins[ref] = _Origin(narrowest, wide, untouched, held, coded)

    def of(self, ref: Ref) -> Format:
        """The format in which a sound kernel holds this value."""
        return self._or_declared(self._asked(ref))

    def _or_declared(self, fmt: Format) -> Format:
        declared = self.declared
        return declared if declared and declared.precision < fmt.precision else fmt

    def _asked(self, ref: Ref) -> Format:
        fmt, origin = format_or_exact(ref.dtype), self.origins.get(ref, _Origin())
        narrow = self.upcasts or (origin.narrowest is not None and origin.narrowest.bits < 64)
        if fmt.bits < 64 or origin.wide or self.returned == 64 or not narrow:
            return fmt
        held = origin.held
        return held if held and held.bits == 16 and self.returned <= 16 else _SINGLE

    def half(self, ref: Ref) -> Format | None:
        """The half format that the data behind a wider value came in."""
        narrowest = self.origins.get(ref, _Origin()).narrowest
        return narrowest if narrowest and narrowest.bits == 16 and self.of(ref).bits == 32 else None

    def storage(self, step: Step) -> Format:
        """The format of a step's inner tensors. Attention may round its weights, and an operator
        between an upcast and a cast back whatever it could without them."""
        floats = [ref for ref in (*step.outputs, *step.operands) if not ref.is_discrete]
        if not floats:
            return _DOUBLE
        if floats[0].dtype.itemsize == 1:  # float8 is for results alone
            return self._or_declared(_SINGLE)
        half = self.half(floats[0])
        if half is None or step.pointwise or step.moves:
            return self.of(floats[0])
        read = (self.origins.get(ref) for ref in step.operands if not ref.is_discrete)
        untouched = all(x is None or x.untouched or not x.narrowest for x in read)
        return (
            half
            if has_trait(step, Trait.ATTENTION | Trait.RESUMES)
            or (untouched and self.returned == 16)
            else self._or_declared(_SINGLE)
        )

    def multiplies_codes(self, step: Step) -> bool:
        """Whether a product has two factors that float8 tensor cores could take."""
        return sum(self.origins.get(ref, _Origin()).coded for ref in step.operands) >= 2

    def of_terms(self, step: Step) -> Format | None:
        """The gradient of a softmax takes the mean of a product under its weights. A fused
        kernel gets that from its own rounded result, which is as if each term were rounded."""
        if step.outputs[0].whole not in self.pulls:
            return None
        fmt = self.half(step.outputs[0]) or self.of(step.outputs[0])
        return fmt if fmt.bits == 16 else None


def _pulls(program: Program) -> set[Ref]:
    """The upstream gradients of softmaxes, and what they are copies of."""
    found: set[Ref] = set()
    for step in reversed(program.steps):
        copies = has_trait(step, Trait.COPIES)
        if has_trait(step, Trait.SOFTMAX_GRADIENT) or (copies and step.outputs[0] in found):
            found.update(step.operands[:1])
    return found


def _held(step: Step, ref: Ref, read: list[_Origin]) -> Format | None:
    """The operands' formats, promoted as torch does. Positions and tables count as float32."""
    if _bits(ref.dtype) < 64:
        return format_of(ref.dtype)
    formats = {x.held for x in read if x.held}
    if len(formats) == 1:
        return formats.pop()
    return _SINGLE if formats or ref.whole_shape else None


def upcasts(program: Program) -> bool:
    """Whether it takes narrower data to float64, and its results back."""
    return _returned(program) < 64 and any(map(_is_upcast, program.steps))


def _returned(program: Program) -> int:
    return max((_bits(ref.dtype) for ref in program.outputs if not ref.is_discrete), default=0)


def _is_upcast(step: Step) -> bool:
    if (
        not has_trait(step, Trait.CAST)
        or step.operands[0].is_discrete
        or step.outputs[0].is_discrete
    ):
        return False
    return _bits(step.operands[0].dtype) < _bits(step.outputs[0].dtype) == 64


def _bits(dtype: torch.dtype) -> int:
    return 8 * dtype.to_real().itemsize
