"""Ways to call a kernel that show how it behaves, beyond what it computes.

Each takes the kernel, its arguments and other arguments of the same shapes. It raises
`Misconduct`, or returns a result to judge. A failure's script holds its source, so it may use only
`torch`, `flatten` and what stands in `SHARED`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from accuracy.causes import CauseName
from accuracy.oracle.program import tensors_of as flatten


class Misconduct(AssertionError):
    pass


def bits(tensor: Any) -> Any:
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def leaves_its_inputs(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    tensors = flatten((inputs, kwargs))
    before = [bits(x) for x in tensors]
    result = kernel(*inputs, **kwargs)
    for place, (x, old) in enumerate(zip(tensors, before, strict=True)):
        if place not in written and not torch.equal(bits(x), old):
            raise Misconduct(f"it changes input {place}, which fn leaves alone")
    return result


def leaves_them_in_backward(
    kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any
) -> Any:
    tensors = flatten((inputs, kwargs))
    result = kernel(*inputs, **kwargs)
    before = [bits(x) for x in tensors]
    outputs = [x for x in flatten(result) if x.requires_grad]
    sources = [x for x in tensors if x.requires_grad]
    kept = [x.detach().clone() for x in flatten(result)]
    if outputs and sources:
        pulls = [torch.full_like(x, 0.75) for x in outputs]
        torch.autograd.grad(outputs, sources, pulls, allow_unused=True)
    for place, (x, old) in enumerate(zip(tensors, before, strict=True)):
        if not torch.equal(bits(x), old):
            raise Misconduct(f"its backward pass changes input {place}")
    return kept


def keeps_its_result(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    result = kernel(*inputs, **kwargs)
    before = [bits(x) for x in flatten(result)]
    kernel(*others[0], **others[1])
    if not all(map(torch.equal, map(bits, flatten(result)), before)):
        raise Misconduct("a later call overwrites the result of an earlier one")
    return result


def reads_its_inputs_anew(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    tensors = flatten((inputs, kwargs))
    own = [x.detach().clone() for x in tensors]
    for values in (flatten(others), own):
        for x, new in zip(tensors, values, strict=True):
            x.detach().copy_(new)
        result = kernel(*inputs, **kwargs)
    return result


def writes_all_its_result(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    # In this mode torch.empty gives NaNs, where it may give an earlier call's right answer.
    before = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        return kernel(*inputs, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warns)


def repeats_its_bits(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    tensors = flatten((inputs, kwargs))
    own, seen = [x.detach().clone() for x in tensors], []
    for _ in range(4):
        for place in written:
            tensors[place].detach().copy_(own[place])
        result = kernel(*inputs, **kwargs)
        seen.append([bits(x) for x in flatten(result)])
        if not all(map(torch.equal, seen[0], seen[-1])):
            raise Misconduct("its bits change from one run to the next")
    return result


def ignores_other_rows(kernel: Any, inputs: Any, kwargs: Any, others: Any, written: Any) -> Any:
    """Here `others` hold the first row alone."""
    alone = [bits(x[:1]) for x in flatten(kernel(*others[0], **others[1]))]
    result = kernel(*inputs, **kwargs)
    if not all(torch.equal(bits(x[:1]), y) for x, y in zip(flatten(result), alone, strict=True)):
        raise Misconduct("a row's bits change with the rows beside it in the batch")
    return result


SHARED: tuple[Any, ...] = (Misconduct, bits)
WATCHED, BACKWARD = "inputs watched", "inputs watched through the backward pass"
ANEW = "new values in the same tensors"
UNWRITTEN, ALONE = "new memory full of NaNs", "a row alone and in its batch"
TESTS: dict[str, Callable[..., Any]] = {
    ANEW: reads_its_inputs_anew,
    WATCHED: leaves_its_inputs,
    BACKWARD: leaves_them_in_backward,
    "a second call": keeps_its_result,
    UNWRITTEN: writes_all_its_result,
    "the same call again": repeats_its_bits,
    ALONE: ignores_other_rows,
}
#: What these find fails a kernel only on request.
OF_DETERMINISM = ("the same call again", ALONE)
#: What a wrong result means under a test, if it is the test that shows it.
MEANINGS = {
    ANEW: (CauseName.STALE_GUARD, "it remembers an answer from an earlier call"),
    UNWRITTEN: (CauseName.TAIL, "it leaves new memory unwritten, or reads it before writing it"),
}
