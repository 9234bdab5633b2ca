"""The rule table, and how a step's arguments reach a rule.

A rule takes a `Math` and then the operator's arguments in the order of its schema, with defaults
filled in. Those after its last positional parameter come by the schema's names, and it takes the
ones that it has no use for as `**_`. Its annotations say what it wants:

- `Value` (also in a list, or with `| None`): tensors and numbers alike, as exact values;
- `Operand`: tensors as values, but Python numbers as they are;
- `Discrete`: integers or booleans, with their doubts;
- `Tensor`: a plain tensor, such as indices. The result is unknown if any element is in doubt;
- anything else: the argument as recorded.

It returns a value, a `Discrete`, an exact tensor or a number for each result of the operator,
and the evaluator broadcasts and converts these to the recorded shape and dtype. It may return a
`Definition` or a `NoValue` for one result, or raise the latter for all. Python floats must never
meet in a rule: write `math.lift(a) * b`, because `a * b` would round.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from accuracy import internals
from accuracy.oracle.program import Ref, Step, collect, substitute
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Discrete, Real, Value

if TYPE_CHECKING:
    from accuracy.oracle.rules.axes import Axes

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

#: From a step, and the shapes of its refs in one part of it, to a number of elements.
Holding = Callable[[Step, Mapping[Ref, torch.Size]], int]

# Arguments that never change a true value. A rule that wants one names it.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out_dtype"}


@dataclass(frozen=True)
class Definition:
    """A result that a rule states as a call of a torch function, whose constants are exact."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    #: Each result element depends on the matching operand elements, whatever their shapes.
    pointwise: bool = False
    traits: Trait = Trait.NONE
    #: For an operator that a user has defined: the traits that a step takes from the definition.
    inherits: Callable[[Step], Trait] | None = None
    #: It also runs on integers alone, which ATen otherwise computes, so that ties are seen.
    integers: bool = False
    #: It takes its arguments as the caller wrote them.
    verbatim: bool = False
    #: The function's limits in its first argument, where its formula gives NaN.
    limits: Mapping[float, float] = field(default_factory=dict)
    #: The family of PyTorch's precision switches that governs it, where that is not "matmul".
    switched_by: str = ""
    #: How a step can be cut; see `axes.py`. A pointwise rule needs none, and others stay whole.
    axes: Axes | None = None
    #: For a step that sums up its rows at the end: steps that give its outputs, and can be cut.
    split: Callable[[Step], Sequence[Step]] | None = None
    #: The elements of its largest inner tensor, if that may outgrow its operands and results.
    holds: Holding | None = None
    #: The same, if it goes through that tensor block by block where no graph is kept for Arb.
    streams: Holding | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def _positional_count(self) -> float:
        code = inspect.getfullargspec(self.function)
        return inf if code.varargs else len(code.args) - 1

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            self.signature.bind(None, *args, **kwargs)
        except TypeError:
            return False
        return True

    def run(self, math: Math, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.verbatim:
            return self.function(math, *args, **kwargs)
        if isinstance(op, internals.OpOverload):
            args, kwargs = self._with_defaults(op, args, kwargs)
        bound = self.signature.bind(math, *args, **kwargs)
        for name, argument in list(bound.arguments.items())[1:]:
            wanted = str(self.signature.parameters[name].annotation)
            bound.arguments[name] = _convert(math, argument, wanted)
        result = self.function(*bound.args, **bound.kwargs)
        return math.with_limits(result, bound.args[1], dict(self.limits)) if self.limits else result

    def _with_defaults(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional: list[Any] = []
        named = {}
        for place, parameter in enumerate(internals.schema(op).arguments):
            value = (
                args[place]
                if place < len(args)
                else kwargs.get(parameter.name, parameter.default_value)
            )
            if parameter.name in _IGNORED and parameter.name not in self.signature.parameters:
                continue
            if parameter.kwarg_only or len(positional) >= self._positional_count:
                named[parameter.name] = value
            else:
                positional.append(value)
        return tuple(positional), named


def _convert(math: Math, argument: Any, wanted: str) -> Any:
    if "Operand" in wanted:
        return substitute(argument, Discrete, math.lift)
    if "Value" in wanted:
        return substitute(argument, Discrete | int | float | complex, math.lift)
    if "Discrete" in wanted:
        return substitute(argument, Value, lambda x: ~math.equal(x, 0))
    if "Tensor" in wanted:
        return substitute(argument, Value | Discrete, functools.partial(exact_tensor, math))
    return argument


def exact_tensor(math: Math, x: Value | Discrete) -> Tensor:
    return (math.resolve(x) if isinstance(x, Value) else x).decided()


#: Keys are ATen overloads, packets (for all their overloads), or torch functions to record whole.
RULES: dict[Any, Rule] = {}


def rule(*ops: Any, **options: Any) -> Callable[[F], F]:
    """Give operators their meaning.

    Name a torch function, such as `torch.special.ndtr`, where ATen would take it apart before
    the recorder saw it. Such a rule has that function's signature.
    """

    def register(function: F) -> F:
        for op in ops:
            if op in RULES:
                raise ValueError(f"{op} has two rules")
            RULES[op] = Rule(function, **options)
        return function

    return register


pointwise = functools.partial(rule, pointwise=True)


def fusible(function: F) -> F:
    """A piece of rules that an arithmetic may do in one go, under this name in its `fused`.

    The function stays the meaning, and serves wherever the arithmetic has no such entry or the
    entry returns None.
    """

    @functools.wraps(function)
    def run(math: Math, *arguments: Any) -> Any:
        fused = math.arithmetic.fused.get(function.__name__)
        values = collect(arguments, Value)
        if fused and all(x.shape.numel() and not isinstance(x, Complex) for x in values):
            results = fused(math.arithmetic, *substitute(arguments, Real, lambda x: x.data))
            if results is not None:
                return [None if x is None else Real(math, x) for x in results]
        return function(math, *arguments)

    return cast(F, run)


def formulas(table: Mapping[Any, Callable[..., Any]], traits: Trait = Trait.NONE) -> None:
    """Elementwise rules that take all their arguments as values."""
    for op, formula in table.items():

        def of_values(math: Math, *operands: Value, formula: Any = formula) -> Any:
            return formula(math, *operands)

        pointwise(op, traits=traits)(of_values)


def existing(namespace: Any, *names: str) -> list[Any]:
    """Those of the named operators that this version of torch has."""
    return [getattr(namespace, name) for name in names if hasattr(namespace, name)]
