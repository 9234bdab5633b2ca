"""The check of one solution against its problem."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accuracy.backends.prepared import Failed
from accuracy.backends.worker import own_worker
from accuracy.studies.check import Check, Elsewhere, check
from accuracy.studies.solutions.files import Building, Solution, loaded_problem, require_solution


@dataclass(frozen=True)
class Conditions:
    """What every solution is checked under."""

    building: Building = field(default_factory=Building)
    #: Other values for constants of the problem's file.
    values: Mapping[str, Any] = field(default_factory=dict)
    #: Seconds to load a solution, and for each call of it.
    timeout: float | None = None
    #: For `check`.
    options: Mapping[str, Any] = field(default_factory=dict)


def check_solution(problem_file: Path, solution_file: Path, conditions: Conditions) -> Check:
    """The solution runs in a new process, and only there. A malformed file raises."""
    require_solution(solution_file)
    building = conditions.building
    with (
        loaded_problem(problem_file, building, conditions.values) as problem,
        tempfile.TemporaryDirectory(prefix="accuracy-", ignore_cleanup_errors=True) as folder,
        own_worker(),
        torch.set_grad_enabled(building.grad),
    ):
        solution = Solution(solution_file.resolve(), problem.arguments, building, folder)
        try:
            result = check(
                problem.model,
                *problem.inputs,
                backend=Elsewhere(solution, conditions.timeout, solution.source),
                seed=building.seed,
                grad=building.grad,
                **conditions.options,
            )
        except (Failed, NotImplementedError) as error:
            result = Check((), obstacles=(f"it cannot be loaded: {error}",))
    return result
