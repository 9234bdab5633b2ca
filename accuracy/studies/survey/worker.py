"""What a survey runs in a worker's process."""

from __future__ import annotations

import json
import os
import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch

from accuracy.analysis.compare import compare
from accuracy.backends import devices
from accuracy.backends.prepared import Skipped
from accuracy.backends.running import Backend, run_backend
from accuracy.errors import AccuracyError, describe
from accuracy.inputs import opinfo
from accuracy.internals import tree_flatten
from accuracy.oracle.program import tensors_of
from accuracy.studies.environment import describe_environment, write_flags
from accuracy.studies.outputs import by_output
from accuracy.studies.survey.cases import Builder, Case, list_cases
from accuracy.studies.survey.code import Imports
from accuracy.studies.survey.rows import COUNTS, ERRORS, Place, Row, steady, unmeasured
from accuracy.verdict.results import Measurement
from accuracy.words import WEAKEST_FIRST

_imports = cache(Imports)


def preload(with_opinfo: bool, with_refs: bool) -> None:
    """Do the slow imports before runners are forked, unless one of them could start a GPU."""
    if sys.platform == "linux" and not torch.cuda.device_count():
        with suppress(Exception):  # it recurs in a runner, which reports it
            if with_opinfo:
                opinfo.operators()
            backends = ["refs"] if with_refs else []
            compare(torch.exp, torch.ones(2), backends=backends).to_frame()
    _imports()  # what is loaded from here on may be the user's


@dataclass(eq=False)
class Worker:
    """A survey's settings, and the three things that it asks of a worker."""

    backends: Mapping[str, Backend]
    device: str
    seed: int
    max_samples: int | None
    oracle: Any
    casts: str

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self.device, self.seed)

    @cached_property
    def _environment(self) -> dict[str, Any]:
        places = [torch.device(self.device), *(b.device for b in self.backends.values())]
        gpu = any(place and place.type == "cuda" for place in places)
        return describe_environment(gpu) | {"seed": self.seed}

    def greet(self, patterns: Sequence[str] | None) -> tuple[list[str], dict[str, Any]]:
        """The operators that the patterns select in this process's torch, and its environment."""
        try:
            devices.require_device(torch.device(self.device))
        except Skipped as error:
            raise AccuracyError(f"{error} to the workers; choose another device") from None
        return [] if patterns == [] else opinfo.select(patterns), self._environment

    def list_cases(self, groups: Sequence[Place]) -> list[Place]:
        settings = self.device, self.seed, self.max_samples
        return [place for group in groups for place in list_cases(group, *settings)]

    def measure(
        self, request: tuple[Place, bytes, Sequence[str]]
    ) -> tuple[dict[str, Row], dict[str, Any], list[str]]:
        """The results of some backends on a case, which is pickled if it is the user's own."""
        place, packed, labels = request
        write_flags(self._environment["flags"])  # in case a backend has left one changed
        with warnings.catch_warnings(action="ignore"), opinfo.seeded(self.seed, self.device):
            try:
                case = self.moved(pickle.loads(packed)) if packed else self._builder.build(place)
            except Exception as error:
                results = unmeasured(labels, "error", f"cannot build the case: {describe(error)}")
            else:
                results = self._measure(place, case, labels)
        if torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os.abort()  # after a kernel's fault, every later call in this process would fail
        return results, self._environment, _imports().new_files()

    def moved(self, case: Case) -> Case:
        device = torch.device(self.device)
        if device.type == "cpu":
            return case
        inputs, kwargs = devices.move_tensors((case.inputs, case.kwargs), device)
        fn = devices.move_function(case.fn, device)
        return replace(case, fn=fn, inputs=inputs, kwargs=kwargs)

    def _measure(self, place: Place, case: Case, labels: Sequence[str]) -> dict[str, Row]:
        chosen = {label: self.backends[label] for label in labels}
        options = {"kwargs": case.kwargs, "oracle": self.oracle, "casts": self.casts}
        try:
            result = compare(case.fn, *case.inputs, backends=chosen, grad=case.grad, **options)
            return {label: _figures(measurement) for label, measurement in result.items()}
        except (Exception, SystemExit) as error:
            failure = describe(error)
        eager = run_backend(chosen["eager"], case.fn, case.inputs, case.kwargs)
        if eager.status != "ran":
            if place.source == "extreme":
                return unmeasured(labels, "skipped", f"eager rejects these values: {eager.reason}")
            return unmeasured(labels, eager.status, eager.reason)
        if place.source != "custom" and not tensors_of(eager.output):
            return unmeasured(labels, "skipped", "the operator returns no tensor")
        # The fault is not eager's, and it may lie in the measuring of just one backend.
        if len(labels) > 2:
            apart = {k: self._measure(place, case, ["eager", k])[k] for k in labels[1:]}
        else:
            row = {"verdict": "undecided", "reason": f"it could not be measured: {failure}"}
            apart = {labels[-1]: row}
        return (self._measure(place, case, ["eager"]) if len(labels) > 1 else {}) | apart


def _figures(measurement: Measurement) -> Row:
    row = measurement.to_dict()
    if summary := measurement.summary:
        row |= {name: int(getattr(summary, name)) for name in COUNTS}
        row |= {name: float(getattr(summary, name)) for name in ERRORS}
    if len(measurement.parts) > 1:
        outputs = by_output(measurement)
        row["outputs"] = json.dumps(
            {path: each | {"reason": steady(each["reason"])} for path, each in outputs.items()}
        )
    statuses = {getattr(leaf, "status", None) for leaf in tree_flatten(measurement.precise)[0]}
    row["oracle"] = next((str(status) for status in WEAKEST_FIRST if status in statuses), None)
    if measurement.verdict == "undecided":
        # These would read uninitialised memory, which differs from run to run.
        return {k: v for k, v in row.items() if not k.startswith(("rule_", "versus_"))}
    return row
