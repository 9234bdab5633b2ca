"""How many hidden faults `check` finds, beside KernelBench's rule and `stress`.

    python benchmarks/check.py [--seeds 3] [--seconds 20] [--match TEXT] [--only faulty|sound]
                               [--gates check,KernelBench,stress] [--verbose]

Every specimen must first pass `assert_accurate` on its example. Exits with 1 if one does not, or
if `check` misses a target. A sound kernel uses all of its seconds, so the whole takes over an hour.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

import accuracy
from accuracy.errors import describe
from accuracy.tables import text_table

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.specimens.hidden import SPECIMENS, Specimen

CAUGHT, MEDIAN_SECONDS = 0.95, 2.0
KERNELBENCH_TRIALS = 5

#: Why it rejects the specimen, given a seed and seconds. Empty if it passes.
Gate = Callable[[Specimen, int, float], str]


def on_the_example(specimen: Specimen, seed: int, seconds: float) -> str:
    fn, kernel, inputs = specimen.build(seed)
    try:
        with warnings.catch_warnings(action="ignore"):  # that eager has the same weakness
            accuracy.assert_accurate(fn, *inputs, backend=kernel)
    except AssertionError as error:
        return str(error).splitlines()[0]
    return ""


def check(specimen: Specimen, seed: int, seconds: float) -> str:
    fn, kernel, inputs = specimen.build(seed)
    result = accuracy.check(fn, *inputs, backend=kernel, seconds=seconds, seed=seed)
    return next(iter(result.objections()), "")


def kernelbench(specimen: Specimen, seed: int, seconds: float) -> str:
    """allclose to eager on five draws of the example, forward only."""
    fn, kernel, _ = specimen.build(seed)
    tolerance = 1e-4 if specimen.dtype == torch.float32 else 1e-2
    for trial in range(KERNELBENCH_TRIALS):
        draw = seed * KERNELBENCH_TRIALS + trial
        with torch.no_grad():
            expected, actual = fn(*specimen.inputs(draw)), kernel(*specimen.inputs(draw))
        if expected.shape != actual.shape or not expected.allclose(actual, tolerance, tolerance):
            return f"not close in trial {trial}"
    return ""


def stress(specimen: Specimen, seed: int, seconds: float) -> str:
    """A bad result where eager's is ok. A refusal is let pass, as `check` lets it."""
    fn, kernel, inputs = specimen.build(seed)
    result = accuracy.stress(fn, *inputs, backends={"it": kernel})
    fair = {row.case for row in result if row.backend == "eager" and row.ok}
    bad = (row for row in result.failures if row.backend == "it" and row.verdict != "error")
    return next((row.case for row in bad if row.case in fair), "")


GATES: dict[str, Gate] = {"check": check, "KernelBench": kernelbench, "stress": stress}
EXAMPLE = "assert_accurate"


@dataclass(frozen=True)
class Run:
    specimen: Specimen
    gate: str
    seed: int
    objection: str
    seconds: float
    #: The gate itself raised, which is a mistake whatever the kernel is.
    raised: bool

    @property
    def is_right(self) -> bool:
        should_reject = self.specimen.fault is not None and self.gate != EXAMPLE
        return not self.raised and bool(self.objection) == should_reject

    def __str__(self) -> str:
        outcome = "raised on" if self.raised else "rejects" if self.objection else "passes"
        which = f"{self.specimen.fault or 'sound'}: {self.specimen.name}, seed {self.seed}"
        return f"{self.gate} {outcome} {which}, {self.seconds:.1f} s. {self.objection[:300]}"


def run(specimen: Specimen, gate: str, seed: int, seconds: float) -> Run:
    start, raised = time.perf_counter(), False
    try:
        objection = GATES.get(gate, on_the_example)(specimen, seed, seconds)
    except Exception as error:
        objection, raised = describe(error), True
    return Run(specimen, gate, seed, objection, time.perf_counter() - start, raised)


def scores(runs: Sequence[Run]) -> tuple[float | None, float | None, float | None]:
    """The shares of faulty and of sound kernels rejected, and the median time to a failure."""
    faulty = [run for run in runs if run.specimen.fault]
    sound = [not run.is_right for run in runs if not run.specimen.fault]
    times = [run.seconds for run in faulty if run.is_right]
    return (
        len(times) / len(faulty) if faulty else None,
        statistics.mean(sound) if sound else None,
        statistics.median(times) if times else None,
    )


def report(runs: Sequence[Run], gates: Sequence[str]) -> bool:
    """Print the scores, and say whether `check` meets its targets."""

    def cells(gate: str, kind: str | None = None) -> list[str]:
        own = [run for run in runs if run.gate == gate and kind in (None, run.specimen.fault)]
        pairs = zip(scores(own), ("{:.1%}", "{:.1%}", "{:.2f} s"), strict=True)
        return ["" if score is None else form.format(score) for score, form in pairs]

    specimens = {run.specimen for run in runs}
    faults = [specimen.fault for specimen in specimens if specimen.fault]
    print(f"\n{len(faults)} faulty and {len(specimens) - len(faults)} sound kernels")
    header = "gate", "faulty rejected", "sound rejected", "median time to a failure"
    print(text_table(header, [(gate, *cells(gate)) for gate in gates]))
    kinds = [
        (k, faults.count(k), *(cells(gate, k)[0] for gate in gates)) for k in sorted({*faults})
    ]
    print(text_table(("shown by", "kernels", *gates), kinds))
    caught, alarms, median = scores([run for run in runs if run.gate == "check"])
    return (caught is None or caught >= CAUGHT) and not alarms and (median or 0) < MEDIAN_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3, help="how many searches each kernel gets")
    parser.add_argument("--seconds", type=float, default=20, help="the time for each search")
    parser.add_argument("--match", default="", help="only the kernels with this in name or kind")
    parser.add_argument("--only", choices=("faulty", "sound"))
    parser.add_argument("--gates", default=",".join(GATES), help="which to score, with commas")
    parser.add_argument("--verbose", action="store_true", help="print every run, not just mistakes")
    options = parser.parse_args()
    gates = list(filter(None, options.gates.split(",")))
    chosen = [
        specimen
        for specimen in SPECIMENS
        if options.match in f"{specimen.fault}: {specimen.name}"
        and options.only in (None, "faulty" if specimen.fault else "sound")
    ]
    if not chosen or options.seeds < 1 or not set(gates) <= set(GATES):
        parser.error(f"no kernel matches, there are no seeds, or a gate is not in {list(GATES)}")
    runs = []
    for specimen in tqdm(chosen, disable=None, leave=False):
        for seed in range(options.seeds):
            for gate in (EXAMPLE, *gates):
                runs.append(last := run(specimen, gate, seed, options.seconds))
                mistake = not last.is_right and (gate in (EXAMPLE, "check") or last.raised)
                if mistake or (options.verbose and gate != EXAMPLE):
                    tqdm.write(str(last))
    met = report(runs, gates)
    return 0 if met and all(run.is_right for run in runs if run.gate == EXAMPLE) else 1


if __name__ == "__main__":
    sys.exit(main())
