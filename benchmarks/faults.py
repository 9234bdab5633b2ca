"""How many faulty kernels each pass rule rejects, and how many sound ones.

    python benchmarks/faults.py [--seeds 5] [--match TEXT] [--set NAME] [--no-causes]

Causes are scored with each kernel's steps hidden, as a Triton or CUDA kernel's are. The scores for
its finished output, and with its steps in view, follow. Exits with 1 if `assert_accurate` or the
first of these scores misses a target on the main set, or `assert_accurate` one on the quantizers.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

import accuracy
from accuracy.analysis.compare import run_trial
from accuracy.metrics.pass_rules import RULES
from accuracy.tables import text_table

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.specimens import KERNELS, Kernel
from benchmarks.specimens.parts import opaque

OURS, STRICT = "assert_accurate", "assert_accurate, strict"
CAUGHT, FALSE_ALARMS, RIGHT_CAUSES, WRONG_CAUSES = 0.98, 0.01, 0.90, 0.01
#: Of a quantized result against eager's, as torchao, FlashInfer and DeepGEMM test theirs.
LOOSE_RULES = {
    "SQNR of 12 dB": lambda a, b: b.norm() >= 10 ** (12 / 20) * (a - b).norm(),
    "SQNR of 25 dB": lambda a, b: b.norm() >= 10 ** (25 / 20) * (a - b).norm(),
    "cosine of 0.99": lambda a, b: a @ b >= 0.99 * a.norm() * b.norm(),
    "similarity of 0.999": lambda a, b: 2 * a @ b >= 0.999 * (a @ a + b @ b),
}
SETS = {"main": "Main set", "hard": "Hard set", "quantized": "Quantizers and scaled products"}
HIDDEN, FINISHED, IN_VIEW = WAYS = ("steps hidden", "finished output", "steps in view")


@dataclass(frozen=True)
class Run:
    kernel: Kernel
    passed: dict[str, bool]
    #: The first cause, for each way of passing the kernel that was tried.
    causes: dict[str, str | None]


def first_causes(kernel: Kernel, seed: int, ways: Sequence[str] = WAYS) -> dict[str, str | None]:
    output = kernel.kernel(*kernel.inputs(seed))
    forms = {HIDDEN: opaque(kernel.kernel), FINISHED: output, IN_VIEW: kernel.kernel}
    result = accuracy.compare(kernel.fn, *kernel.inputs(seed), backends={w: forms[w] for w in ways})
    return {way: next((cause.name for cause in result[way].causes), None) for way in ways}


def run(kernel: Kernel, seed: int, causes: bool) -> Run:
    # `assert_accurate` decides like this, but then seeks the causes of a failure for its message.
    trial = run_trial(
        kernel.fn, kernel.inputs(seed), None, {"it": kernel.kernel}, "auto", "auto", kernel.numerics
    )
    passed, measured = trial.passes("it") or trial.is_excused("it"), trial.comparison["it"]
    outcomes = {OURS: passed, STRICT: measured.ok, **measured.rules}
    if kernel.kind == "quantized":
        pairs = list(zip(trial.outputs["it"], trial.outputs["eager"], strict=True))
        for name, rule in LOOSE_RULES.items():
            outcomes[name] = all(rule(a.double().flatten(), b.double().flatten()) for a, b in pairs)
    return Run(kernel, outcomes, first_causes(kernel, seed) if causes and kernel.cause else {})


def rejected(runs: Sequence[Run], rule: str) -> float:
    return sum(not run.passed.get(rule, False) for run in runs) / max(len(runs), 1)


def report(title: str, runs: Sequence[Run], causes: bool) -> bool:
    """Print one set's scores and mistakes, and say whether it meets the targets."""
    faulty = [run for run in runs if run.kernel.cause]
    sound = [run for run in runs if not run.kernel.cause]
    quantized = runs[0].kernel.kind == "quantized"
    counts = [len({run.kernel.name for run in group}) for group in (faulty, sound)]
    print(f"\n{title}: {counts[0]} faulty and {counts[1]} sound kernels, {len(runs)} runs")
    rows = [
        (rule, f"{rejected(faulty, rule):.1%}", f"{rejected(sound, rule):.1%}")
        for rule in (OURS, STRICT, *(LOOSE_RULES if quantized else RULES))
    ]
    print(text_table(("rule", "faulty rejected", "sound rejected"), rows))
    mistakes = [f"missed: {run.kernel.name}" for run in faulty if run.passed[OURS]]
    mistakes += [f"false alarm: {run.kernel.name}" for run in sound if not run.passed[OURS]]
    caught, alarms = (0.97, 0.0) if quantized else (CAUGHT, FALSE_ALARMS)
    met = (not faulty or rejected(faulty, OURS) >= caught) and rejected(sound, OURS) <= alarms
    for way in WAYS if causes and faulty else ():
        misnamed = [run for run in faulty if run.causes[way] not in (None, run.kernel.cause)]
        right = sum(run.causes[way] == run.kernel.cause for run in faulty) / len(faulty)
        wrong = len(misnamed) / len(faulty)
        unnamed = 1 - right - wrong
        print(f"first cause, {way}: {right:.1%} right, {wrong:.1%} wrong, {unnamed:.1%} unnamed")
        mistakes += [
            f"{run.causes[way]} for {run.kernel.cause}, {way}: {run.kernel.name}"
            for run in misnamed
        ]
        if way == HIDDEN and not quantized:
            met = met and right >= RIGHT_CAUSES and wrong <= WRONG_CAUSES
    for mistake, times in Counter(mistakes).items():
        print(f"  {times}× {mistake}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5, help="how many inputs each kernel gets")
    parser.add_argument("--match", default="", help="only the kernels with this in their name")
    parser.add_argument("--set", choices=SETS, help="only the kernels of this set")
    parser.add_argument("--no-causes", dest="causes", action="store_false")
    options = parser.parse_args()
    kernels = [k for k in KERNELS if options.match in k.name and options.set in (None, k.kind)]
    cases = [(kernel, seed) for kernel in kernels for seed in range(options.seeds)]
    if not cases:
        parser.error("no kernel matches, or there are no seeds")
    runs = [run(*case, options.causes) for case in tqdm(cases, disable=None, leave=False)]
    met = True
    for kind, title in SETS.items():
        if chosen := [run for run in runs if run.kernel.kind == kind]:
            met &= report(title, chosen, options.causes) or kind == "hard"
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
