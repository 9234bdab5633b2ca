"""A kernel as the script of a failure builds it again, without this package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accuracy.analysis.sources import Sourced, Writer
from accuracy.backends.gradients import WithGradients
from accuracy.causes.probes import Arguments
from accuracy.studies.check.stand import Manner, Source
from accuracy.taps.hooks import named_arguments

_WITH_GRADIENTS = """def with_gradients(kernel, weights, upstream, places):
    def call(*inputs, **kwargs):
        wanted = [flatten((inputs, kwargs))[place].requires_grad_() for place in places]
        inputs = [x.clone() if any(x is y for y in wanted) else x for x in inputs]
        wanted += weights
        results = flatten(kernel(*inputs, **kwargs))
        pairs = [(x, g.to(x)) for x, g in zip(results, upstream) if g is not None]
        outputs, pulls = zip(*((x, g) for x, g in pairs if x.requires_grad))
        found = torch.autograd.grad(outputs, wanted, pulls, materialize_grads=True)
        return [*results, *found]

    return call"""


def _with_gradients(
    writer: Writer, kernel: str, upstream: Mapping[str, Any], inputs: Any, arguments: Arguments
) -> str:
    """`kernel` is the source of the first two arguments."""
    given = [name for name, _ in named_arguments(*arguments)]
    writer.blocks.append(_WITH_GRADIENTS)
    pulls, places = writer.value([*upstream.values()]), [*map(given.index, inputs)]
    return f"with_gradients({kernel}, {pulls}, {places})"


@dataclass(frozen=True)
class Differentiated(Sourced):
    """A kernel of this process that also returns its gradients."""

    whole: WithGradients
    arguments: Arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole(*args, **kwargs)

    def source(self, writer: Writer) -> str:
        weights = list(self.whole.weights.values())
        for place, weight in enumerate(weights):
            writer.blocks.append(f"differentiated{place} = {writer.value(weight)}")
            writer.shared[id(weight)] = f"differentiated{place}"
        return self._around(writer, f"{writer.value(self.whole.fn)}, {writer.value(weights)}")

    def pickled(self, writer: Writer) -> str:
        together = self.whole.fn, list(self.whole.weights.values())
        return self._around(writer, f"*{writer.pickled(together)}")

    def _around(self, writer: Writer, kernel: str) -> str:
        whole = self.whole
        return _with_gradients(writer, kernel, whole.upstream, whole.inputs, self.arguments)


@dataclass(frozen=True)
class Reloaded(Sourced):
    """A kernel that lives in another process."""

    definition: Source
    manner: Manner
    arguments: Arguments
    #: The values of the case's parameters and buffers, by `fn`'s names for them.
    state: Mapping[str, Tensor]
    #: The kernel's own names for those.
    names: Mapping[str, str]

    def source(self, writer: Writer) -> str:
        writer.blocks.append(self.definition(writer.value))
        if self.state:
            values = {self.names[name]: x for name, x in self.state.items()}
            writer.blocks.append(
                "state = dict([*kernel.named_parameters(), *kernel.named_buffers()])\n"
                f"for name, value in {writer.value(values)}.items():\n"
                "    state[name].data.copy_(value)"
            )
        if not self.manner.gradients:
            return "torch.no_grad()(kernel.__call__)"
        upstream, inputs, weights = self.manner.gradients
        own = f"kernel, [*map(kernel.get_parameter, {[self.names[k] for k in weights]})]"
        return _with_gradients(writer, own, upstream, inputs, self.arguments)
