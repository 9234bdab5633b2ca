"""Errors measured by running a routine on disturbed inputs, where its inner steps are hidden."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.budget.noisy import NONE, UNIFORM, Error, Noisy, finite
from accuracy.budget.setting import Setting
from accuracy.oracle.enclosures.arithmetic import RowFunction

_DRAWS = 8
#: Disturbances are magnified to this size, relative to the inputs, for float64 to resolve them.
_RESOLVED = 2.0**-40
#: An estimate from a few draws may fall short.
_SAFETY = 1.5


def root_mean_square(x: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    x = finite(x.abs())
    if not x.numel():
        return NONE
    dims = tuple(range(x.ndim)) if dim is None else dim
    scale = x.amax(dims, keepdim=True).clamp(min=2.0**-1000)
    return (x / scale).square().mean(dims, keepdim=True).sqrt() * scale


def response(
    run: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    deviations: Sequence[Tensor],
    results: Sequence[Tensor],
) -> list[Tensor]:
    """How far each of `results` moves when the inputs are off by their deviations."""
    device = inputs[0].device if inputs else torch.device("cpu")
    generator = torch.Generator(device).manual_seed(0)
    pairs = list(zip(inputs, map(finite, deviations), strict=True))
    relative = [float(d.max() / finite(x).abs().max()) for x, d in pairs if x.numel() and d.any()]
    if not relative:
        return [NONE for _ in results]
    gain = max(1.0, _RESOLVED / max(*relative, 2.0**-60))
    norms = [NONE for _ in results]
    for _ in range(_DRAWS):
        noise = (
            torch.randn(x.shape, dtype=x.dtype, generator=generator, device=device).to(x.device)
            for x in inputs
        )
        moved = run(*(x + gain * d * e for (x, d), e in zip(pairs, noise, strict=True)))
        for place, (new, old) in enumerate(zip(moved, results, strict=True)):
            change = (new - old).abs().nan_to_num(math.inf, math.inf)
            norms[place] = torch.hypot(norms[place], change.masked_fill(~old.isfinite(), 0))
    return [norm * (_SAFETY / (gain * math.sqrt(_DRAWS))) for norm in norms]


def backward_stable(function: RowFunction, x: Noisy, setting: Setting) -> Noisy:
    """A factorisation or a transform: exact for a problem whose entries are all a little off.

    Every entry's error scales with the norm of the problem or the answer, and a large entry's
    with that entry too.
    """
    value = function.float64(x.value)
    if not (value.numel() and x.value.numel()):
        return Noisy.exact(value)
    growth = math.sqrt(2 + math.log2(x.value.shape[-1])) * function.roughness
    unit = setting.working.epsilon * UNIFORM * growth

    def blur(entries: Tensor) -> Tensor:
        return root_mean_square(entries, -1).maximum(finite(entries).abs()) * unit

    disturbance = torch.hypot(x.deviation, blur(x.value))
    (moved,) = response(lambda row: [function.float64(row)], [x.value], [disturbance], [value])
    deviation = torch.hypot(moved, blur(value))
    deviation = deviation.masked_fill(x.deviation.isinf().any(-1, keepdim=True), math.inf)
    # One ill-conditioned direction can carry the errors of a whole row.
    common = finite(deviation) / math.sqrt(setting.rows(value))
    return replace(Noisy.exact(value), error=Error(deviation, common, common))
