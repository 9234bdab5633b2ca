"""Checking that a recording missed nothing: a replay of its operators must give fn's result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import describe
from accuracy.oracle.program import Program, Ref, Step, collect, substitute, tensors_of
from accuracy.oracle.recording import shortcuts
from accuracy.oracle.recording.isolation import as_bytes, copy_inputs, isolated, uncompiled
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.recording.trace import ADVICE
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.processwide import callers_underflow

_P = TypeVar("_P", bound=Program)

_OUTSIDE = f"something outside torch's operators wrote to a tensor of fn's; {ADVICE}"
_UNREPEATABLE = (
    "a replay of fn's operators gives another result, as when fn changes torch's settings or an "
    "operator is not deterministic; set them outside fn, or state it with other operators"
)
#: Elements compared at a time, which bounds the memory that a comparison takes.
_PIECE = 2**22
#: The share of the largest value by which another order of roundings may move a result.
_NEAR = 2**-4


def as_run(steps: Sequence[Step], parts: Mapping[Ref, Ref]) -> list[Step]:
    """The steps, with each function that was recorded whole replaced by what it really ran.

    Called again it might choose another kernel, as attention does for a bias with a gradient.
    """
    found = []
    for step in steps:
        if step.outputs[0] not in parts:
            found.append(step)
            continue
        same = torch.ops.aten.alias.default
        found += [Step(same, (parts[ref],), {}, (ref,)) for ref in step.outputs]
    return found


def unreproduced(program: Recording, arguments: Any, quick: bool) -> tuple[list[int], str]:
    """The places of the outputs that cannot be trusted to come from the steps, and why."""
    expected = program.eager
    try:
        with callers_underflow():
            replayed = program.replay(eager=shortcuts.call) if quick else program.replay()
        wrong = [
            place
            for place, ref in enumerate(program.outputs)
            if ref not in program.undefined and not same_values(replayed[place], expected[place])
        ]
        far = [place for place in wrong if not is_near(replayed[place], expected[place])]
        del replayed
        # Atomic additions give other bits on each run, and LAPACK at each address.
        if wrong and _writes_unseen(program, arguments):
            return wrong, next(iter(program.undefined.values()), _OUTSIDE)
    except Exception as error:
        raise_if_out_of_memory(error, "replaying fn")
        reason = f"the recorded operators could not be replayed ({describe(error)})"
        return list(range(len(expected))), reason
    return far, next(iter(program.undefined.values()), _UNREPEATABLE)


def without_value(program: _P, places: Iterable[int], reason: str) -> _P:
    """The program, with these outputs unknown."""
    eager, outputs = program.eager, list(program.outputs)
    leaves, undefined = dict(program.leaves), dict(program.undefined)
    for place in places:
        ref = outputs[place] = Ref.like(eager[place])
        leaves[ref], undefined[ref] = eager[place], reason
    return replace(program, outputs=outputs, leaves=leaves, undefined=undefined)


class _Audit(internals.TorchDispatchMode):
    """Notices memory that changes between one operator and the next to read it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[Any, Tensor] = {}
        self.changed = False

    def note(self, tensors: Iterable[Tensor], *, check: bool) -> None:
        for tensor in tensors:
            if internals.has_plain_memory(tensor) and not internals.is_symbolic_zero(tensor):
                key, now = storage_key(tensor), _checksum(as_bytes(tensor))
                if check and key in self.sums and not torch.equal(now, self.sums[key]):
                    self.changed = True
                self.sums[key] = now

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [] if getattr(op, "is_view", False) else collect((args, kwargs), Tensor)
        self.note(operands, check=True)
        with internals.lazy_views_honoured():
            result = op(*args, **(kwargs or {}))
        if not getattr(op, "is_view", False):
            self.note([*operands, *collect(result, Tensor)], check=False)
        return result


def _checksum(memory: Tensor) -> Tensor:
    """Sums of the words, each folded on itself so that flipped signs do not cancel."""
    whole = len(memory) // 24 * 24
    words = memory[:whole].view(torch.int64).view(-1, 3)
    mixed = [(piece ^ (piece >> 29)).sum(0) for piece in words.split(_PIECE)]
    return torch.cat([torch.stack(mixed).sum(0), memory[whole:].long()])


def _writes_unseen(program: Recording, originals: Any) -> bool:
    args, kwargs = arguments = copy_inputs(originals)
    audit = _Audit()
    audit.note(tensors_of(arguments), check=False)
    with isolated(program.function, program.mutated, inputs=arguments):
        with uncompiled(), audit:
            result = program.function(*args, **kwargs)
        audit.note(tensors_of((arguments, result)), check=True)
    return audit.changed


def _pieces(a: Tensor, b: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Matching parts of two tensors of one shape, in dtypes that have arithmetic."""
    if a.numel() > _PIECE:
        dim = max(range(a.ndim), key=a.size)
        count = -(-a.numel() // _PIECE)
        pairs: Iterable[Any] = zip(a.chunk(count, dim), b.chunk(count, dim), strict=True)
    else:
        pairs = [(a, b)]
    if a.dtype == torch.complex32 or (a.itemsize == 1 and a.is_floating_point()):
        wide = torch.complex64 if a.is_complex() else torch.float32
        return (substitute(pair, Tensor, lambda x: x.to(wide)) for pair in pairs)
    return pairs


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equal element by element, with NaN equal to NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == torch.float4_e2m1fn_x2:
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    if a.layout != torch.strided or b.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    if _is_words(a) and _is_words(b):
        words = (x.detach().view(-1).view(torch.int64) for x in (a, b))
        if torch.equal(*words):
            return True
    return all(
        torch.equal(x, y) or bool(((x == y) | (x.isnan() & y.isnan())).all())
        for x, y in _pieces(a, b)
    )


def _is_words(x: Tensor) -> bool:
    """Whether a tensor is large, and can be read eight bytes at a time."""
    if x.numel() < 2**16 or not (x.is_floating_point() and internals.has_plain_memory(x)):
        return False
    whole = x.nbytes % 8 == 0 and x.storage_offset() * x.itemsize % 8 == 0
    return whole and x.is_contiguous() and not x.is_neg()


def is_near(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
        return False
    sizes = [
        torch.stack([(x - y).abs().nan_to_num().max(), y.abs().nan_to_num(0, 0).max()])
        for x, y in _pieces(a, b)
    ]
    gap, largest = torch.stack(sizes).amax(0).tolist()
    return gap <= _NEAR * largest
