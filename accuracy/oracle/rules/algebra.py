"""`Math`: the vocabulary of rules, built on the primitives of whichever arithmetic is running."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import inf, prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Function,
    Mover,
    NoValue,
    Relation,
    RowFunction,
)
from accuracy.oracle.enclosures.constants import Constant
from accuracy.oracle.rules.values import Complex, Discrete, Operand, Real, Value

if TYPE_CHECKING:
    from accuracy.oracle.program import Step

Dims = int | Sequence[int] | None

#: The meaning of each function for complex arguments, filled in by `rules.complex`.
COMPLEX: dict[Function | str, Callable[..., Value]] = {}


def _method(function: Function) -> Callable[..., Value]:
    return lambda self, *operands: self.apply(function, *operands)


def _or_complex(method: Callable[..., Value]) -> Callable[..., Value]:
    """For functions that are not primitives: complex arguments go to `COMPLEX[name]`."""

    @functools.wraps(method)
    def run(self: Math, operand: Operand) -> Value:
        x = self.lift(operand)
        return COMPLEX[method.__name__](self, x) if isinstance(x, Complex) else method(self, x)

    return run


class Math:
    """Real and complex arithmetic on arrays, with IEEE 754's special values."""

    #: The step being evaluated, for its dtypes and shapes.
    step: Step

    def __init__(self, arithmetic: Arithmetic[Any]) -> None:
        self.arithmetic = arithmetic
        #: What the current step must admit to: "estimated"; "tied" if it broke a tie between
        #: indices; "ambiguous" if its values too could have been others.
        self.caveats: set[str] = set()
        #: Why the current step left some elements unknown.
        self.reason = ""
        #: The places, among the current step's results, of those that nothing reads.
        self.unused: set[int] = set()
        #: How many definitions of operators are being evaluated inside one another.
        self.depth = 0

    def lift(self, x: Operand | Fraction) -> Value:
        """A number, tensor or decision as an exact value."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Constant):
            if x.formula:
                return x.formula(self)
            return self.hull(x * (1 - 2.0**-50), x * (1 + 2.0**-50))
        if isinstance(x, float):
            return Real(self, self.arithmetic.number(x))
        if isinstance(x, int):
            near = self.lift(float(x))
            return near if float(x) == x else near + (x - int(float(x)))
        if isinstance(x, Fraction):
            return self.lift(x.numerator) / x.denominator
        if isinstance(x, complex):
            return Complex(self.lift(x.real), self.lift(x.imag))
        if isinstance(x, Discrete):
            if x.tensor.dtype == torch.bool:
                return self.where(x, 1.0, 0.0)
            return self.forget(self.lift(x.tensor), x.unsure)
        return self._lift_tensor(x.detach().to(self.arithmetic.device))

    def _lift_tensor(self, x: Tensor) -> Value:
        if x.is_complex():
            return Complex(*map(self._lift_tensor, torch.view_as_real(x.resolve_conj()).unbind(-1)))
        if x.dtype == torch.uint64:
            signed = x.view(torch.int64)
            return self._lift_tensor(signed) + (signed < 0) * 2.0**64
        if x.dtype == torch.int64 and ((x > 2**53) | (x < -(2**53))).any():
            return self.lift((x & -(2**32)).double()) + (x & (2**32 - 1)).double()
        return Real(self, self.arithmetic.exact(x if x.is_floating_point() else x.double()))

    def full(self, shape: Sequence[int], x: Operand) -> Value:
        return self.lift(x).expand(*shape)

    def unknown(self, shape: Sequence[int] = ()) -> Value:
        return Real(self, self.arithmetic.unknown(shape))

    def wants(self, slot: int) -> bool:
        """Whether the step returned this result, and something reads it."""
        return slot in self.step.slots and slot not in self.unused

    def no_value(self, predicate: str) -> NoValue:
        """The error for a rule to raise or return, with a reason that names the operator."""
        return NoValue(f"{self.step.name} {predicate}")

    def forget(self, x: Value, mask: Tensor | None, reason: str = "") -> Value:
        """`x`, but unknown where `mask` is set. Give a `reason` if more precision cannot help."""
        if mask is None or (reason and not mask.any()):
            return x
        self.reason = self.reason or reason
        unknown = self.unknown()
        return self.where(mask, Complex(unknown, unknown) if isinstance(x, Complex) else unknown, x)

    def approximate(self, x: Value) -> Tensor:
        """Nearby float64 (complex128) values, for choices that cannot spoil a result."""
        if isinstance(x, Complex):
            return torch.complex(self.approximate(x.real), self.approximate(x.imag))
        return self.arithmetic.approximate(x.real.data)

    def stored(self, x: Value) -> Value:
        """Tell the budget that a sound kernel may round this tensor to the step's dtype."""
        if isinstance(x, Complex):
            return Complex(self.stored(x.real), self.stored(x.imag))
        return Real(self, self.arithmetic.stored(x.real.data, self.step.dtype))

    # Elementwise functions

    def apply(self, function: Function, *operands: Operand) -> Value:
        values = [self.lift(x) for x in operands]
        if any(isinstance(x, Complex) for x in values):
            if function not in COMPLEX:
                raise NoValue(f"{function.name} has no rule for complex arguments")
            return COMPLEX[function](self, *values)
        if function.arb is None:
            self.caveats.add("estimated")
        return Real(self, self.arithmetic.apply(function, *(x.real.data for x in values)))

    square, sqrt = _method(f.SQUARE), _method(f.SQRT)
    exp, expm1, log, log1p = _method(f.EXP), _method(f.EXPM1), _method(f.LOG), _method(f.LOG1P)
    sin, cos, tan, tanh = _method(f.SIN), _method(f.COS), _method(f.TAN), _method(f.TANH)
    asin, acos, atan = _method(f.ASIN), _method(f.ACOS), _method(f.ATAN)
    asinh, acosh, atanh = _method(f.ASINH), _method(f.ACOSH), _method(f.ATANH)
    erf, erfc = _method(f.ERF), _method(f.ERFC)
    floor, ceil, trunc, round = (
        _method(f.FLOOR),
        _method(f.CEIL),
        _method(f.TRUNC),
        _method(f.ROUND),
    )
    maximum, minimum, hull = _method(f.MAXIMUM), _method(f.MINIMUM), _method(f.HULL)

    @functools.cached_property
    def pi(self) -> Value:
        return 4 * self.atan(1.0)

    @_or_complex
    def sinh(self, x: Value) -> Value:
        return (self.expm1(x) - self.expm1(-x)) / 2

    @_or_complex
    def cosh(self, x: Value) -> Value:
        return (self.exp(x) + self.exp(-x)) / 2

    @_or_complex
    def sigmoid(self, x: Value) -> Value:
        return 1 / (1 + self.exp(-x))

    def softplus(self, x: Value) -> Value:
        """log(1 + exp(x)), in a form that neither overflows nor cancels."""
        return self.maximum(x, 0) + self.log1p(self.exp(-abs(x)))

    def pow(self, base: Operand, exponent: Operand) -> Value:
        plain = isinstance(exponent, int | float) and not isinstance(exponent, Constant)
        if plain and exponent in (1, 2):
            return self.square(base) if exponent == 2 else self.lift(base)
        if plain and isinstance(base, Complex) and exponent in range(-64, 65) and exponent != 0:
            whole = int(exponent)  # type: ignore[arg-type]
            if whole < 0:
                return 1 / self.pow(base, -whole)
            half = self.square(self.pow(base, whole // 2))
            return half * base if whole % 2 else half
        return self.apply(f.POW, base, exponent)

    def clamp(self, x: Operand, low: Operand | None, high: Operand | None) -> Value:
        x = self.lift(x) if low is None else self.maximum(x, low)
        return x if high is None else self.minimum(x, high)

    def copysign(self, x: Operand, sign: Operand) -> Value:
        return abs(self.lift(x)) * self.apply(f.SIGN, sign)

    def hypot(self, x: Value, y: Value) -> Value:
        return self.where(self.isinf(x) | self.isinf(y), inf, self.sqrt(x * x + y * y))

    def atan2(self, y: Value, x: Value) -> Value:
        rise, run = abs(y), abs(x)
        # Dividing the smaller by the larger keeps a run near zero from spoiling the bound.
        steep = self.pi / 2 - self.atan(run / rise)
        angle = self.where(rise <= run, self.atan(rise / run), steep)
        angle = self.where(self.isinf(x) & self.isinf(y), self.pi / 4, angle)
        angle = self.where(self.equal(x, 0) & self.equal(y, 0), 0.0, angle)
        return self.copysign(self.where(self.signbit(x), self.pi - angle, angle), y)

    def xlogy(self, x: Value, y: Value) -> Value:
        """x·log(y), which is 0 at x = 0 unless y is NaN."""
        return self.where(self.equal(x, 0) & ~self.isnan(y), 0.0, x * self.log(y))

    # Decisions

    def compare(self, relation: Relation, a: Operand, b: Operand) -> Discrete:
        a, b = self.lift(a), self.lift(b)
        if isinstance(a, Complex) or isinstance(b, Complex):
            return self.compare(relation, a.real, b.real) & self.compare(relation, a.imag, b.imag)
        decision = self.arithmetic.compare(relation, a.real.data, b.real.data)
        return Discrete(decision.tensor, decision.unsure)

    def equal(self, a: Operand, b: Operand) -> Discrete:
        return self.compare("equal", a, b)

    def isnan(self, x: Value) -> Discrete:
        return ~self.compare("ordered", x, x)

    def isinf(self, x: Value) -> Discrete:
        if isinstance(x, Complex):
            return self.isinf(x.real) | self.isinf(x.imag)
        return self.equal(abs(x), inf)

    def isfinite(self, x: Value) -> Discrete:
        return ~(self.isnan(x) | self.isinf(x))

    def signbit(self, x: Value) -> Discrete:
        return self.apply(f.SIGN, x) < 0

    def is_integer(self, x: Value) -> Discrete:
        return self.equal(self.floor(x), x) & ~self.isinf(x)

    def resolve(self, x: Value) -> Discrete:
        """Values that are exactly float64 numbers, as a tensor."""
        decision = self.arithmetic.resolve(x.real.data)
        return Discrete(decision.tensor, decision.unsure)

    def integer(self, x: Value, dtype: torch.dtype = torch.int64) -> Discrete:
        """The cast to an integer or boolean dtype. NaN and values out of range are unknown."""
        if dtype == torch.bool:
            return ~self.equal(x, 0)
        whole, limits = self.resolve(self.trunc(x.real)), torch.iinfo(dtype)
        fits = (whole.tensor >= limits.min) & (whole.tensor < float(limits.max + 1))
        return Discrete(whole.tensor.where(fits, 0).to(dtype), whole.doubt | ~fits)

    def where(self, condition: Discrete | Tensor, a: Operand, b: Operand) -> Value:
        """A choice. Where the condition is undecided, the result encloses both sides."""
        if isinstance(condition, Tensor):
            return self.move(lambda a, b: torch.where(condition, a, b), a, b)
        chosen = self.where(condition.tensor, a, b)
        if condition.unsure is None:
            return chosen
        return self.where(condition.unsure, self.hull(a, b), chosen)

    # Arrays

    def move(self, mover: Mover, *operands: Operand) -> Value:
        """Run a torch function that only copies elements or fills in zeros, whatever the dtype."""
        values = [self.lift(x) for x in operands]
        real = Real(self, self.arithmetic.move(mover, *(x.real.data for x in values)))
        if not any(isinstance(x, Complex) for x in values):
            return real
        return Complex(real, self.move(mover, *(x.imag for x in values)))

    def cat(self, values: Sequence[Operand], dim: int = 0) -> Value:
        return self.move(lambda *parts: torch.cat(parts, dim), *values)

    def stack(self, values: Sequence[Operand], dim: int = 0) -> Value:
        return self.move(lambda *parts: torch.stack(torch.broadcast_tensors(*parts), dim), *values)

    def rows(self, function: RowFunction, x: Value) -> Value:
        """A function of each row. Complex values are taken part by part, as suits sums."""
        if isinstance(x, Complex):
            return Complex(self.rows(function, x.real), self.rows(function, x.imag))
        if function.estimated:
            self.caveats.add("estimated")
        return Real(self, self.arithmetic.rows(function, x.real.data))

    def along(self, function: RowFunction, x: Value, dim: int) -> Value:
        """A function that keeps the length of rows, along any dimension."""
        if x.shape.numel() <= 1:
            return x
        return self.rows(function, x.movedim(dim, -1)).movedim(-1, dim)

    def reduce(
        self, reducer: Callable[[Value], Value], x: Value, dim: Dims, keepdim: bool, empty: float
    ) -> Value:
        """Flatten `dim` (all, if None or empty) into a last one that `reducer` shrinks to 1."""
        dims = reduced_dims(x.ndim, dim)
        kept = [d for d in range(x.ndim) if d not in dims]
        outer, count = [x.shape[d] for d in kept], prod(x.shape[d] for d in dims)
        shape = [1 if d in dims else n for d, n in enumerate(x.shape)] if keepdim else outer
        if x.shape.numel() == 0:
            return self.full(shape, empty)
        flat = x.move(lambda t: t.permute((*kept, *dims)).reshape(*outer, count))
        return reducer(flat).reshape(*shape)

    def sum(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.reduce(functools.partial(self.rows, f.SUM), x, dim, keepdim, 0.0)

    def mean(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.sum(x, dim, keepdim) / prod(x.shape[d] for d in reduced_dims(x.ndim, dim))

    def amax(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.reduce(functools.partial(self.rows, f.MAX), x, dim, keepdim, -inf)

    def amin(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return -self.amax(-x, dim, keepdim)

    def prod(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        def pairwise(row: Value) -> Value:
            while (half := row.shape[-1] // 2) > 0:
                row = self.cat(
                    [row[..., :half] * row[..., half : 2 * half], row[..., 2 * half :]], -1
                )
            return row

        return self.reduce(pairwise, x, dim, keepdim, 1.0)

    def cumsum(self, x: Value, dim: int) -> Value:
        return self.along(f.CUMSUM, x, dim)

    def index_sum(self, x: Value, index: Tensor, size: int) -> Value:
        """`size` sums along the last dimension of `x`, whose entry i goes to sum `index[i]`."""
        order, counts = index.argsort(stable=True), torch.bincount(index, minlength=size)
        starts = counts.cumsum(0) - counts
        padded = x.move(lambda t: torch.nn.functional.pad(t[..., order], (0, 1)))
        # Sums of similar length share a table, so that one long sum does not pad all the rest.
        widths = counts.clamp(min=1).double().log2().ceil().exp2().long()
        parts, places = [self.full((*x.shape[:-1], 0), 0.0)], [counts[:0]]
        for width in widths.unique().tolist():
            members, offsets = (widths == width).nonzero()[:, 0], torch.arange(width)
            table = starts[members, None] + offsets
            table = table.where(offsets < counts[members, None], len(index))
            parts.append(self.sum(padded[..., table], -1))
            places.append(members)
        return self.cat(parts, -1)[..., torch.cat(places).argsort()]

    def matmul(self, a: Operand, b: Operand) -> Value:
        """The product of matrices, or of batches of them that broadcast."""
        a, b = self.lift(a), self.lift(b)
        if isinstance(a, Complex) and isinstance(b, Complex):
            left = self.cat([a.real, a.imag], -1)
            return Complex(
                left @ self.cat([b.real, -b.imag], -2), left @ self.cat([b.imag, b.real], -2)
            )
        if isinstance(a, Complex):
            return Complex(a.real @ b, a.imag @ b)
        if isinstance(b, Complex):
            return Complex(a @ b.real, a @ b.imag)
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if a.shape.numel() == 0 or b.shape.numel() == 0:
            return self.full((*batch, a.shape[-2], b.shape[-1]), 0.0)
        if b.ndim > 2:
            a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
        return Real(self, self.arithmetic.matmul(a.real.data, b.real.data))

    def with_limits(self, result: Value, x: Value, limits: dict[float, float]) -> Value:
        """`result`, with the function's limit wherever `x` is one of the given points."""
        for point, limit in limits.items():
            result = self.where(self.equal(x, point), limit, result)
        return result


def reduced_dims(ndim: int, dim: Dims) -> list[int]:
    """The dimensions that a reduction's `dim` argument names, from 0 and in order."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted({d % ndim for d in dims}) if ndim else []
