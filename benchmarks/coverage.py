"""How much of OpInfo gets a precise result, and whether each rule agrees with eager in float64.

    python benchmarks/coverage.py [PATTERN ...] [--dtype complex64] [--gradients] [--samples 5]

Exits with status 1 on an unexplained disagreement, or if a whole float32 run misses the targets.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any

if __name__ == "coverage":  # numba looks for coverage.py's package, and this folder may come first
    raise ImportError("this is a benchmark, not the coverage package")

import torch

from accuracy import AccuracyError, Precise
from accuracy.inputs import opinfo
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.truth.api import settle

STATUSES = ("bounded", "estimated", "unknown", "excluded")
TARGETS = {"precise": 0.9, "bounded": 0.8}
#: Of a tensor's largest value. Far above float64's roundings, and far below a wrong meaning.
TOLERANCE = 1e-8

#: Where eager in float64 is not the true value, and why.
EXPLAINED = {
    "special.bessel_[jy][01]": "PyTorch's float64 kernel loses half its digits for 5 < |x| < 25",
    "special.airy_ai": "PyTorch's float64 kernel loses half its digits for x < -2",
    "nn.functional.hardsigmoid": "PyTorch's float64 gradient uses float32's 1/6",
    "log[ac]*exp": "PyTorch's complex logarithm here is on another branch, by a multiple of 2πi",
    "bfloat16": "a cast changes no true value",
    "*half": "a cast changes no true value",
    "nextafter": "the next float depends on the format, so float64 computes another function",
    "as_strided.partial_views": "it reads memory outside its view, which a float64 copy lacks",
}


@dataclass(frozen=True)
class Entry:
    """An OpInfo entry's weakest status over its samples, and its first disagreement."""

    name: str
    status: str = "bounded"
    reason: str = ""
    samples: int = 0
    disagreement: str = ""
    seconds: float = 0.0

    @property
    def explanation(self) -> str:
        return next((why for key, why in EXPLAINED.items() if fnmatch(self.name, key)), "")


def disagreement(precise: Precise, eager: Precise) -> str:
    """The worst element at which eager's float64 result is not the precise one, if any."""
    if precise.shape != eager.shape:
        return f"shapes {tuple(precise.shape)} and {tuple(eager.shape)}"
    ours, theirs = precise.value, eager.value.to(precise.value.device)
    if ours.is_floating_point() or ours.is_complex():
        scale = ours.abs().nan_to_num(0, 0).max() if ours.numel() else 0
        close = (ours - theirs).abs() <= precise.radius + TOLERANCE * scale + 1e-12
        same = close | (ours == theirs) | (ours.isnan() & theirs.isnan())
    else:
        same = precise.accepts(theirs)
    wrong = (~same & precise.known).flatten().nonzero()
    if not len(wrong):
        return ""
    first = int(wrong[0])
    return f"true {ours.flatten()[first].item()!r}, eager {theirs.flatten()[first].item()!r}"


def with_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of a weighted sum of fn's outputs, for each input that requires one."""

    def gradients(*args: Any, **kwargs: Any) -> Any:
        wanted = [x for x in tensors_of((args, kwargs)) if x.requires_grad]
        outputs = [y for y in tensors_of(fn(*args, **kwargs)) if y.requires_grad]
        weights = [(torch.arange(y.numel()) % 5 - 1).reshape(y.shape).to(y.dtype) for y in outputs]
        return torch.autograd.grad(outputs, wanted, weights, allow_unused=True)

    return gradients


def chosen(name: str, dtype: str, gradients: bool, limit: int | None) -> Iterator[opinfo.Sample]:
    samples = list(opinfo.samples(name, dtype, requires_grad=gradients))
    if limit is not None and len(samples) > limit:
        samples = random.Random(name).sample(samples, limit)
    return (replace(x, fn=with_gradients(x.fn)) if gradients else x for x in samples)


def check(
    name: str, dtype: str = "float32", *, gradients: bool = False, limit: int | None = None
) -> Entry:
    entry, start = Entry(name), time.process_time()
    for sample in chosen(name, dtype, gradients, limit):
        try:
            program = record(sample.fn, sample.inputs, sample.kwargs)
        except AccuracyError as error:
            if not gradients and entry.status != "excluded":
                entry = replace(entry, status="unknown", reason=str(error))
            continue
        results = settle(program)
        entry = replace(entry, samples=entry.samples + 1)
        for result in results:
            unrepeatable = any(word in result.reason for word in ("is random", "uninitialised"))
            status = "excluded" if unrepeatable else result.status
            if STATUSES.index(status) > STATUSES.index(entry.status):
                entry = replace(entry, status=status, reason=result.reason)
        if entry.disagreement or entry.status == "excluded":
            continue
        found = filter(None, map(disagreement, results, settle(program, "float64")))
        if first := next(found, ""):
            call = opinfo.describe_call(sample.inputs, sample.kwargs)
            entry = replace(entry, disagreement=f"sample {sample.index} ({call}): {first}")
    return replace(entry, seconds=time.process_time() - start)


def names(patterns: list[str] | None, dtype: str, gradients: bool = False) -> list[str]:
    supported = (name for name in opinfo.select(patterns) if opinfo.supports(name, dtype))
    return [name for name in supported if not gradients or opinfo.lookup(name).supports_autograd]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="check each entry's gradient")
    parser.add_argument("--samples", type=int, help="at most this many an entry, chosen by seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    entries = []
    for name in names(options.patterns or None, options.dtype, options.gradients):
        entry = check(name, options.dtype, gradients=options.gradients, limit=options.samples)
        entries.append(entry)
        print(
            f"{name:48} {entry.status:9} {entry.samples:4} samples {entry.seconds:6.2f} s ",
            entry.reason,
            flush=True,
        )
        if entry.disagreement:
            print(f"  DISAGREES {name}: {entry.disagreement}. {entry.explanation or 'UNEXPLAINED'}")
    counts = Counter(entry.status for entry in entries)
    total = max(len(entries) - counts["excluded"], 1)
    shares = {"precise": 1 - counts["unknown"] / total, "bounded": counts["bounded"] / total}
    print(f"\n{dict(counts)}; random and uninitialised entries are excluded")
    for kind, share in shares.items():
        print(f"{kind}: {share:.1%} of {total} entries (target {TARGETS[kind]:.0%})")
    whole = not (options.patterns or options.gradients) and options.dtype == "float32"
    missed = whole and any(shares[kind] < target for kind, target in TARGETS.items())
    return int(missed or any(x.disagreement and not x.explanation for x in entries))


if __name__ == "__main__":
    sys.exit(main())
