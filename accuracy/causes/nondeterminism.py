"""The same inputs give different results."""

from __future__ import annotations

import random

import numpy as np
import torch

from accuracy.causes.case import CaseFile
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import counted, rms, same
from accuracy.oracle.recording.isolation import isolated

_REPEATS = 3


@detector(Tier.DIRECT, rank=70)
def probed(case: CaseFile) -> str | None:
    """Two runs differ by about as much as the error."""
    whole = case.whole
    if case.subject is None or case.subject.program.undefined:
        return None
    for seed in range(1, _REPEATS + 1):
        # Every run starts from the caller's random state, which would hide a kernel that draws.
        with isolated(None):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
            again = case.probe({})
        if again is None:
            return None
        if rms(whole.apart(again, whole.actual)) > rms(whole.size) / 5:
            differing = ~same(again, whole.actual)
            largest = float((again - whole.actual).abs().nan_to_num(0.0).max())
            outputs = counted(int(differing.sum()), len(whole))
            return f"two runs on the same inputs differ in {outputs}, by up to {largest:.3g}"
    return None
