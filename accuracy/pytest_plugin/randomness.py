"""The global random states, which a second run needs to draw the same inputs."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any

States = dict[str, Any]
#: A Mersenne Twister's 624 words, and its position among them.
_TWISTER_BYTES = 625 * 4
_last_of_numpy: dict[bytes, Any] = {}


def states() -> States:
    """Of the libraries that are loaded. Reading them changes nothing."""
    found: States = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = _of_numpy(numpy)
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.get_rng_state_all()
    return found


def _of_numpy(module: Any) -> Any:
    """NumPy copies its state word by word, which costs more than all else that a passing test
    pays. So it is asked only if the generator's memory has changed."""
    generator = module.get_bit_generator()
    if type(generator) is not module.MT19937:
        return module.get_state(legacy=False)
    memory = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    if memory not in _last_of_numpy:
        _last_of_numpy.clear()
        _last_of_numpy[memory] = module.get_state(legacy=False)
    return _last_of_numpy[memory]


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
