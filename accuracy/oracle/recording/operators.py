"""The dispatch mode, which sees every ATen call, backward ones included."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.internals import OpOverload
from accuracy.oracle.program import Ref, collect, flatten_results
from accuracy.oracle.recording import foreach, functional, shortcuts, sizes
from accuracy.oracle.recording.calls import MOST_NUMBERS, is_inexact
from accuracy.oracle.recording.trace import ADVICE, RANDOM, Trace
from accuracy.oracle.recording.views import View
from accuracy.oracle.rules import find_rule
from accuracy.oracle.rules.custom import definition_of

aten = torch.ops.aten

_ONLY_LOOKS = {"__bool__", "__repr__", "__contains__", "is_nonzero"}
#: Within these, it is torch that reads an integer, and only to check its range.
_CHECKS = {"one_hot"}
#: The operators that answer Python with a bool, as tensors.
_QUESTIONS: dict[Any, Callable[..., Tensor]] = {
    aten.equal.default: torch.eq,
    aten.allclose.default: torch.isclose,
}


class Operators(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.no_torch_function():
            if not isinstance(op, OpOverload):
                return self._higher_order(op, args, kwargs)
            if types and any(map(internals.is_wrapper, collect((args, kwargs), Tensor))):
                return NotImplemented  # it means what it runs on its parts, which comes here
            if op is aten._local_scalar_dense.default and not isinstance(args[0], Tensor):
                return args[0]  # a frozen TorchScript constant, which arrives unwrapped
            definitions = self.trace.definitions
            if definitions.restating and definition_of(op):
                if op.namespace != "aten" and any(x.requires_grad for x in collect(args, Tensor)):
                    definitions.missed = op
                if definitions.find(op, args, kwargs):
                    with self:
                        return definitions.run(op, args, kwargs)
            if op in _QUESTIONS:
                return self._ask(op, args, kwargs)
            if foreach.is_foreach(op):
                with self:
                    return foreach.for_each(op.overloadpacket.__name__, args, kwargs)
            if find_rule(op) is None and (op.namespace == "prims" or internals.is_composite(op)):
                with self:
                    result = getattr(op, "impl_aten", op.decompose)(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            try:
                return self._record(op, args, kwargs)
            except (IndexError, RuntimeError):  # fn may catch it, and so branch on its integers
                for x in collect((args, kwargs), Tensor):
                    if not is_inexact(x) and internals.has_plain_memory(x):
                        self.trace.see(x, "unseen")
                raise

    def _ask(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        self.trace.look()
        result, (a, b) = op(*args, **kwargs), args[:2]
        plain = internals.has_plain_memory(a) and internals.has_plain_memory(b)
        if not plain or (op is aten.equal.default and a.shape != b.shape):
            return result
        with self:
            verdict = _QUESTIONS[op](*args, **kwargs).all()
        answer = self.trace.see(verdict)
        return result if answer is None else bool(answer)

    def _see_shape(self, op: OpOverload, args: Any, result: Tensor) -> None:
        """A shape that depends on values shows them to Python, and to every later operator."""
        packet, counted = op.overloadpacket, []
        if packet in (aten.index, aten.masked_select):
            counted = [x for x in collect(args[1:], Tensor) if x.dtype == torch.bool]
        elif packet in (aten.nonzero, aten.repeat_interleave):
            counted = collect(args[:1], Tensor)
        elif not is_inexact(result) or "unique" in op.name():
            self.trace.see(result, "shape")
        for x in counted:
            with self:
                count = (x != 0 if packet is aten.nonzero else x).sum()
            self.trace.see(count, "count")

    def _higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An operator that takes functions. `cond` is a branch, as Python's `if` is."""
        self.trace.look()
        if op.name() == "cond":
            answer = self.trace.see(args[0]) if isinstance(args[0], Tensor) else None
            branch = args[1] if (args[0] if answer is None else answer) else args[2]
            with self:
                return branch(*args[3])
        if _is_int8_product(op, args):
            with self:
                return torch._int_mm(*args[2:])
        result = op(*args, **kwargs)
        reason = f"no rule gives the meaning of {op.name()}; {ADVICE}"
        self.trace.define(collect(result, Tensor), reason)
        return result

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        trace, packet = self.trace, op.overloadpacket
        if torch.Tag.inplace_view in op.tags:  # changes a tensor's view, which is read afresh
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self._from_python(args[0])
            return op(*args, **kwargs)
        named = functional.named_arguments(op, args, kwargs)
        written = functional.written_tensors(op, args, kwargs)
        statistics = []
        if packet in functional.BATCH_NORMS:
            running = [named.get("running_mean"), named.get("running_var")]
            statistics, written = collect(running, Tensor) * named.get("training", True), []
        is_out = {p.name for p in internals.schema(op).arguments if p.is_out} if written else ()
        pure_args, pure_kwargs = trace.operands(
            args, {k: v for k, v in kwargs.items() if k not in is_out}
        )
        for tensor in (*written, *statistics):
            trace.protect(tensor)
        sizes.check_before(op, args, kwargs)
        drew_random = _watch_generators(trace, op, named)
        quick = trace.quick and shortcuts.applies(op, args)
        trace.took_shortcut = trace.took_shortcut or quick
        with internals.lazy_views_honoured():
            result = shortcuts.call(op, args, kwargs) if quick else op(*args, **kwargs)
        trace.definitions.note(op, args, kwargs, result)
        flat = written or flatten_results(result)
        slots = tuple(slot for slot, x in enumerate(flat) if isinstance(x, Tensor))
        outputs = [flat[slot] for slot in slots]
        plain = [x for x in outputs if internals.has_plain_memory(x)]
        made = [x for x in plain if not (internals.is_symbolic_zero(x) or trace.memory.knows(x))]
        sizes.check_after(op, made)
        if not outputs or torch.Tag.dynamic_output_shape in op.tags:
            trace.look()
        if not outputs:
            is_item = op is aten._local_scalar_dense.default
            return self._item(args[0], result) if is_item else result
        pure = functional.pure_twin(op) if written and packet not in functional.FILLS else op
        if drew_random():
            trace.random_steps += 1
            trace.define(outputs + collect(result, Tensor), f"{packet} {RANDOM}")
        elif packet in functional.UNINITIALISED:
            trace.define(
                outputs,
                f"it reads memory that {packet} left uninitialised; if a kernel fills it, {ADVICE}",
            )
        elif trace.is_tainted(_scalar_operands(op, named)):
            trace.define(outputs, trace.after_escape())
        elif pure is None:
            trace.define(
                outputs + collect(result, Tensor),
                f"no rule gives the meaning of {packet}, which works in place",
            )
        elif not all(
            internals.has_plain_memory(x) and not internals.is_symbolic_zero(x) for x in outputs
        ):
            trace.define(outputs, "sparse, quantized, nested and subclassed tensors have no rules")
        elif packet in functional.FILLS:
            self._fill(op, outputs[0], functional.named_arguments(op, pure_args, pure_kwargs))
        else:
            if packet in functional.BATCH_NORMS and functional.written_names(op):
                pure, outputs, slots = aten.native_batch_norm.default, outputs[:3], slots[:3]
                pure_args = (*pure_args[:5], named.get("training", True), *pure_args[-2:])
            if statistics:
                pure_args = self._update_statistics(pure_args, statistics)
            self._step(pure, pure_args, pure_kwargs, outputs, slots, None if written else args)
        if torch.Tag.dynamic_output_shape in op.tags:
            self._see_shape(op, args, outputs[0])
        return result

    def _item(self, tensor: Tensor, number: Any) -> Any:
        trace = self.trace
        answer = trace.see(tensor, "check" if trace.calling in _CHECKS else "value")
        number = number if answer is None else answer.item()
        if is_inexact(tensor) and trace.calling not in _ONLY_LOOKS:
            trace.escape = trace.escape or "item()"
            trace.escaped.add(number)
        return number

    def _step(
        self,
        op: OpOverload,
        args: Any,
        kwargs: Any,
        outputs: list[Tensor],
        slots: Any,
        originals: Any,
    ) -> None:
        """Record a pure call. `originals` are its tensors, unless it writes to `outputs`."""
        memory, refs = self.trace.memory, tuple(map(Ref.like, outputs))
        is_view = [originals is not None and memory.knows(x) for x in outputs]
        if any(is_view) and (
            op.overloadpacket is aten.as_strided
            or all(View.of(x) in memory.contents(x).current for x in outputs)
        ):
            return  # memory knows, or can work out, what such a view holds
        if originals is None and (wide := _computed_in(op, args, outputs)):
            inner = self.trace.emit(replace(refs[0], dtype=wide), op, *args, **kwargs)
            op, args, kwargs = aten._to_copy.default, (inner,), {"dtype": refs[0].dtype}
        if op is aten._to_copy.default and not isinstance(args[0], Ref):  # vmap casts numbers
            op, args = aten.full.default, ([], args[0])
            kwargs = {"dtype": refs[0].dtype, "device": refs[0].device}
        if op in functional.VIEWS:
            op, args = aten.reshape.default, (args[0], list(outputs[0].shape))
        self.trace.add_step(op, args, kwargs, refs, slots)
        for tensor, ref, view in zip(outputs, refs, is_view, strict=True):
            (memory.alias if view else memory.write)(tensor, ref)

    def _fill(self, op: OpOverload, tensor: Tensor, named: dict[str, Any]) -> None:
        """A fill does not depend on what the tensor held, which is often uninitialised."""
        fill = functional.FILLS[op.overloadpacket]
        value, emit = named[fill] if isinstance(fill, str) else fill, self.trace.emit
        ref, where = Ref.like(tensor), {"dtype": tensor.dtype, "device": tensor.device}
        if not isinstance(value, Ref):
            emit(ref, aten.full.default, list(tensor.shape), value, **where)
        else:
            if value.shape != tensor.shape:
                spread = Ref(tensor.shape, value.dtype, value.device, (0,) * tensor.ndim)
                value = emit(spread, aten.expand.default, value, list(tensor.shape))
            emit(ref, aten._to_copy.default, value, **where)
        self.trace.memory.write(tensor, ref)

    def _update_statistics(self, args: Any, statistics: list[Tensor]) -> Any:
        """Batch norm's new running statistics get a step of their own, and it then needs none."""
        refs = tuple(map(Ref.like, statistics))
        self.trace.add_step(functional.BATCH_NORM_UPDATE, args, {}, refs, (3, 4))
        for tensor, ref in zip(statistics, refs, strict=True):
            self.trace.memory.write(tensor, ref)
        return (*args[:3], None, None, *args[5:])

    def _from_python(self, tensor: Tensor) -> None:
        """A tensor made from Python numbers or a NumPy array."""
        trace = self.trace
        if not internals.has_plain_memory(tensor) or trace.memory.knows(tensor):
            return
        numbers = tensor.flatten().tolist() if tensor.numel() <= MOST_NUMBERS else None
        assigned = len(trace.assigned) == tensor.numel() and tensor.is_floating_point()
        if assigned:  # x[i] = 0.1 has rounded the user's scalar on the way here
            numbers = trace.assigned
        is_array = not tensor.untyped_storage().resizable()
        if (trace.escape and (is_array or numbers is None)) or trace.is_tainted(numbers or []):
            trace.memory.contents(tensor).spoiled = trace.after_escape()
        elif numbers and (assigned or (tensor.ndim == 0 and tensor.dtype == torch.float64)):
            where = {"dtype": tensor.dtype, "device": tensor.device}
            refs = [
                trace.emit(Ref.like(tensor.new_empty(())), aten.full.default, [], value, **where)
                for value in trace.operands(numbers, {})[0]
            ]
            if tensor.ndim:
                refs = [trace.emit(Ref.like(tensor), aten.stack.default, refs)]
            trace.memory.alias(tensor, refs[0])
        else:
            trace.memory.contents(tensor)


