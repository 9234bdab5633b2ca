"""Other projects' pass rules, as their test suites apply them.

docs/testing.md names the source of each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from accuracy.metrics import distance

# torch.testing's (rtol, atol). Every other dtype must match exactly.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_HALVES = (torch.float16, torch.bfloat16)
#: Only these can pass `test_python_ref` by their distance from a more precise run.
_HAVE_WIDER = (
    *_HALVES,
    torch.float32,
    torch.complex32,
    torch.complex64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)


@dataclass(frozen=True)
class _Output:
    """One returned tensor: the backend's, eager's, and those of two other runs of eager."""

    actual: Tensor
    eager: Tensor
    float64: Callable[[], Tensor]
    unfused: Callable[[], Tensor]
    #: What `fn` returns. The tensors above are wider if it has no arithmetic.
    dtype: torch.dtype
    is_gradient: bool

    @property
    def tolerance(self) -> tuple[float, float]:
        return default_tolerance(self.dtype)

    def close(self, rtol: float, atol: float, *, equal_nan: bool = True) -> bool:
        return torch.allclose(self.actual, self.eager, rtol, atol, equal_nan)


def _largest_gap(a: Tensor, b: Tensor) -> float:
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    return float((a.to(wide) - b.to(wide)).abs().max())


def _python_ref(outputs: Sequence[_Output]) -> bool:
    if all(out.close(*out.tolerance) for out in outputs):
        return True
    if not any(out.dtype in _HAVE_WIDER for out in outputs):
        return False
    ref_distance = sum(distance(out.actual, out.float64()) for out in outputs)
    return ref_distance <= sum(distance(out.eager, out.float64()) for out in outputs)


def _decomp(out: _Output) -> bool:
    if out.dtype not in _HALVES:
        return out.close(*out.tolerance)
    error, eager_error = (_largest_gap(x, out.float64()) for x in (out.actual, out.eager))
    return not error > eager_error + 1e-7  # as in the source, a NaN passes


def _dynamo(out: _Output) -> bool:
    if torch.allclose(out.eager, out.actual, rtol=1e-4, atol=1e-4):
        return True
    wide = out.float64()
    if wide.dtype != torch.float64:
        return False
    if out.eager.isnan().any() and torch.allclose(
        wide.to(out.actual.dtype), out.actual, 0.04, 0.04
    ):
        return True
    error, eager_error = (float((wide - x).square().mean().sqrt()) for x in (out.actual, out.eager))
    noisy = wide.numel() < 1000 or (wide.ndim == 4 and wide.shape[-2:] == (1, 1))
    multiplier = 3 if noisy or out.actual.element_size() == 2 else 2
    return error <= multiplier * eager_error + 1e-5


def _flash_attention(out: _Output) -> bool:
    if out.eager.dtype == torch.bool:
        return torch.equal(out.actual, out.eager)
    # Its reference is computed wide, and then cast to the inputs' dtype.
    reference = out.float64().to(out.eager.dtype)
    error, baseline = (_largest_gap(x, reference) for x in (out.actual, out.unfused()))
    return error <= (3 if out.is_gradient else 2) * baseline


def _each(rule: Callable[[_Output], bool]) -> Callable[[Sequence[_Output]], bool]:
    return lambda outputs: all(map(rule, outputs))


RULES: dict[str, Callable[[Sequence[_Output]], bool]] = {
    "assert_close": _each(lambda out: out.close(*out.tolerance, equal_nan=False)),
    "python_ref": _python_ref,
    "decomp": _each(_decomp),
    "dynamo": _each(_dynamo),
    "executorch": _each(lambda out: out.close(rtol=4e-2, atol=1e-1)),
    "nvfuser": _each(lambda out: out.close(rtol=0, atol=1e-3)),
    "flash_attention": _each(_flash_attention),
}
#: The one rule that subtracts its tensors, whatever their dtypes. The others reject a mismatch.
_ANY_DTYPE = "flash_attention"


def default_tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """The (rtol, atol) of `torch.testing.assert_close`."""
    return _TOLERANCES.get(dtype.to_real() if dtype.is_complex else dtype, (0.0, 0.0))


def pass_rules(
    actual: Sequence[Tensor],
    eager: Sequence[Tensor],
    float64: Callable[[], Sequence[Tensor]],
    unfused: Callable[[], Sequence[Tensor]] | None = None,
    gradients: Sequence[bool] = (),
) -> dict[str, bool]:
    """Whether each rule passes the outputs `actual` beside those of `eager`.

    `float64` gives eager's outputs in float64, and `unfused` the baseline of FlashAttention, if it
    is not eager. Each is called at most once. `gradients` says which outputs are gradients.

    >>> x = torch.ones(3)
    >>> passed = pass_rules([x + 0.05], [x], lambda: [x.double()])
    >>> [name for name in passed if passed[name]]
    ['executorch']
    """
    rerun, baseline = cache(float64), cache(unfused or (lambda: eager))

    def output(index: int, mine: Tensor, theirs: Tensor) -> _Output:
        return _Output(
            _with_arithmetic(mine).to(theirs.device),
            _with_arithmetic(theirs),
            lambda: rerun()[index].to_dense().to(theirs.device),
            lambda: baseline()[index].to_dense().to(theirs.device),
            theirs.dtype,
            bool(gradients) and gradients[index],
        )

    pairs = list(zip(actual, eager, strict=True))
    if any(mine.shape != theirs.shape for mine, theirs in pairs):
        return dict.fromkeys(RULES, False)
    typed = all(mine.dtype == theirs.dtype for mine, theirs in pairs)
    outputs = [output(index, *pair) for index, pair in enumerate(pairs) if pair[1].numel()]
    return {name: (typed or name == _ANY_DTYPE) and rule(outputs) for name, rule in RULES.items()}


def _with_arithmetic(x: Tensor) -> Tensor:
    """allclose has no kernel for the narrowest float and complex types."""
    if x.is_floating_point() and x.itemsize == 1:
        return x.to_dense().float()
    return x.to_dense().to(torch.complex64 if x.dtype == torch.complex32 else x.dtype)
