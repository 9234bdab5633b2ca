"""Running a program's rules in an arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.program import Program, Ref, Step, collect, last_uses, needed_steps, substitute
from accuracy.oracle.recording.recorder import record_definition
from accuracy.oracle.recording.result import restructure
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, find_rule, has_trait
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import Definition
from accuracy.oracle.rules.values import Complex, Discrete, Value

Result = Value | Discrete
#: Stands in for `run_step`, to watch or change each step.
Around = Callable[[Math, Step, tuple[Any, ...], dict[str, Any]], list[Any]]

_DEEPEST_DEFINITION = 16


@dataclass(frozen=True)
class Outcome:
    """The value of one ref, and what happened on the way to it."""

    value: Result
    #: The first lasting reason for which some elements may be unknown.
    reason: str = ""
    caveats: frozenset[str] = field(default_factory=frozenset)
    #: Nothing at all is known of it.
    void: bool = False


def evaluate(
    program: Program,
    math: Math,
    inputs: Sequence[Tensor] | None = None,
    *,
    targets: Sequence[Ref] | None = None,
    given: Mapping[Ref, Outcome] | None = None,
    around: Around | None = None,
) -> list[Outcome]:
    """The outcome of each target (by default, each output), taking `given` refs as they are.

    An elementwise program takes `inputs` of any common shape, and its values only broadcast to it.
    """
    program.check_unchanged()
    targets = program.outputs if targets is None else targets
    known = dict(given or {})
    leaves = program.leaves | dict(zip(program.inputs, inputs, strict=True) if inputs else ())
    free_shape = inputs is not None and program.is_elementwise

    def fetch(ref: Ref) -> Outcome:
        if ref not in known:
            if ref in program.undefined:
                known[ref] = _void(math, ref, program.undefined[ref], free_shape)
                return known[ref]
            is_constant = free_shape and ref not in program.inputs
            leaf = leaves[ref].reshape(()) if is_constant else leaves[ref]
            device = math.arithmetic.device
            known[ref] = Outcome(Discrete(leaf.to(device)) if ref.is_discrete else math.lift(leaf))
        return known[ref]

    steps = needed_steps(program.steps, targets, known)
    dying = last_uses(steps, targets)
    read = {*targets, *(ref for step in steps for ref in step.operands)}
    device = math.arithmetic.device
    # Rules make their index tensors without naming a device.
    with device if device.type != "cpu" and not math.depth else nullcontext():
        for step in steps:
            math.unused = {
                slot for slot, ref in zip(step.slots, step.outputs, strict=True) if ref not in read
            }
            operands = {ref: fetch(ref) for ref in step.operands}
            outcomes = _outcomes(math, step, operands, around or run_step, free_shape)
            for ref, outcome in zip(step.outputs, outcomes, strict=True):
                known.setdefault(ref, outcome)
            for ref in dying[step]:
                del known[ref]
    return [fetch(ref) for ref in targets]


def _void(math: Math, ref: Ref, reason: str, free_shape: bool) -> Outcome:
    shape = () if free_shape else ref.shape
    if ref.is_discrete:
        zeros = torch.zeros(shape, dtype=ref.dtype, device=math.arithmetic.device)
        return Outcome(Discrete(zeros, torch.ones_like(zeros, dtype=torch.bool)), reason, void=True)
    unknown = math.unknown(shape)
    return Outcome(
        Complex(unknown, unknown) if ref.dtype.is_complex else unknown, reason, void=True
    )


def _outcomes(
    math: Math, step: Step, operands: dict[Ref, Outcome], run: Around, free_shape: bool
) -> list[Outcome]:
    inherited = next((x.reason for x in operands.values() if x.reason), "")
    voids = [x.void for ref, x in operands.items() if ref.shape.numel()]
    if voids and all(voids):
        return [_void(math, ref, inherited, free_shape) for ref in step.outputs]
    earlier = frozenset().union(*(x.caveats for x in operands.values()))
    math.caveats, math.reason = set(), ""
    args, kwargs = substitute((step.args, step.kwargs), Ref, lambda ref: operands[ref].value)
    try:
        results = run(math, step, args, kwargs)
        if not free_shape:
            results = [_shaped(x, ref, step) for x, ref in zip(results, step.outputs, strict=True)]
    except NoValue as error:
        results = [error] * len(step.outputs)
    except AccuracyError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error, f"the rule for {step.name}")
        raise AccuracyError(f"the rule for {step.name} failed ({describe(error)})") from error
    return [
        _void(math, ref, inherited or str(result), free_shape)
        if isinstance(result, NoValue)
        else Outcome(result, inherited or math.reason, earlier | _caveats(math, result))
        for ref, result in zip(step.outputs, results, strict=True)
    ]


def _caveats(math: Math, result: Result) -> set[str]:
    tied = "ambiguous" in math.caveats or ("tied" in math.caveats and isinstance(result, Discrete))
    return (math.caveats - {"ambiguous", "tied"}) | ({"tied"} if tied else set())


def _shaped(result: Any, ref: Ref, step: Step) -> Any:
    if isinstance(result, NoValue) or result.shape == ref.shape:
        return result
    if torch.Tag.dynamic_output_shape in getattr(step.op, "tags", ()):
        return NoValue(f"the true result of {step.name} has another shape than eager's")
    return result.move(lambda t: t.expand(ref.shape))


def run_step(math: Math, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A value, a `Discrete` or a `NoValue` for each output of one step."""
    math.step = step
    found = find_rule(step.op)
    discrete = all(ref.is_discrete for ref in (*step.operands, *step.outputs))
    if discrete and not _is_fill(step) and not (found and found.integers):
        results = _run_discrete(math, step, args, kwargs)
    elif found:
        results = substitute(
            found.run(math, step.op, args, kwargs),
            Definition,
            lambda x: run_definition(math, x.function, x.args, x.kwargs, trusted=True),
        )
    elif definition := internals.decomposition_table.get(step.op):
        results = run_definition(math, definition, args, kwargs)
    else:
        raise NoValue(f"no rule gives the meaning of {step.name}; see accuracy.register_rule")
    return [_typed(math, x, ref) for x, ref in zip(step.select(results), step.outputs, strict=True)]


