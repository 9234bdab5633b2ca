"""In the second run: the comparisons that a test makes, and the one behind its failure."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import numpy as np
from numpy.testing._private import utils as numpy_testing
from torch import Tensor

from accuracy import internals
from accuracy.analysis.disputes.closeness import Closeness
from accuracy.oracle.program import Ref, collect
from accuracy.oracle.recording.checking import same_values
from accuracy.oracle.recording.script import Operand, Script
from accuracy.pytest_plugin.failures import Line, frames_of, is_users, statement_at
from accuracy.pytest_plugin.messages import FirstFailure

_DIFFERENCES = {"sub", "__sub__", "subtract", "isclose", "dist", "cosine_similarity", "mse_loss"}
_LOOKS = {"item", "__bool__", "__float__", "__int__"}
#: What a test does to a difference to measure it.
_MEASURES = {
    f"aten.{name}"
    for name in """
    abs max amax min mean sum linalg_vector_norm pow sqrt mul div add neg log10 log clamp clamp_min
    maximum where any all lt le gt ge eq logical_or logical_and logical_not logical_xor bitwise_or
    bitwise_and bitwise_not count_nonzero nan_to_num std var median _to_copy rsub
    """.split()
}
#: Of the differences, only so many of the last are kept.
_KEPT = 256


@dataclass(frozen=True, eq=False)
class Compared:
    actual: Operand
    expected: Operand
    #: The user's lines that were running, the outermost first, and the code of each.
    lines: list[Line]
    codes: list[CodeType]
    #: The instruction that each of those lines was at.
    place: tuple[int, ...] = ()
    #: None for a difference that the test measures in its own way.
    closeness: Closeness | None = None
    passed: bool | None = None
    arrays: bool = False

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.actual, self.expected

    def is_beside(self, source: str) -> bool:
        return source.startswith(tuple(os.path.dirname(path) + os.sep for path, _ in self.lines))

    def is_own(self, source: str) -> bool:
        """Whether a line is the test's own, or that of a helper that compares."""
        path, _, line = source.rpartition(":")
        if self.arrays and path and ".numpy(" in linecache.getline(path, int(line)):
            return True
        return any(
            code.co_filename == path and any(x == int(line) for *_, x in code.co_lines())
            for code in self.codes
        )


