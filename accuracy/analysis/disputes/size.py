"""What is too large to be judged while a test run waits."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.oracle.program import Step
from accuracy.oracle.rules import Trait, has_trait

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
    size = sum(ref.shape.numel() for ref in step.outputs)
    if has_trait(step, Trait.PRODUCT):  # of matrices, the last but one is the left factor
        return size * (1 + step.operands[-2:][0].shape[-1:].numel() // _TERMS_EACH)
    return 0 if step.moves else size
