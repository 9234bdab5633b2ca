"""A kernel that lives in another process, as the script of a failure builds it again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from accuracy.analysis.sources import Sourced, Writer
from accuracy.causes.probes import Arguments
from accuracy.studies.check.stand import Manner, Source
from accuracy.taps.hooks import named_arguments

_WITH_GRADIENTS = """def with_gradients(kernel, upstream, places, weights):
    def call(*inputs, **kwargs):
        wanted = [flatten((inputs, kwargs))[place].requires_grad_() for place in places]
        inputs = [x.clone() if any(x is y for y in wanted) else x for x in inputs]
        wanted += map(kernel.get_parameter, weights)
        results = flatten(kernel(*inputs, **kwargs))
        pairs = [(x, g.to(x)) for x, g in zip(results, upstream) if g is not None]
        outputs, pulls = zip(*((x, g) for x, g in pairs if x.requires_grad))
        found = torch.autograd.grad(outputs, wanted, pulls, materialize_grads=True)
        return [*results, *found]

    return call"""


@dataclass(frozen=True)
class Rebuilt(Sourced):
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
        given = [name for name, _ in named_arguments(*self.arguments)]
        parts = [*upstream.values()], [*map(given.index, inputs)], [self.names[k] for k in weights]
        writer.blocks.append(_WITH_GRADIENTS)
        return f"with_gradients(kernel, {', '.join(map(writer.value, parts))})"
