"""Which problem each file in a folder of solutions is for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from accuracy.errors import AccuracyError
from accuracy.studies.solutions.files import mentions_a_solution

#: How KernelBench's own scripts name what they generate.
_GENERATED = re.compile(r"level_?(?P<level>\d+)_problem_?(?P<number>\d+)")
_LEVEL = re.compile(r"level_?(\d+)")


@dataclass(frozen=True)
class Pair:
    """`problems` are those that the solution's name fits, of which there should be one."""

    solution: Path
    problems: tuple[Path, ...]


def python_files(place: Path) -> list[Path]:
    """In a folder and below it, with numbers in their order. Hidden ones are not the user's."""
    if not place.is_dir():
        return [place]
    files = (
        file
        for file in place.rglob("*.[pP][yY]")
        if not any(part.startswith((".", "__")) for part in file.relative_to(place).parts)
    )
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def pairs_in(problems: Path, solutions: Path) -> tuple[list[Pair], list[str]]:
    """The pairs, and notes of what is in none. One problem's file takes every solution."""
    given, pairs, helpers = python_files(problems), [], []
    if not given:
        raise AccuracyError(f"{problems} holds no .py file; give the folder of the problems")
    own = {file.resolve() for file in given}
    for file in python_files(solutions):
        named = _problems_of(file, solutions, given, problems) if problems.is_dir() else []
        if mentions_a_solution(file) or (named and file.resolve() not in own):
            pairs.append(Pair(file, tuple(named) if problems.is_dir() else (problems,)))
        elif file.resolve() not in own:
            helpers.append(file)
    if not any(pair.problems and mentions_a_solution(pair.solution) for pair in pairs):
        raise AccuracyError(
            f"{solutions} holds no file that defines ModelNew and is named after a problem in "
            f"{problems}; give the problems first, and name each solution as its problem is named"
        )
    solved = {file for pair in pairs for file in pair.problems}
    unsolved = [file for file in given if file not in solved and not mentions_a_solution(file)]
    notes = {"no solution": unsolved, "not checked, as it has no ModelNew": helpers}
    return pairs, [f"{what}: {_few(files)}" for what, files in notes.items() if files]


def _few(files: Sequence[Path]) -> str:
    more = f" and {len(files) - 3:,} more" * (len(files) > 3)
    return ", ".join(file.name for file in files[:3]) + more


def _problems_of(file: Path, root: Path, problems: Sequence[Path], home: Path) -> list[Path]:
    """By the first rule that any problem fits."""
    path, generated = file.relative_to(root), _GENERATED.match(file.stem)

    def is_numbered(problem: Path) -> bool:
        level = _LEVEL.fullmatch(problem.resolve().parent.name)
        return (
            generated is not None
            and problem.stem.partition("_")[0] == generated["number"]
            and (level is None or level[1] == generated["level"])
        )

    def begins_it(problem: Path) -> bool:
        return re.match(rf"{re.escape(problem.stem.rstrip('_'))}[\W_]", file.stem) is not None

    longest = max((len(problem.stem) for problem in problems if begins_it(problem)), default=0)
    rules: list[Callable[[Path], bool]] = [
        lambda problem: problem.relative_to(home) == path,
        lambda problem: problem.stem == file.stem,
        is_numbered,
        lambda problem: problem.stem == path.parent.name,
        lambda problem: begins_it(problem) and len(problem.stem) == longest,
    ]
    return next(filter(None, (list(filter(rule, problems)) for rule in rules)), [])
