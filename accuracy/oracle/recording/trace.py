"""The program being recorded, and what is known of the tensors and scalars seen so far."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.oracle.enclosures import constants
from accuracy.oracle.program import Look, Ref, Step, substitute
from accuracy.oracle.recording.definitions import Definitions
from accuracy.oracle.recording.isolation import keep_gradient, keep_memory
from accuracy.oracle.recording.memory import Memory, storage_key
from accuracy.oracle.recording.provenance import Provenance
from accuracy.oracle.recording.strangers import Strangers
from accuracy.oracle.recording.switches import declarations
from accuracy.oracle.rules import Trait, find_rule, has_trait

RANDOM = "is random"
ADVICE = "state the mathematics in fn and pass the kernel as a backend"


class Trace:
    """The program so far. `derived` says that no scalar in it is the user's but `scalars`."""

    def __init__(
        self,
        cleanup: ExitStack,
        provenance: Provenance,
        scalars: Iterable[float],
        *,
        derived: bool = False,
    ) -> None:
        self.cleanup, self.provenance, self.derived = cleanup, provenance, derived
        self.steps: list[Step] = []
        self.leaves: dict[Ref, Tensor] = {}
        self.undefined: dict[Ref, str] = {}
        #: For each result of a function recorded whole, the ref that its inner steps gave.
        self.parts: dict[Ref, Ref] = {}
        self.memory = Memory(self.emit, self.leaf)
        self.strangers = Strangers(self.memory)
        self.definitions = Definitions()
        #: The inputs that are known to hold what they were given.
        self.intact: set[Ref] = set()
        #: What Python saw, and what it is to be told instead at some of those places.
        self.looks: list[Look] = []
        self.answers: Mapping[int, Tensor] = {}
        #: Whether a derivative was taken, in either mode.
        self.differentiates = False
        self.mutated: dict[Any, Tensor] = {}
        self.gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        #: The identities of the tensors that `autograd.grad` was asked about.
        self.differentiated: set[int] = set()
        self.scalars = constants.Scalars(scalars)
        self.random_steps = 0
        #: The torch function that the user is calling, if any.
        self.calling: str | None = None
        #: The floats that this call rounds into a tensor before ATen sees them, if it does.
        self.assigned: list[float] = []
        #: How a float first left torch, and the single floats that did.
        self.escape = ""
        self.escaped: set[Any] = set()
        #: The numbers that a `repr` showed.
        self.printed: set[float] = set()
        #: Whether `shortcuts` may be taken, whether one was, and whether Python then saw a value.
        self.quick = self.took_shortcut = self.looked_after_shortcut = False

    def look(self) -> None:
        self.looked_after_shortcut = self.took_shortcut

    def see(self, wrapped: Tensor, kind: Any = "value") -> Tensor | None:
        """Note that Python sees a tensor. Returns what it is to see instead, if anything."""
        self.look()
        with self.paused():
            tensor = internals.unwrap(wrapped)
            if tensor is None or tensor.is_meta:
                return None
            ref = self.read(tensor)
            self.looks.append(Look(ref, tensor.detach().clone(), self.provenance.locate()[0], kind))
        return self.answers.get(len(self.looks) - 1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the recorder's own tensor operations."""
        with (
            internals.no_torch_function(),
            internals.no_dispatch_modes(),
            internals.no_transforms(),
        ):
            yield

    def leaf(self, tensor: Tensor, reason: str = "") -> Ref:
        ref = Ref.like(tensor)
        self.leaves[ref] = tensor
        if reason:
            self.undefined[ref] = reason
        return ref

    def emit(self, ref: Ref, op: Any, *args: Any, **kwargs: Any) -> Ref:
        self.add_step(op, args, kwargs, (ref,))
        return ref

    def add_step(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        outputs: tuple[Ref, ...],
        slots: tuple[int, ...] = (0,),
    ) -> None:
        found = find_rule(op)
        tagged = torch.Tag.pointwise in getattr(op, "tags", ())
        source, module = self.provenance.locate()
        step = Step(
            op,
            tuple(args),
            kwargs,
            outputs,
            slots,
            source,
            module,
            found.pointwise if found else tagged,
            found is not None and Trait.MOVES in found.traits,
            self.calling or "",
            torch.is_grad_enabled(),
        )
        if found and (found.switched_by or has_trait(step, Trait.PRODUCT)):
            family = found.switched_by or "matmul"
            step = replace(
                step, declarations=declarations(family, outputs[0].dtype, op, args, kwargs)
            )
        self.steps.append(step)

    def read(self, tensor: Tensor) -> Ref:
        if internals.is_symbolic_zero(tensor):
            return self.leaf(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device))
        if not internals.has_plain_memory(tensor):
            return self.leaf(
                tensor, "sparse, quantized, nested and subclassed tensors have no rules"
            )
        if not self.memory.knows(tensor):
            if self.escape and not self._is_state(tensor):
                self.memory.contents(tensor).spoiled = self.after_escape()
            if tensor.requires_grad and tensor.is_leaf:
                self.gradients[id(tensor)] = tensor, tensor.grad
                keep_gradient(self.cleanup, tensor)
            if tensor.is_floating_point() and not self._is_state(tensor):
                self.strangers.read[self.memory.read(tensor)] = weakref.ref(tensor)
        return self.memory.read(tensor)

    def _is_state(self, tensor: Tensor) -> bool:
        self.provenance.locate()  # which notes the module that is running
        buffers = (buffer for root in self.provenance.roots for buffer in root.buffers())
        return isinstance(tensor, torch.nn.Parameter) or any(buffer is tensor for buffer in buffers)

    def after_escape(self) -> str:
        route = self.escape or "its repr"
        return f"a float left torch through {route} and may have come back; {ADVICE}"

    def protect(self, tensor: Tensor) -> None:
        """Before a write: memory that the user holds is restored afterwards."""
        if not internals.has_plain_memory(tensor) or storage_key(tensor) in self.mutated:
            return
        if self.memory.contents(tensor).external:
            self.mutated[storage_key(tensor)] = tensor
            keep_memory(self.cleanup, tensor)

    def define(self, tensors: list[Tensor], reason: str) -> None:
        """Results that have no precise value. Replays use eager's."""
        for tensor in tensors:
            if internals.has_plain_memory(tensor) and not internals.is_symbolic_zero(tensor):
                self.memory.write(tensor, self.leaf(tensor.detach().clone(), reason))

    def operands(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Arguments with refs for tensors, and PyTorch's own rounded constants recognised."""
        args, kwargs = substitute((args, kwargs), Tensor, self.read)
        if self.calling is None and not self.derived:
            return args, kwargs
        return substitute((args, kwargs), float, lambda x: self.scalars.recognise(x, self.calling))

    def is_tainted(self, numbers: list[Any]) -> bool:
        """After a float has left torch, only the literals in the user's code are above doubt."""
        if not self.escape:
            return any(x in self.printed for x in numbers)
        literals = set(self.provenance.literals())
        return any(
            not isinstance(x, bool) and (self.escaped & {x, -x} or not literals & {x, -x})
            for x in numbers
        )

    def doubt_numbers(self, numbers: list[Any]) -> None:
        """A literal is the very object in the code. A number that only equals one was computed."""
        if self.escape and numbers:
            literals = set(map(id, self.provenance.literals()))
            self.escaped.update(x for x in numbers if id(x) not in literals)