def _is_int8_product(op: Any, args: Any) -> bool:
    """torchao's spelling of `_int_mm`."""
    if op.name() != "out_dtype" or tuple(args[:2]) != (aten.mm.default, torch.int32):
        return False
    return all(x.dtype == torch.int8 and x.is_cuda for x in args[2:])


def _computed_in(op: OpOverload, args: Any, written: list[Tensor]) -> torch.dtype | None:
    """The wider dtype of an elementwise result that `out=` or an in-place operator then casts."""
    if len(written) != 1 or torch.Tag.pointwise not in op.tags:
        return None
    dtypes = (x.dtype for x in collect(args, Ref) if x.shape and x.dtype.is_floating_point)
    wide = functools.reduce(torch.promote_types, dtypes, written[0].dtype)
    return wide if wide != written[0].dtype and written[0].is_floating_point() else None


def _scalar_operands(op: OpOverload, named: dict[str, Any]) -> list[Any]:
    """The numbers among the arguments that are data, not sizes or dimensions."""
    data = (p.name for p in internals.schema(op).arguments if "int" not in str(p.type).lower())
    return collect([named.get(name) for name in data], int | float | complex)


def _watch_generators(trace: Trace, op: OpOverload, named: dict[str, Any]) -> Callable[[], bool]:
    """Attention and dropout are tagged as random whether or not they draw, so look."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return lambda: False
    generators = [torch.default_generator, *(torch.cuda.default_generators or ())]
    if (own := named.get("generator")) is not None:
        trace.cleanup.callback(own.set_state, own.get_state())
        generators.append(own)
    states = [generator.get_state() for generator in generators]
    return lambda: (
        not all(torch.equal(g.get_state(), s) for g, s in zip(generators, states, strict=True))
    )
