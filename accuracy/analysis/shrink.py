"""Smaller inputs on which a backend still fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from accuracy.analysis.assertion import one_backend
from accuracy.analysis.compare import run_trial
from accuracy.analysis.scripts import write_script
from accuracy.analysis.trial import Trial
from accuracy.errors import AccuracyError
from accuracy.internals import tree_flatten, tree_unflatten
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.recording.isolation import copy_inputs
from accuracy.tables import Shown, Table, printable
from accuracy.verdict.results import Measurement
from accuracy.verdict.ruling import overall
from accuracy.words import FAULTY

#: Dimensions that are cut together: the place of a tensor among the arguments, and its dimension.
Axes = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Shrunk(Shown):
    """The smallest failing inputs that were found, and a script that shows the failure."""

    inputs: tuple[Any, ...]
    script: str
    #: The backend on these inputs.
    measurement: Measurement
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: The shapes of the tensors that were given.
    original_shapes: tuple[tuple[int, ...], ...] = ()
    #: How many smaller inputs were tried.
    trials: int = 0

    def _rows(self) -> list[tuple[object, ...]]:
        pairs = zip(self.original_shapes, tensors_of((self.inputs, self.kwargs)), strict=True)
        return [(place, before, tuple(x.shape)) for place, (before, x) in enumerate(pairs)]

    def _title(self) -> str:
        label = printable(self.measurement.backend)
        return f"{label} is still {self.measurement.verdict}; see .script"

    def _blocks(self) -> Iterable[str | Table]:
        yield Table(("input", "given", "shrunk"), self._rows(), self._title())


@takes_arrays
def shrink(
    fn: Callable[..., Any],
    *inputs: Any,
    backend: Any = "eager",
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
    max_trials: int = 200,
) -> Shrunk:
    """Cut the inputs down for as long as the backend stays `inaccurate` or `wrong` on them.

    Values are never changed, and strides are kept where the failure needs them. Each of at most
    `max_trials` trials runs the backend, and so compiles it if it is a compiler.

    >>> x = torch.linspace(0, 100, 1000)
    >>> small = shrink(torch.nn.functional.softplus, x, backend=lambda x: x.exp().log1p())
    >>> small.inputs[0].shape, small.measurement.causes[0].name
    (torch.Size([1]), 'early_overflow')
    """
    chosen = one_backend(backend)
    if not chosen.can_rerun:
        raise AccuracyError("a finished output cannot be run on smaller inputs; pass a callable")
    if not isinstance(max_trials, int) or max_trials < 0:
        raise AccuracyError(f"max_trials must be a whole number of at least 0, not {max_trials!r}")

    def attempt(arguments: tuple[Sequence[Any], Any]) -> Trial:
        trial = run_trial(fn, *arguments, {chosen.label: chosen}, oracle, casts, numerics)
        trial.judge([chosen.label])
        return trial

    best = attempt((inputs, kwargs))
    if (symptom := _symptom(best, chosen.label)) is None:
        measured = best.comparison[chosen.label]
        reason = f" ({measured.reason})" if measured.reason else ""
        raise AccuracyError(
            f"there is nothing to shrink: the verdict on {chosen.label} is {measured.verdict}"
            f"{reason}; give inputs on which it is inaccurate or wrong"
        )

    def worst_index(trial: Trial) -> tuple[int, ...]:
        rulings = trial.rulings.get(chosen.label, ())
        return next((v.index for v in rulings if not v.ok and v.index), ())

    def fails(arguments: tuple[Sequence[Any], Any]) -> tuple[int, ...] | None:
        nonlocal best
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # A variance of too few values is no example, and a replay would print the warning.
            warnings.filterwarnings("error", ".*degrees of freedom")
            trial = attempt(arguments)
        if _symptom(trial, chosen.label) != symptom:
            return None
        best = trial
        return worst_index(trial)

    given, is_elementwise = (inputs, dict(kwargs or {})), best.program.is_elementwise
    search = Shrinking(fails, given, worst_index(best), is_elementwise, max_trials)
    search.run()
    small, keywords = copy_inputs(tree_unflatten(search.leaves, search.spec))
    measured = best.comparison[chosen.label]
    return Shrunk(
        small,
        write_script(fn, small, keywords, chosen, best, measured),
        measured,
        keywords,
        tuple(tuple(x.shape) for x in tensors_of((inputs, kwargs))),
        search.trials,
    )


def _symptom(trial: Trial, label: str) -> str | None:
    """The kind of failure. Smaller inputs must keep it, or they would show another fault."""
    if label not in trial.rulings:
        return "outputs" if trial.runs[label].status == "ran" else None
    if overall(trial.rulings[label]).verdict not in FAULTY:
        return None
    tests = {ruling.test for ruling in trial.rulings[label]}
    return next((test for test in ("shape", "dtype", "special") if test in tests), "values")


class Shrinking:
    """`fails` gives the index of the worst element if some arguments still fail, and else None. It
    raises `AccuracyError` for arguments that are not valid."""

    def __init__(
        self,
        fails: Callable[[Any], tuple[int, ...] | None],
        arguments: Any,
        worst: tuple[int, ...],
        is_elementwise: bool,
        limit: int,
    ) -> None:
        self.fails, self.worst, self.is_elementwise = fails, worst, is_elementwise
        self.limit, self.trials = limit, 0
        self.leaves, self.spec = tree_flatten(arguments)
        self.tried: set[Any] = set()

    def run(self) -> None:
        self.keep(self.compacted())
        self.keep_worst_element()
        while self.trials < self.limit and any(map(self.cut, self.axes())):
            pass
        self.keep(self.compacted())

    def tensors(self) -> dict[int, Tensor]:
        leaves = enumerate(self.leaves)
        return {i: x for i, x in leaves if isinstance(x, Tensor) and x.layout == torch.strided}

    def keep(self, changes: Mapping[int, Tensor]) -> bool | None:
        """Adopt the changes if the failure stays. None: `fn` does not take such inputs."""
        if not changes or self.trials >= self.limit:
            return False
        leaves = [changes.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        try:
            worst = self.fails(tree_unflatten(leaves, self.spec))
        except AccuracyError:
            return None
        self.trials += 1
        if worst is not None:
            self.leaves, self.worst = leaves, worst
        return worst is not None

    def compacted(self) -> dict[int, Tensor]:
        return {
            place: x.clone(memory_format=torch.contiguous_format)
            for place, x in self.tensors().items()
            if not x.is_contiguous() or x.storage_offset()
        }

    def keep_worst_element(self) -> None:
        if self.is_elementwise and self.worst:
            window = tuple(slice(i, i + 1) for i in self.worst)
            self.keep({place: x[window].clone() for place, x in self.tensors().items()})

    def axes(self) -> Iterator[Axes]:
        """Dimensions of one length may have to agree, so try them together, and then apart."""
        by_length: dict[int, list[tuple[int, int]]] = {}
        for place, x in self.tensors().items():
            for dim, length in enumerate(x.shape):
                by_length.setdefault(length, []).append((place, dim - x.ndim))
        for length, axes in sorted(by_length.items(), reverse=True):
            aligned = (tuple(a for a in axes if a[1] == dim) for dim in {dim for _, dim in axes})
            few = (*combinations(axes[:6], 1), *combinations(axes[:6], 2))
            yield from dict.fromkeys((tuple(axes), *aligned, *few)) if length > 1 else ()

    def cut(self, axes: Axes) -> bool:
        """Cut these dimensions for as long as that works."""
        was_cut = False
        while self.cut_once(axes):
            was_cut = True
        return was_cut

    def cut_once(self, axes: Axes) -> bool:
        length = self.leaves[axes[0][0]].shape[axes[0][1]]
        refusals = 0
        for start, size in _windows(length, self.worst):
            changes: dict[int, Tensor] = {}
            for place, dim in axes:
                changes[place] = changes.get(place, self.leaves[place]).narrow(dim, start, size)
            key = (axes, start, size, *(x.shape for x in self.tensors().values()))
            if key in self.tried:
                continue
            self.tried.add(key)
            kept = self.keep(changes)
            refusals += kept is None
            if kept or refusals == 3:
                return bool(kept)
        return False


def _windows(length: int, worst: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The start and size of each part worth keeping, smallest first."""
    if length <= 1:
        return
    yield from ((index, 1) for index in worst if index < length)
    dropped = (length + 1) // 2
    for _ in range(3 if length > 16 else length):
        yield 0, length - dropped
        yield dropped, length - dropped
        if dropped == 1:
            break
        dropped = (dropped + 1) // 2
