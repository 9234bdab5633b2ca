"""A function that also returns its gradients, so that they are judged like any other output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.backends.forwards import Forward, recording_forwards, replaying_forwards
from accuracy.backends.prepared import Failed
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.result import opened
from accuracy.oracle.recording.state import named_state
from accuracy.taps.hooks import named_arguments, named_tensors

#: From the named tensors of a result to the gradients of some of them.
Upstream = Callable[[Sequence[tuple[str, Tensor]]], Mapping[str, Tensor]]


class WithGradients(nn.Module):
    """Returns `{"result": fn(...), "grad": {name: gradient}}`.

    `upstream` has the gradient, if any, of each tensor in the result. `inputs` are names of the
    arguments' tensors, and `weights` has parameters by the names under which to return them.
    With `forwards`, autograd follows those in place of hand-written backward methods.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        upstream: Mapping[str, Tensor | None],
        inputs: Sequence[str],
        weights: Mapping[str, Tensor],
        forwards: Sequence[Forward | None] = (),
    ) -> None:
        super().__init__()
        self.fn, self.upstream, self.inputs, self.weights = fn, upstream, inputs, weights
        self.forwards = forwards
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with torch.inference_mode(False), torch.enable_grad():
            result, found = self.gradients(args, kwargs)
        if not any(x is not None for _, x in found.values()):
            raise Failed("its result has no gradient: autograd cannot follow it")
        filled = {
            name: torch.zeros_like(x) if grad is None else grad for name, (x, grad) in found.items()
        }
        return {"result": result, "grad": filled}

    # Without a module's own call, so that the paths in a recording are those of `fn`.
    __call__ = forward

    def gradients(
        self, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, tuple[Tensor, Tensor | None]]]:
        given = dict(named_arguments(args, kwargs))
        leaves = {id(given[name]): given[name].detach().requires_grad_() for name in self.inputs}
        copies = {key: x.clone() for key, x in leaves.items()}  # which fn may write to
        args, kwargs = internals.tree_map_only(
            Tensor, lambda x: copies.get(id(x), x), (args, kwargs)
        )
        with replaying_forwards(self.forwards) if self.forwards else nullcontext():
            result = opened(self.fn(*args, **kwargs))
        wanted = {f"input {name}": leaves[id(given[name])] for name in self.inputs} | dict(
            self.weights
        )
        returned = dict(named_tensors(result))
        if returned.keys() != self.upstream.keys():  # another kind of container
            returned = dict(zip(self.upstream, returned.values(), strict=False))
        pulled = [
            (x, pull.to(x))
            for name, x in returned.items()
            if (pull := self.upstream[name]) is not None and x.requires_grad
        ]
        live = {name: x for name, x in wanted.items() if x.requires_grad}
        found: Sequence[Tensor | None] = ()
        if pulled and live:
            outputs, pulls = zip(*pulled, strict=True)
            found = torch.autograd.grad(outputs, list(live.values()), pulls, allow_unused=True)
        by_name = dict(zip(live, found, strict=False))
        return result, {name: (x, by_name.get(name)) for name, x in wanted.items()}


def with_gradients(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    upstream: Upstream | None = None,
    casts: str = "auto",
    *,
    only_required: bool = False,
) -> WithGradients:
    """The mathematics of the gradient of every float input and parameter that the result depends
    on. Without `upstream`, the result's gradients are drawn with a fixed seed."""
    weights = {name: x for name, x in named_state(fn).items() if x.requires_grad}
    given = [(name, x) for name, x in named_arguments(args, kwargs) if _is_differentiable(x)]
    inputs = [name for name, x in given if x.requires_grad or not only_required]
    pulls: dict[str, Tensor | None] = {}

    def noting(*args: Any, **kwargs: Any) -> Any:
        result = opened(fn(*args, **kwargs))
        tensors = list(named_tensors(result))
        chosen = (upstream or drawn)(tensors)
        pulls.update((name, chosen[name].to(x) if name in chosen else None) for name, x in tensors)
        return result

    def used(forwards: Sequence[Forward | None] = ()) -> set[str]:
        with isolated(fn, inputs=(args, kwargs)), torch.inference_mode(False), torch.enable_grad():
            arguments = copy_inputs((tuple(args), dict(kwargs)))
            found = WithGradients(noting, pulls, inputs, weights, forwards).gradients(*arguments)[1]
        return {name for name, (_, gradient) in found.items() if gradient is not None}

    try:
        with recording_forwards(casts) as forwards:
            names = used()
    except Exception as error:
        raise AccuracyError(f"fn or its backward pass raised {describe(error)}") from error
    try:
        names = used(forwards) if any(forwards) else names
    except Exception as error:
        raise AccuracyError(
            f"a hand-written backward in fn has no true value, as autograd cannot differentiate "
            f"its forward ({describe(error)}); state that gradient in a function that returns it"
        ) from error
    if not names:
        raise AccuracyError(
            "there is no gradient to judge: fn's result depends on no float input, and on no "
            "parameter that requires one"
        )
    inputs = [name for name in inputs if f"input {name}" in names]
    weights = {name: x for name, x in weights.items() if name in names}
    return WithGradients(fn, pulls, inputs, weights, forwards if any(forwards) else ())


def _is_differentiable(x: Tensor) -> bool:
    return x.is_complex() or (x.is_floating_point() and x.itemsize > 1)


def drawn(results: Sequence[tuple[str, Tensor]], seed: int = 0) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def like(x: Tensor) -> Tensor:
        dtype = torch.complex64 if x.is_complex() else torch.float32
        return torch.randn(x.shape, generator=generator, dtype=dtype, device="cpu")

    return {name: like(x) for name, x in results if x.requires_grad}