def _is_fill(step: Step) -> bool:
    return step.pointwise and not step.operands


def _typed(math: Math, result: Any, ref: Ref) -> Any:
    if isinstance(result, NoValue):
        return result
    if not ref.is_discrete:
        value = math.lift(result)
        return Complex(value.real, value.imag) if ref.dtype.is_complex else value.real
    if isinstance(result, Value):
        return math.integer(result, ref.dtype)
    if isinstance(result, Discrete):
        return Discrete(result.tensor.to(ref.dtype), result.unsure, result.choice)
    return Discrete(torch.as_tensor(result, device=math.arithmetic.device).to(ref.dtype))


def _run_discrete(math: Math, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Integer arithmetic is exact, so ATen itself is its meaning."""
    if kwargs.get("device"):
        kwargs = kwargs | {"device": math.arithmetic.device}
    if step.pointwise and step.moves and len(step.operands) == 1:
        return args[0]
    operands: list[Discrete] = collect((args, kwargs), Discrete)

    def call(part: Callable[[Discrete], Tensor]) -> Any:
        plain_args, plain_kwargs = substitute((args, kwargs), Discrete, part)
        return step.op(*plain_args, **plain_kwargs)

    results = call(lambda x: x.tensor)
    doubts = [x.unsure for x in operands if x.unsure is not None]
    if not isinstance(results, Tensor) or not (doubts or step.moves):
        unsure = torch.stack([doubt.any() for doubt in doubts]).any() if doubts else None
        return substitute(results, Tensor, lambda t: Discrete(t, unsure))
    if step.moves and len(operands) == 1:
        keeps_order = has_trait(step, Trait.RESHAPES)
        unsure = call(lambda x: x.doubt) if doubts else None
        return Discrete(results, unsure, operands[0].choice if keeps_order else None)
    spread = (doubt if step.pointwise else doubt.any() for doubt in doubts)
    return Discrete(
        results, torch.stack(torch.broadcast_tensors(*spread)).any(0) if doubts else None
    )


def run_definition(
    math: Math, definition: Callable[..., Any], args: Any, kwargs: Any, *, trusted: bool = False
) -> Any:
    """Evaluate a torch function that states an operator's meaning.

    Its constants are exact if it is `trusted`, and otherwise may be PyTorch's roundings.
    """
    step, operands = math.step, collect((args, kwargs), Value | Discrete)
    if math.depth >= _DEEPEST_DEFINITION:
        raise NoValue(f"the definition of {step.name} uses itself")

    def example(x: Result) -> Tensor:
        return x.tensor if isinstance(x, Discrete) else math.approximate(x)

    try:
        examples, keywords = substitute((args, kwargs), Value | Discrete, example)
        program = record_definition(definition, examples, keywords, step.casts, trusted=trusted)
    except AccuracyError as error:
        raise_if_out_of_memory(error, f"the definition of {step.name}")
        raise NoValue(
            f"no rule gives the meaning of {step.name}, and its definition {error}"
        ) from None
    given = {ref: Outcome(x) for ref, x in zip(program.inputs, operands, strict=True)}
    caveats = math.caveats
    math.depth += 1
    try:
        outcomes = evaluate(program, math, given=given)
    finally:
        math.step, math.caveats, math.depth = step, caveats, math.depth - 1
    for outcome in outcomes:
        ambiguous = "tied" in outcome.caveats and isinstance(outcome.value, Value)
        caveats.update(outcome.caveats, ["ambiguous"] if ambiguous else [])
    math.reason = next((x.reason for x in outcomes if x.reason and not x.void), "")
    return restructure(
        program.result,
        [
            NoValue(f"in {step.name}, {x.reason}" if x.reason else "") if x.void else x.value
            for x in outcomes
        ],
    )
