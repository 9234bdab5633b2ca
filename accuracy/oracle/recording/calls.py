"""The function mode, which sees what the user called.

That is their own scalars, the functions to record whole, and the floats that leave torch.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accuracy import internals
from accuracy.internals import OpOverload, OpOverloadPacket
from accuracy.oracle.enclosures import constants
from accuracy.oracle.program import Ref, collect, substitute
from accuracy.oracle.recording import higher_order, microscaling, numbers
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.trace import ADVICE, Trace
from accuracy.oracle.rules import find_rule
from accuracy.oracle.rules.optimizers import as_number

_COPIES_OUT = {"item", "tolist", "__float__", "__int__", "__complex__", "__format__"}
_SHARES_OUT = {"numpy", "__array__", "data_ptr", "__dlpack__"}
#: These show Python a whole tensor, with no operator that the other mode could see.
_READS_ALL = {"tolist", "numpy", "__array__"}
_BACKWARD = {
    function: internals.without_override(function)
    for function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}
#: A tensor of more numbers than this is not searched for literals.
MOST_NUMBERS = 64
_DECIMAL = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


def is_inexact(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _is_backward(func: Any, name: str) -> bool:
    return name in ("backward", "grad") and func in _BACKWARD


def _stacked(data: Any, stored: Tensor) -> Tensor:
    """`stored` again, with each tensor in the nested list that it was made of in its place."""
    if isinstance(data, Tensor):
        return data.detach().reshape(stored.shape).to(stored)
    if not isinstance(data, list | tuple) or not stored.ndim or not collect(data, Tensor):
        return stored
    return torch.stack([_stacked(*pair) for pair in zip(data, stored, strict=True)])


class Calls(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs, name = self.trace, kwargs or {}, getattr(func, "__name__", "")
        trace.strangers.meet(collect((args, kwargs), Tensor))
        if isinstance(func, internals.HigherOrderOperator) and name in higher_order.SPELT_OUT:
            return self._spelt_out(name, args)
        if name == "item" and is_inexact(args[0]) and trace.provenance.in_optimizer():
            trace.definitions.lost_numbers = True
            if trace.definitions.restating:
                with self:
                    return numbers.Number(as_number(args[0]))
        if numbers.scales_by_tensor(name, args, kwargs) or collect((args, kwargs), numbers.Number):
            trace.definitions.lost_numbers = True
            if trace.definitions.restating:
                with self:
                    return numbers.call(func, name, args, kwargs)
        trace.doubt_numbers(collect((args, kwargs), float | complex))
        trace.differentiates |= _is_backward(func, name) or name == "_make_dual"
        scalars = list(map(float, collect((args, kwargs), float | np.floating)))
        package = trace.provenance.package() if scalars else ""
        # A distribution makes tensors of the user's own numbers, and a window of its coefficients.
        coefficients = package == "signal" and name == "tensor"
        if package and (coefficients or name != "tensor"):
            decimals = coefficients and isinstance(args[0], list)
            scalars = [constants.in_library(x, decimals=decimals) for x in scalars]
        for scalar in () if trace.derived else scalars:
            trace.scalars.add(scalar)
        for array in collect((args, kwargs), np.ndarray | np.generic) if trace.escape else ():
            trace.escaped.update(array.flatten()[:MOST_NUMBERS].tolist())  # no literals, these
        if name in _SHARES_OUT or name in _COPIES_OUT:
            trace.look()
        answer = trace.see(args[0]) if name in _READS_ALL else None
        if name == "__dlpack__":
            trace.see(args[0], "unseen")
        if name in ("__getitem__", "__setitem__"):
            self._see_listed(args[1])
        if name in _SHARES_OUT:
            self._share(args[0], name)
        if op := trace.definitions.find(func, args, kwargs):
            with self:
                return trace.definitions.run(op, args, kwargs)
        outer, trace.calling, random_steps = trace.calling, name, trace.random_steps
        assigns = name == "__setitem__" and isinstance(args[2], float)
        trace.assigned = scalars if coefficients or assigns else []
        try:
            result = self._call(func, name, args, kwargs)
        finally:
            trace.calling = outer
        if answer is not None:
            with trace.paused():
                result = answer.tolist() if name == "tolist" else answer.cpu().numpy().copy()
        if name == "__get__":
            trace.strangers.meet(collect(result, Tensor), is_attribute=True)
        if name == "__repr__" and is_inexact(args[0]):
            shown = map(float, _DECIMAL.findall(result))
            trace.printed.update(x for x in shown if not constants.is_round(x))
        if name in _COPIES_OUT and is_inexact(args[0]):
            trace.escape = trace.escape or f"{name.strip('_')}()"
            trace.escaped.update(collect(result, float | int))
        if name in _CONSTRUCTORS and isinstance(result, Tensor):
            # torch reads the tensors in a list of numbers unseen, so write them again in view.
            data = next((x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)), ())
            if collect(data, Tensor):
                result.detach().copy_(_stacked(data, result.detach()))
        if microscaling.applies(func, args):
            self._restate(result, microscaling.linear(*args, **kwargs))
        is_function = not isinstance(func, OpOverload | OpOverloadPacket)
        if (
            isinstance(result, Tensor | tuple)
            and is_function
            and trace.random_steps == random_steps
        ):
            self._record_whole(func, args, kwargs, result)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not _is_backward(func, name):
            return func(*args, **kwargs)
        if name == "grad":
            self.trace.differentiated.update(map(id, collect(args[1:2], Tensor)))
        with self:  # hooks and custom backward methods are the user's code too
            return _BACKWARD[func](*args, **kwargs)

    def _spelt_out(self, name: str, args: Any) -> Any:
        with self:
            result = higher_order.SPELT_OUT[name](*args)
        with internals.no_dispatch_modes():
            if reason := higher_order.doubt(name, args):
                self.trace.define(collect(result, Tensor), reason)
        return result

    def _restate(self, result: Tensor, meaning: Tensor) -> None:
        """Rebind a result to another's value. The steps that really made it stay, for a replay."""
        with self.trace.paused():
            ref = Ref.like(result)
            self.trace.parts[ref] = self.trace.read(result)
            self.trace.emit(ref, torch.ops.aten.clone.default, self.trace.read(meaning))
            self.trace.memory.write(result, ref)

    def _see_listed(self, index: Any) -> None:
        """torch reads the tensors in a list of indices unseen."""
        for part in index if isinstance(index, tuple) else [index]:
            for tensor in collect(part, Tensor) if isinstance(part, list | tuple) else ():
                if tensor.numel() == 1:
                    self.trace.see(tensor, "unseen")

    def _share(self, wrapped: Tensor, name: str) -> None:
        tensor = internals.unwrap(wrapped)
        if tensor is None or not internals.has_plain_memory(tensor):
            return
        route = "a raw pointer" if name in ("data_ptr", "__dlpack__") else "NumPy"
        with self.trace.paused():
            self.trace.protect(tensor)
            self.trace.memory.contents(
                tensor
            ).spoiled = f"memory was shared through {route}; {ADVICE}"
        if is_inexact(tensor):
            self.trace.escape = self.trace.escape or route

    def _record_whole(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Rebind the results to one step. The inner steps stay, in case a gradient reads them."""
        found = find_rule(func)
        if found is None or not found.accepts(args, kwargs) or kwargs.get("inplace"):
            return
        if self.trace.is_tainted(collect((args, kwargs), float)):
            return
        operands, results = (
            [internals.unwrap(x) for x in collect(tree, Tensor)]
            for tree in ((args, kwargs), result)
        )
        tensors = [
            x for x in (*operands, *results) if x is not None and internals.has_plain_memory(x)
        ]
        if len(tensors) < len(operands) + len(results) or any(
            map(internals.is_symbolic_zero, tensors)
        ):
            return
        with self.trace.paused():
            outputs = tensors[len(operands) :]
            if (
                any(
                    torch.is_autocast_enabled(x.device.type)
                    for x in outputs
                    if x.is_cpu or x.is_cuda
                )
                and len({x.dtype for x in tensors if is_inexact(x)}) > 1
            ):
                return  # autocast's own casts are among the inner steps
            if {*map(storage_key, outputs)} & {*map(storage_key, tensors[: len(operands)])}:
                return
            args, kwargs = self.trace.operands(
                *substitute((args, kwargs), Tensor, internals.unwrap)
            )
            refs = tuple(map(Ref.like, outputs))
            self.trace.parts.update(zip(refs, map(self.trace.read, outputs), strict=True))
            self.trace.add_step(func, args, kwargs, refs, tuple(range(len(refs))))
            for tensor, ref in zip(outputs, refs, strict=True):
                self.trace.memory.write(tensor, ref)
