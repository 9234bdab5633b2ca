"""The global random states, which a second run needs to draw the same inputs."""

from __future__ import annotations

import random
import sys
from typing import Any

States = dict[str, Any]


def states() -> States:
    """Of the libraries that are loaded. Reading them changes nothing."""
    found: States = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = numpy.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.get_rng_state_all()
    return found


def seeds() -> States:
    """Those that torch's generators began with, for a block in which they were first loaded."""
    found: States = {}
    if torch := sys.modules.get("torch"):
        found["torch seed"] = torch.initial_seed()
        if torch.cuda.is_initialized():
            found["cuda seed"] = torch.cuda.initial_seed()
    return found


def restore(saved: States) -> None:
    import numpy as np
    import torch

    setters = {
        "python": random.setstate,
        "numpy": np.random.set_state,
        "torch seed": torch.default_generator.manual_seed,
        "cuda seed": torch.cuda.manual_seed_all,
        "torch": torch.set_rng_state,
        "cuda": torch.cuda.set_rng_state_all,
    }
    for name, setter in setters.items():
        if name in saved:
            setter(saved[name])  # type: ignore[operator]
