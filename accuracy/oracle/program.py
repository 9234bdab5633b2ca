"""A recorded computation, as a pure graph of operator calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats.numerics import Numerics
from accuracy.internals import (
    OpOverload,
    tree_leaves,
    tree_map_only,
    version,
)


@dataclass(frozen=True, eq=False)
class Ref:
    """One immutable tensor of a program."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    #: If it is a part of a larger tensor, that one.
    within: Ref | None = None
    #: If that is a leaf, the index that gives the part.
    index: tuple[slice, ...] = ()

    @classmethod
    def like(cls, tensor: Tensor) -> Ref:
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        return cls(tensor.shape, tensor.dtype, tensor.device, strides)

    @property
    def whole(self) -> Ref:
        return self.within or self

    @property
    def whole_shape(self) -> torch.Size:
        return self.whole.shape

    def blank(self) -> Tensor:
        """Zeros like it, which take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)

    def part(self, shape: torch.Size, index: tuple[slice, ...] = ()) -> Ref:
        return Ref(shape, self.dtype, self.device, self.strides, self.whole, index)

    @property
    def is_discrete(self) -> bool:
        """Packed float4 counts too: it is bytes, which only a product's rule unpacks."""
        packed = self.dtype == torch.float4_e2m1fn_x2
        return packed or not (self.dtype.is_floating_point or self.dtype.is_complex)


