"""What is too large to be judged while a test run waits."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.oracle.program import Step

_MOST_STEPS = 20_000
#: On a CPU and on a GPU: the elements of an operand, and those of all the steps' results.
_MOST_ELEMENTS, _MOST_WORK = (2**23, 2**28), (2**27, 2**35)
#: So many terms of a product cost as much as one element of an elementwise step.
_TERMS_EACH = 128


class TooLarge(AccuracyError):
    def __init__(self, why: str) -> None:
        super().__init__(f"it is too large to judge: {why}")


def check_operand(tensor: Tensor) -> None:
    if tensor.numel() > _MOST_ELEMENTS[tensor.is_cuda]:
        raise TooLarge(f"the operands have {tensor.numel():,} elements")


def check_steps(steps: Sequence[Step], device: str) -> None:
    work = sum(map(_work, steps))
    if len(steps) > _MOST_STEPS or work > _MOST_WORK[device == "cuda"]:
        raise TooLarge(
            f"{len(steps):,} steps with the work of {work:,} elements lead to an operand"
        )


def _work(step: Step) -> int:
    sizes = [ref.shape.numel() for ref in step.outputs]
    if step.name in ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm"):
        return sizes[0] * (1 + step.operands[-1].shape[-2] // _TERMS_EACH)
    return 0 if step.moves else sum(sizes)