class Watcher:
    """Sees the assertions of torch and NumPy for the rest of the process."""

    def __init__(self) -> None:
        self.begin(None)
        internals.around_comparisons(self._of_pair)
        compare, allclose = numpy_testing.assert_array_compare, np.allclose

        @functools.wraps(compare)
        def compare_arrays(comparison: Any, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
            outer = sys._getframe(1).f_locals
            atol = outer.get("atol", 1.5 * 10.0 ** -outer.get("decimal", np.inf))
            call = functools.partial(compare, comparison, x, y, *args, **kwargs)
            return self._assert(x, y, outer.get("rtol", 0), atol, call)

        @functools.wraps(allclose)
        def close_arrays(
            a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *more: Any, **kw: Any
        ) -> Any:
            return self._assert(a, b, rtol, atol, lambda: allclose(a, b, rtol, atol, *more, **kw))

        numpy_testing.assert_array_compare, np.allclose = compare_arrays, close_arrays  # type: ignore[assignment]

    def begin(self, script: Script | None, each_line: float = np.inf) -> None:
        """Only the first `each_line` comparisons that pass on a line are kept."""
        self.script, self._each_line, self._busy = script, each_line, False
        self.assertions: list[Compared] = []
        self._counts: Counter[tuple[Line, ...]] = Counter()
        self._differences: deque[tuple[Ref, Compared]] = deque(maxlen=_KEPT)
        self._looks: deque[tuple[Ref, list[Line]]] = deque(maxlen=_KEPT)

    def _of_pair(self, pair: Any, compare: Callable[[], None]) -> None:
        self._assert(pair.actual, pair.expected, pair.rtol, pair.atol, compare)

    def _comparison(self, a: Any, b: Any) -> Compared | None:
        assert self.script is not None
        actual, expected = self.script.operand(a), self.script.operand(b)
        if actual is None or expected is None or not actual.value.numel():
            return None
        arrays = isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
        return Compared(actual, expected, *_stack(), arrays=arrays)

    def _assert(self, a: Any, b: Any, rtol: Any, atol: Any, call: Callable[[], Any]) -> Any:
        if self.script is None or self._busy or np.ndim(rtol) or np.ndim(atol):
            return call()
        self._busy, passed, found = True, False, None
        try:
            found = self._comparison(a, b)
            result = call()
            passed = result is None or bool(result)
            return result
        finally:
            self._busy = False
            if found:
                self.script.take_back(found.actual, found.expected)
                self._counts[place := tuple(found.lines)] += passed
                if not passed or self._counts[place] <= self._each_line:
                    closeness = Closeness(float(rtol), float(atol))
                    self.assertions.append(replace(found, closeness=closeness, passed=passed))

    def around(self, name: str, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        """Each torch function that the test calls."""
        if self._busy or self.script is None:
            return call()
        if name in ("allclose", "equal"):
            exact = name == "equal"
            given: dict[str, Any] = {"rtol": 0 if exact else 1e-5, "atol": 0 if exact else 1e-8}
            given |= dict(zip(("input", "other", "rtol", "atol"), args, strict=False)) | kwargs
            return self._assert(given["input"], given["other"], given["rtol"], given["atol"], call)
        result = call()
        if name in _LOOKS and (seen := self.script.operand(args[0])):
            self._looks.append((seen.ref, _stack()[0]))
        if name in _DIFFERENCES and len(pair := collect(args[:2], Tensor)) == 2:
            alike = pair[0].shape == pair[1].shape and all(x.is_floating_point() for x in pair)
            if (
                alike
                and (found := self._comparison(*pair))
                and (made := self.script.operand(result))
            ):
                self._differences.append((made.ref, found))
        return result

    def behind(self, error: BaseException) -> Compared | None:
        """The comparison that an error is about."""
        frames = [pair for pair in frames_of(error) if is_users(pair[0])]
        for frame, line in reversed(frames):
            statement = statement_at(frame, line)
            span = (
                range(statement.lineno, (statement.end_lineno or line) + 1) if statement else [line]
            )
            here = {(frame.f_code.co_filename, x) for x in span}
            # Those of the statement's last run come last.
            failed = _last_run(self.assertions, here, lambda x: x.lines)
            if found := next((x for x in failed[::-1] if not x.passed), None):
                return found
            looks = [ref for ref, _ in _last_run(self._looks, here, lambda x: x[1])]
            names = [x for x in ast.walk(statement) if isinstance(x, ast.Name)] if statement else []
            names.sort(key=lambda node: (node.lineno, node.col_offset))
            values = [frame.f_locals.get(node.id) for node in names]
            last = self.assertions[-1] if self.assertions else None
            if last and not last.passed and any(x is False or x is np.False_ for x in values):
                return last
            if found := self._difference(looks, values):
                return found
        return None

    def _difference(self, looks: Sequence[Ref], values: Sequence[Any]) -> Compared | None:
        """The one that the first of these numbers measures. In a loop, the last such."""
        assert self.script is not None
        items = [self.script.items[id(x)][1].ref for x in values if id(x) in self.script.items]
        makers = {ref: step for step in self.script.steps for ref in step.outputs}
        differences = dict(self._differences)

        def measured(ref: Ref) -> Iterator[Compared]:
            wanted, seen = deque([ref]), {ref}
            while wanted:
                ref = wanted.popleft()
                if ref in differences:
                    yield differences[ref]
                elif (step := makers.get(ref)) and (step.moves or step.name in _MEASURES):
                    wanted += (x for x in step.operands if x not in seen)
                    seen.update(step.operands)

        found = [x for ref in (*items, *looks) if (x := next(measured(ref), None))]
        return [x for x in found if x.place == found[0].place][-1] if found else None

    def named(self, error: BaseException, operand: Operand, pattern: re.Pattern[str]) -> bool:
        """Whether a variable with such a name held the operand where an error was raised."""
        return any(
            pattern.search(name) and type(x) is Tensor and _same(x.detach(), operand.value.cpu())
            for frame, _ in frames_of(error)
            if is_users(frame)
            for name, x in frame.f_locals.items()
        )

    def like(self, failed: FirstFailure) -> Iterator[tuple[Compared, tuple[Tensor, Tensor], int]]:
        """The assertions at a first run's line, with its operands and how many are the same."""
        for found in self.assertions:
            for pair in failed.pairs if set(found.lines) & set(failed.lines) else ():
                mine = found.actual.value, found.expected.value
                if [x.shape for x in mine] == [x.shape for x in pair]:
                    yield found, pair, sum(map(_same, mine, pair))


def _same(mine: Tensor, first: Tensor) -> bool:
    return same_values(mine.cpu().to(first.dtype), first)


def _stack() -> tuple[list[Line], list[CodeType], tuple[int, ...]]:
    frames = [pair for pair in traceback.walk_stack(None) if is_users(pair[0])][::-1]
    lines = [(x.f_code.co_filename, line) for x, line in frames]
    return lines, [x.f_code for x, _ in frames], tuple(x.f_lasti for x, _ in frames)


def _last_run(events: Any, here: set[Line], lines: Callable[[Any], list[Line]]) -> list[Any]:
    """The last events, back to one that happened elsewhere."""
    found: list[Any] = []
    for event in reversed(events):
        if here.isdisjoint(lines(event)):
            break
        found.append(event)
    return found[::-1]
