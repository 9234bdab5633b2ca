"""How much faster two workers survey than one. Run it on a quiet machine with two cores or more.

    python benchmarks/workers.py [PATTERN ...]

Each time is that of the whole call, the start of the cluster included. The exit status is 1 if the
ratio misses its target or the rows differ.
"""

from __future__ import annotations

import argparse
import time

from accuracy.studies.survey.run import survey

TARGET = 1.6
# Not linalg.lstsq, whose gelsy driver gives other last bits from one call to the next.
PATTERNS = ["[a-d]*", "linalg.[!l]*"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=PATTERNS)
    patterns = parser.parse_args().patterns
    survey("exp", workers=1)  # fills the caches on disk, which would slow the first run alone
    seconds, results = [], []
    for workers in (1, 2):
        started = time.perf_counter()
        results.append(survey(patterns, workers=workers))
        seconds.append(time.perf_counter() - started)
        print(f"workers={workers}: {len(results[-1]):,} rows in {seconds[-1]:.1f} s", flush=True)
    ratio, same = seconds[0] / seconds[1], results[0] == results[1]
    print(f"speed-up {ratio:.2f} (target {TARGET}); the rows {'are equal' if same else 'DIFFER'}")
    return 0 if same and ratio >= TARGET else 1


if __name__ == "__main__":
    raise SystemExit(main())
