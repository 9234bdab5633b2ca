"""The cases of a survey: listing them, and building each one again from its `Place`."""

from __future__ import annotations

import functools
import hashlib
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError, describe
from accuracy.floats import dtype_name
from accuracy.inputs import opinfo
from accuracy.inputs.values import POISONS, VALUES
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.state import names_in
from accuracy.studies.stress.cases import replace_tensors
from accuracy.studies.survey.rows import Place

_EXTREMES = VALUES | POISONS
# Extreme values go into the first sample with this many elements, or else into the largest.
_ENOUGH_ELEMENTS = 16
_DEEPEST = 8


@dataclass(frozen=True, eq=False)
class Case:
    """One call to survey: `fn(*inputs, **kwargs)`. With `grad`, its gradients are judged too.

    >>> Case("exp of ones", torch.exp, (torch.ones(3),))
    Case('exp of ones': float32[3])
    """

    name: str
    fn: Callable[..., Any]
    inputs: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    grad: bool = False

    @property
    def digest(self) -> str:
        return fingerprint((self.fn, self.inputs, self.kwargs, *["grad"] * self.grad))

    def __repr__(self) -> str:
        return f"Case({self.name!r}: {opinfo.describe_call(self.inputs, self.kwargs)})"


def own_cases(given: Any) -> dict[Place, Case]:
    """The user's cases, from `Case`s, tuples of their fields, or `{name: (fn, inputs)}`."""
    usage = "give cases as {name: (fn, inputs)}, or a list of Case(name, fn, inputs, kwargs)"
    if isinstance(given, Mapping):
        given = [(k, *v) if isinstance(v, tuple | list) else v for k, v in given.items()]
    given = [given] if isinstance(given, Case) else () if given is None else given
    if not isinstance(given, Iterable):
        raise AccuracyError(f"cases cannot be a {type(given).__name__}; {usage}")
    found: dict[Place, Case] = {}
    keys = set()
    for entry in given:
        case = Case(*entry) if isinstance(entry, tuple | list) and 3 <= len(entry) <= 4 else entry
        named = isinstance(case, Case) and isinstance(case.name, str) and case.name
        if not (named and callable(case.fn) and isinstance(case.kwargs, Mapping | None)):
            raise AccuracyError(f"entry {len(found)} of cases is not a case; {usage}")
        inputs = tuple(case.inputs) if isinstance(case.inputs, tuple | list) else (case.inputs,)
        case = replace(case, inputs=inputs, kwargs=dict(case.kwargs or {}), grad=bool(case.grad))
        tensors = tensors_of((case.inputs, case.kwargs))
        floats = [t for t in tensors if t.is_floating_point() or t.is_complex()] or tensors
        dtype = dtype_name(floats[0].dtype if floats else torch.get_default_dtype())
        arguments = opinfo.describe_call(case.inputs, case.kwargs)
        place = Place(case.name, dtype, "custom", arguments=arguments)
        if place.key in keys:
            raise AccuracyError(f"two {dtype} cases are named {case.name!r}; rename one")
        keys.add(place.key)
        found[place] = case
    return found