def substitute(tree: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """An operator's arguments with each instance of `kind` replaced."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, (list, tuple)):
        items = [substitute(item, kind, replace) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {name: substitute(item, kind, replace) for name, item in tree.items()}
    return tree


def recast(tree: Any, change: Callable[[torch.dtype], torch.dtype]) -> Any:
    """An operator's arguments, with other dtypes for its tensors and for those that it names."""

    def one(x: Tensor | torch.dtype) -> Any:
        return x.to(change(x.dtype)) if isinstance(x, Tensor) else change(x)

    return substitute(tree, Tensor | torch.dtype, one)


def collect(tree: Any, kind: Any) -> list[Any]:
    """The instances of `kind` among an operator's arguments or results, in order."""
    found: list[Any] = []
    substitute(tree, kind, found.append)
    return found


def tensors_of(tree: Any) -> list[Tensor]:
    """The tensors in a user's nested structure, in order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, items: Iterable[Any]) -> Any:
    """The structure with one item in the place of each of its tensors, in order."""
    remaining = iter(items)
    return tree_map_only(Tensor, lambda _: next(remaining), tree)


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Each tensor is changed once, so one that stands in two places stays one tensor."""
    changed = {key: change(x) for key, x in {id(x): x for x in tensors_of(tree)}.items()}
    return tree_map_only(Tensor, lambda x: changed[id(x)], tree)


def operator_name(op: Any) -> str:
    return str(op.overloadpacket) if isinstance(op, OpOverload) else op.__name__


@dataclass(frozen=True)
class Declaration:
    """What one of PyTorch's switches or arguments allows a step on one type of device."""

    device: str
    numerics: Numerics
    source: str


@dataclass(frozen=True, eq=False)
class Step:
    """One call without side effects: an ATen operator, or a torch function recorded whole."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref, ...]
    #: Which of the operator's results `outputs` are. A backward operator may return None.
    slots: tuple[int, ...] = (0,)
    source: str = ""
    module: str = ""
    pointwise: bool = False
    moves: bool = False
    #: The name of the torch function that the user called, which may have made several steps.
    called: str = ""
    #: Whether gradients were enabled. oneDNN's LSTM then takes another path, with other bits.
    grad_mode: bool = False
    #: If it is a part of a larger step, where its first output begins in that step's.
    origin: tuple[int, ...] = ()
    #: "keep" if its cast is part of the mathematics. Otherwise what applies within its definition.
    casts: str = "auto"
    declarations: tuple[Declaration, ...] = ()

    @property
    def name(self) -> str:
        return operator_name(self.op)

    @functools.cached_property
    def operands(self) -> list[Ref]:
        return collect((self.args, self.kwargs), Ref)

    @property
    def dtype(self) -> torch.dtype:
        """The float dtype that it works in: its first such output's, or else its operands'."""
        refs = (ref for ref in (*self.outputs, *self.operands) if not ref.is_discrete)
        return next(refs, self.outputs[0]).dtype

    def select(self, results: Any) -> list[Any]:
        """The results that correspond to `outputs`."""
        flat = flatten_results(results)
        return [flat[slot] for slot in self.slots]


def flatten_results(results: Any) -> list[Any]:
    if isinstance(results, list | tuple):
        return [leaf for item in results for leaf in flatten_results(item)]
    return [results]


def needed_steps(steps: Sequence[Step], targets: Iterable[Ref], given: Any = ()) -> list[Step]:
    """The steps that `targets` depend on, other than through the refs in `given`."""
    wanted, kept = set(targets), []
    for step in reversed(steps):
        if any(ref in wanted and ref not in given for ref in step.outputs):
            wanted.update(step.operands)
            kept.append(step)
    return kept[::-1]


def last_uses(steps: Sequence[Step], keep: Iterable[Ref]) -> dict[Step, list[Ref]]:
    """The refs that are no longer needed after each step."""
    seen = set(keep)
    dying: dict[Step, list[Ref]] = {}
    for step in reversed(steps):
        dying[step] = [ref for ref in dict.fromkeys(step.operands) if ref not in seen]
        seen.update(step.operands)
    return dying


@dataclass(frozen=True, eq=False)
class Look:
    """Python saw a tensor, and may have branched on it."""

    ref: Ref
    #: What eager had computed.
    value: Tensor
    source: str
    #: A "value" that fn asked for, or that one of torch's functions read as a "check", can be
    #: answered otherwise in another run. One that torch read "unseen" cannot, nor the "count" of a
    #: mask. Of a "shape", the elements do not matter.
    kind: Literal["value", "check", "unseen", "count", "shape"]


@dataclass(frozen=True, eq=False)
class Looks:
    """What Python saw of one run that rounding may have changed, by its place among all it saw."""

    seen: Mapping[int, Look]
    #: The whole run, with the steps behind these values too.
    program: Program
    #: Records `fn` again, telling Python other values at some of those places.
    record_again: Callable[[Mapping[int, Tensor]], Program]
    #: What checking them found, once that is done. The parts of a program share it.
    findings: list[Any] = field(default_factory=list)

    def values(self) -> Program:
        """A program whose outputs are the tensors that Python saw."""
        looks = self.seen.values()
        return self.program.part([x.ref for x in looks], eager=[x.value for x in looks])


Runner = Callable[[Step, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class Program:
    """Steps from some tensors to others, without views, mutation or dead code."""

    steps: list[Step]
    inputs: list[Ref]
    outputs: list[Ref]
    #: Inputs, parameters and constants, and the eager values of `undefined` refs.
    leaves: dict[Ref, Tensor]
    #: Why a ref has no precise value: it is random, say, or came from outside torch.
    undefined: Mapping[Ref, str]
    #: What eager gave for each output, if it has run.
    eager: Sequence[Tensor] = field(default=(), repr=False)
    #: Leaves too large to copy, with the count of writes that each had seen.
    borrowed: Sequence[tuple[Tensor, int]] = field(default=(), repr=False)

    #: What Python saw as it chose the steps, until `with_true_branches` has checked it.
    looks: Looks | None = field(default=None, repr=False)
    #: Why no output is better than estimated, if none is.
    estimated: str = ""
    #: Whether the steps hold definitions where eager ran registered operators.
    restated: bool = False

    def part(self, outputs: Sequence[Ref], **changes: Any) -> Program:
        """The program that gives these refs, after the `changes` to its fields. No call made it."""
        own = {x.name: getattr(self, x.name) for x in fields(Program)}
        own.update(outputs=list(outputs), eager=())
        return Program(**own | changes).pruned()

    def pruned(self, also: Iterable[Ref] = ()) -> Self:
        """Without the steps and leaves that neither the outputs nor these refs need."""
        targets = [*self.outputs, *also]
        steps = needed_steps(self.steps, targets)
        used = {*self.inputs, *targets, *(ref for step in steps for ref in step.operands)}
        return replace(
            self,
            steps=steps,
            leaves={ref: tensor for ref, tensor in self.leaves.items() if ref in used},
            undefined={ref: reason for ref, reason in self.undefined.items() if ref in used},
        )

    @property
    def given(self) -> list[Tensor]:
        """The tensor of each input."""
        return [self.leaves[ref] for ref in self.inputs]

    @functools.cached_property
    def makers(self) -> dict[Ref, Step]:
        return {ref: step for step in self.steps for ref in step.outputs}

    def check_unchanged(self) -> None:
        if any(version(tensor) != before for tensor, before in self.borrowed):
            raise AccuracyError("a parameter has changed since fn was recorded; run the call again")

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether each output element depends on the same element of each input, and no other."""
        shapes = {ref.shape for ref in (*self.inputs, *self.outputs)}
        if len(shapes) != 1 or not self.inputs or self.undefined:
            return False
        constants = (ref for ref in self.leaves if ref not in self.inputs)
        # log_sigmoid's second result is empty on CUDA.
        shapes |= {torch.Size(), torch.Size([0])}
        return all(ref.shape.numel() == 1 for ref in constants) and all(
            step.pointwise and all(ref.shape in shapes for ref in step.outputs)
            for step in self.steps
        )

    def replay(
        self,
        inputs: Sequence[Tensor] | None = None,
        run: Runner | None = None,
        *,
        eager: Callable[[Any, Any, Any], Any] = lambda op, args, kwargs: op(*args, **kwargs),
    ) -> list[Tensor]:
        """Run the steps' operators through `eager`, or the steps through `run`."""
        self.check_unchanged()
        values = dict(self.leaves)
        if inputs is not None:
            values.update(zip(self.inputs, inputs, strict=True))
        dying = last_uses(self.steps, self.outputs)
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            for step in self.steps:
                args, kwargs = substitute((step.args, step.kwargs), Ref, values.__getitem__)
                if run:
                    results = run(step, args, kwargs)
                else:
                    with torch.set_grad_enabled(step.grad_mode):
                        results = eager(step.op, *substitute((args, kwargs), Tensor, _untracked))
                for ref, result in zip(step.outputs, step.select(results), strict=True):
                    values[ref] = result if run or result is None else _as_recorded(result, ref)
                for ref in dying[step]:
                    del values[ref]
        return [values[ref] for ref in self.outputs]


def _untracked(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _as_recorded(result: Tensor, ref: Ref) -> Tensor:
    """An in-place step kept its target's dtype and strides, and later kernels depend on both."""
    same_layout = result.stride() == ref.strides or result.shape != ref.shape or 0 in ref.strides
    if same_layout or result.numel() <= 1:
        return result.to(ref.dtype)
    target = torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device=result.device)
    return target.copy_(result)


def rewired(step: Step, operands: Mapping[Ref, Ref]) -> Step:
    args, kwargs = substitute((step.args, step.kwargs), Ref, lambda ref: operands.get(ref, ref))
    return replace(step, args=args, kwargs=kwargs)


def cast_step(ref: Ref, dtype: torch.dtype) -> Step:
    op, result = torch.ops.aten._to_copy.default, replace(ref, dtype=dtype)
    return Step(op, (ref,), {"dtype": dtype}, (result,), pointwise=True, moves=True)
