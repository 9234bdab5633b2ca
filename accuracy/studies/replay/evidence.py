"""Whether rebuilt inputs reproduce a figure in the log, which shows that they are the test's."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accuracy.floats.dtypes import as_double, is_integer
from accuracy.inputs import opinfo
from accuracy.internals import tree_map_only
from accuracy.logs import Failure
from accuracy.metrics import distance
from accuracy.oracle.program import tensors_of
from accuracy.oracle.truth.rerun import wide_call

# Other inputs hit a figure of n significant bits about once in 2^n tries.
_SAFETY_BITS = 10
_TOLERANCE_BITS = 20
# A quotient of two float32 figures is itself good to about 20 bits.
_QUOTIENT_BITS = 17
_WIDE = (torch.float32, torch.float64)


class Agreement(NamedTuple):
    """A logged figure that came out again, and how many bits of it say so."""

    figure: str
    logged: float
    measured: float
    bits: int
    #: What gave the measured figure.
    source: str

    def convinces(self, tries: int) -> bool:
        return self.bits >= _SAFETY_BITS + math.log2(tries)

    def __str__(self) -> str:
        logged = f"the logged {self.figure} {self.logged:.12g}"
        return f"{self.source} gives {self.measured:.12g} for {logged}"


def has_eager_figure(failure: Failure) -> bool:
    """Whether the log gives a figure that depends on eager alone."""
    figures = (failure.torch_distance, failure.expected, _expected_size(failure))
    return any(_is_telling(figure) for figure in figures)


def eager_agreements(
    failure: Failure, fn: Callable[..., Any], inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Agreement]:
    """The logged figures that eager reproduces, measured against float64 as the tests do."""
    eager, wide = (_run(fn, inputs, kwargs, widen) for widen in (False, True))
    if not eager or [t.shape for t in eager] != [t.shape for t in wide]:
        return
    # A GPU's kernel may round correctly where the CPU's does not.
    rounded = [truth.to(result.dtype) for result, truth in zip(eager, wide, strict=True)]
    for source, outputs in (("eager", eager), ("the rounded float64 result", rounded)):
        for measured in distances(failure, outputs, wide):
            yield from _agree("torch_distance", failure.torch_distance, measured, source)
    for output in eager:
        if output.ndim == 0 and not output.is_complex():
            yield from _agree("expected value", failure.expected, output.item(), "eager")
        index = failure.abs_index or ()
        inside = len(index) == output.ndim and all(map(int.__lt__, index, output.shape))
        if inside and output.dtype in _WIDE:
            size, measured = _expected_size(failure), abs(output[index].item())
            yield from _agree("max_abs / max_rel", size, measured, "eager", _QUOTIENT_BITS)


def backend_agreements(
    failure: Failure, label: str, outputs: list[Tensor], eager: list[Tensor], truth: list[Tensor]
) -> Iterator[Agreement]:
    """The logged figures of the failing implementation that this backend reproduces."""
    if [t.shape for t in outputs] != [t.shape for t in eager]:
        return
    for measured in distances(failure, outputs, truth):
        yield from _agree("ref_distance", failure.ref_distance, measured, label)
    for measured in _largest_differences(outputs, eager):
        yield from _agree("max_abs", failure.max_abs, measured, label)


def distances(failure: Failure, outputs: list[Tensor], truth: list[Tensor]) -> list[float]:
    """The distances in the measure of the failure's dialect: one in all, or one for each output."""
    if failure.dialect == "decomp":
        return _largest_differences(outputs, truth)
    if failure.dialect in ("python_ref", None):
        return [sum(map(distance, outputs, truth))]
    return []


def _largest_differences(first: list[Tensor], second: list[Tensor]) -> list[float]:
    pairs = (x for x in zip(first, second, strict=True) if not is_integer(x[0].dtype))
    return [(as_double(a.cpu()) - as_double(b)).abs().max().item() for a, b in pairs if a.numel()]


def _agree(
    figure: str, logged: float | None, measured: float, source: str, bits: int = _TOLERANCE_BITS
) -> Iterator[Agreement]:
    if logged and _is_telling(logged) and math.isclose(logged, measured, rel_tol=2.0**-bits):
        numerator = abs(logged.as_integer_ratio()[0])
        significant = (numerator // (numerator & -numerator)).bit_length()
        # A whole number is more likely a count or a constant than a fingerprint.
        bits = 1 if logged == round(logged) and abs(logged) < 2**24 else min(bits, significant)
        yield Agreement(figure, logged, measured, bits, source)


def _is_telling(figure: float | None) -> bool:
    return figure is not None and figure != 0 and math.isfinite(figure)


def _expected_size(failure: Failure) -> float | None:
    """|expected| at the worst element, if both greatest differences lie there."""
    if failure.abs_index is None or failure.abs_index != failure.rel_index:
        return None
    return failure.max_abs / failure.max_rel if failure.max_abs and failure.max_rel else None


def _run(
    fn: Callable[..., Any], inputs: Sequence[Any], kwargs: Mapping[str, Any], widen: bool
) -> list[Tensor]:
    """The dense outputs on copies of the inputs; none if the CPU cannot run this."""
    try:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (tuple(inputs), dict(kwargs)))
        if widen:
            fn, args, kwargs = wide_call(fn, (args, kwargs))
        with opinfo.seeded(opinfo.DEFAULT_SEED), warnings.catch_warnings(action="ignore"):
            outputs = tensors_of(fn(*args, **kwargs))
            return [output.detach().to_dense() for output in outputs]
    except Exception:
        return []