def list_cases(group: Place, device: str, seed: int, most: int | None) -> list[Place]:
    """The cases of one operator, dtype and source, or one entry that says why there are none."""

    def nothing(reason: str) -> list[Place]:
        return (
            [replace(group, verdict="skipped", reason=reason)] if group.source == "sample" else []
        )

    if not opinfo.supports(group.op, group.dtype, device):
        return nothing(f"OpInfo does not list {group.dtype} for this operator on {device}")
    if group.source == "reference" and not opinfo.lookup(group.op).reference_inputs_func:
        return []
    places, failure = [], []
    try:
        samples = _samples(group, device, seed)
        for place in (
            _extremes(group, samples) if group.source == "extreme" else _each(group, samples)
        ):
            places.append(place)
    except Exception as error:
        reason = f"OpInfo failed after building {len(places)} cases: {describe(error)}"
        failure = [replace(group, verdict="error", reason=reason)]
    if most is not None and len(places) > most:
        # The middles of equal stretches: the first and last samples tend to be scalar or empty.
        places = [places[(2 * k + 1) * len(places) // (2 * most)] for k in range(most)]
    return places + failure or nothing("OpInfo has no samples for it")


def _samples(group: Place, device: str, seed: int) -> Iterator[opinfo.Sample]:
    reference = group.source == "reference"
    return opinfo.samples(group.op, group.dtype, device, reference=reference, seed=seed)


def _each(group: Place, samples: Iterable[opinfo.Sample]) -> Iterator[Place]:
    for sample in samples:
        arguments = opinfo.describe_call(sample.inputs, sample.kwargs)
        yield replace(group, sample_index=sample.index, arguments=arguments)


def _extremes(group: Place, samples: Iterable[opinfo.Sample]) -> Iterator[Place]:
    def size(sample: opinfo.Sample) -> int:
        floats = (t for t in tensors_of(sample.inputs) if t.is_floating_point() or t.is_complex())
        return min(max((t.numel() for t in floats), default=0), _ENOUGH_ELEMENTS)

    if chosen := max(samples, key=size, default=None):
        (place,) = _each(group, [chosen])
        for name, change in _EXTREMES.items():
            if replace_tensors((chosen.inputs, dict(chosen.kwargs)), change):
                yield replace(place, variant=name)


class Builder:
    """Builds OpInfo's cases. Samples come only in order, so it keeps its place among them."""

    def __init__(self, device: str, seed: int) -> None:
        self._device, self._seed = device, seed
        self._group: tuple[str, str, str] | None = None
        self._sample: opinfo.Sample | None = None

    def build(self, place: Place) -> Case:
        group, index = (place.op, place.dtype, place.source), place.sample_index
        if index is None:
            raise AccuracyError(f"{place.op} has no {place.dtype} case to run; choose another row")
        sample, self._sample = self._sample, None
        if sample is None or group != self._group or sample.index > index:
            self._group, self._rest = group, _samples(place, self._device, self._seed)
            sample = None
        if sample is None or sample.index < index:
            sample = next((each for each in self._rest if each.index == index), None)
        if sample is None:
            raise AccuracyError(f"this torch has no {place.case} of {place.op}; use the survey's")
        self._sample = sample
        arguments = sample.inputs, dict(sample.kwargs)
        if place.variant:
            arguments = replace_tensors(arguments, _EXTREMES[place.variant]) or arguments
        return Case(f"{place.op}, {place.case}", sample.fn, *arguments)


def fingerprint(value: Any) -> str:
    """A digest of code and data that is the same in every process, as a pickle's is not.

    It covers a function's code, defaults and closure, and a module's state. Of the globals that a
    function names, it covers numbers, text, tensors and the functions of its own module.
    """
    digest = hashlib.sha256()
    for part in _parts(value, _DEEPEST, set()):
        digest.update(part if isinstance(part, bytes) else part.encode(errors="replace"))
    return digest.hexdigest()[:16]


def _globals(function: types.FunctionType) -> Iterator[Any]:
    """A notebook has no file that would show a change in these."""
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in ("torch", "accuracy"):
        return
    for value in map(scope.get, names_in(function.__code__)):
        own = isinstance(value, types.FunctionType) and value.__globals__ is scope
        if own or isinstance(value, str | int | float | complex | Tensor | torch.nn.Module):
            yield value


def _parts(value: Any, depth: int, followed: set[int]) -> Iterator[str | bytes]:
    yield type(value).__name__
    inner: Iterable[Any] = ()
    if isinstance(value, str | bytes | int | float | complex | torch.dtype):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield opinfo.describe_call([value])
        if not (value.is_nested or value.is_quantized or value.is_meta):
            flat = torch.empty(math.prod(value.shape), dtype=value.dtype)
            flat.copy_(value.detach().to_dense().reshape(-1))
            yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, torch.nn.Module):
        layers = [(m.training, type(m).forward, m.extra_repr()) for m in value.modules()]
        inner = (*layers, *value.parameters(), *value.buffers())
    elif isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        inner = (value.__code__, value.__defaults__, value.__kwdefaults__, *cells)
        if id(value) not in followed:
            followed.add(id(value))
            inner = (*inner, *_globals(value))
    elif isinstance(value, types.CodeType):
        inner = (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, types.MethodType):
        inner = (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        inner = (value.func, value.args, value.keywords)
    elif isinstance(value, Mapping | list | tuple):
        inner = value.items() if isinstance(value, Mapping) else value
    else:
        yield str(getattr(value, "__name__", ""))
    for part in inner if depth else ():
        yield from _parts(part, depth - 1, followed)
