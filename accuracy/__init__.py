"""True values with error bounds for PyTorch programs: who is wrong, where and why.

Names load on first use, so importing the package costs nothing.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from accuracy.version import __version__ as __version__

if TYPE_CHECKING:
    from accuracy import floats as floats
    from accuracy import metrics as metrics
    from accuracy.analysis.assertion import assert_accurate as assert_accurate
    from accuracy.analysis.compare import compare as compare
    from accuracy.analysis.diagnose import diagnose as diagnose
    from accuracy.analysis.explain import explain as explain
    from accuracy.analysis.explain.result import Advice as Advice
    from accuracy.analysis.explain.result import Explanation as Explanation
    from accuracy.analysis.explain.result import StepError as StepError
    from accuracy.analysis.quantization import quantization_error as quantization_error
    from accuracy.analysis.shrink import Shrunk as Shrunk
    from accuracy.analysis.shrink import shrink as shrink
    from accuracy.analysis.tolerance import Tolerance as Tolerance
    from accuracy.analysis.tolerance import tolerance as tolerance
    from accuracy.backends.registry import register_backend as register_backend
    from accuracy.causes import CauseName as CauseName
    from accuracy.display.explore import explore as explore
    from accuracy.display.plots import plot as plot
    from accuracy.errors import AccuracyError as AccuracyError
    from accuracy.errors import UnknownValueError as UnknownValueError
    from accuracy.floats.numerics import Numerics as Numerics
    from accuracy.logs import Failure as Failure
    from accuracy.logs import parse_log as parse_log
    from accuracy.logs import read_log as read_log
    from accuracy.logs.results import Failures as Failures
    from accuracy.oracle.limits import limits as limits
    from accuracy.oracle.rules.custom import register_rule as register_rule
    from accuracy.oracle.truth.api import precise as precise
    from accuracy.oracle.truth.result import Precise as Precise
    from accuracy.studies.check import Check as Check
    from accuracy.studies.check import check as check
    from accuracy.studies.diff import Diff as Diff
    from accuracy.studies.diff import diff as diff
    from accuracy.studies.replay import replay as replay
    from accuracy.studies.replay import replay_all as replay_all
    from accuracy.studies.replay.result import Replay as Replay
    from accuracy.studies.replay.result import Replays as Replays
    from accuracy.studies.store import load as load
    from accuracy.studies.store import save as save
    from accuracy.studies.stress.result import Stress as Stress
    from accuracy.studies.stress.run import stress as stress
    from accuracy.studies.survey.cases import Case as Case
    from accuracy.studies.survey.result import Survey as Survey
    from accuracy.studies.survey.run import survey as survey
    from accuracy.studies.sweep.result import Sweep as Sweep
    from accuracy.studies.sweep.run import sweep as sweep
    from accuracy.studies.watch.result import Hazard as Hazard
    from accuracy.studies.watch.result import Watch as Watch
    from accuracy.studies.watch.run import watch as watch
    from accuracy.taps.files import capture as capture
    from accuracy.verdict.modules import ModuleCall as ModuleCall
    from accuracy.verdict.results import Cause as Cause
    from accuracy.verdict.results import Comparison as Comparison
    from accuracy.verdict.results import Measurement as Measurement
    from accuracy.words import Status as Status
    from accuracy.words import Verdict as Verdict

_HOMES = {
    "AccuracyError": "errors",
    "Advice": "analysis.explain.result",
    "Case": "studies.survey.cases",
    "Cause": "verdict.results",
    "CauseName": "causes",
    "Check": "studies.check",
    "Comparison": "verdict.results",
    "Diff": "studies.diff",
    "Explanation": "analysis.explain.result",
    "Failure": "logs",
    "Failures": "logs.results",
    "Hazard": "studies.watch.result",
    "Measurement": "verdict.results",
    "ModuleCall": "verdict.modules",
    "Numerics": "floats.numerics",
    "Precise": "oracle.truth.result",
    "Replay": "studies.replay.result",
    "Replays": "studies.replay.result",
    "Shrunk": "analysis.shrink",
    "Status": "words",
    "StepError": "analysis.explain.result",
    "Stress": "studies.stress.result",
    "Survey": "studies.survey.result",
    "Sweep": "studies.sweep.result",
    "Tolerance": "analysis.tolerance",
    "UnknownValueError": "errors",
    "Verdict": "words",
    "Watch": "studies.watch.result",
    "assert_accurate": "analysis.assertion",
    "capture": "taps.files",
    "check": "studies.check",
    "compare": "analysis.compare",
    "diagnose": "analysis.diagnose",
    "diff": "studies.diff",
    "explain": "analysis.explain",
    "explore": "display.explore",
    "limits": "oracle.limits",
    "load": "studies.store",
    "parse_log": "logs",
    "plot": "display.plots",
    "precise": "oracle.truth.api",
    "quantization_error": "analysis.quantization",
    "read_log": "logs",
    "register_backend": "backends.registry",
    "register_rule": "oracle.rules.custom",
    "replay": "studies.replay",
    "replay_all": "studies.replay",
    "save": "studies.store",
    "shrink": "analysis.shrink",
    "stress": "studies.stress.run",
    "survey": "studies.survey.run",
    "sweep": "studies.sweep.run",
    "tolerance": "analysis.tolerance",
    "watch": "studies.watch.run",
}

__all__ = ["floats", "metrics", *_HOMES]


def _load(module: str) -> Any:
    if module in sys.modules or "torch" not in sys.modules:
        return import_module(module)
    from accuracy.processwide import gradual_underflow

    with gradual_underflow():  # or a subnormal constant would be zero for good
        return import_module(module)


def __getattr__(name: str) -> Any:
    if name in ("floats", "metrics"):
        return _load(f"accuracy.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'accuracy' has no attribute {name!r}")
    return getattr(_load(f"accuracy.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
