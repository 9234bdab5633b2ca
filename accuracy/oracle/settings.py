"""The global settings under which true values are computed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from accuracy.processwide import gradual_underflow


@contextmanager
def plain_settings() -> Iterator[None]:
    """Suspend the global settings under which float64 bounds would not hold."""
    elsewhere = torch.get_default_device().type != "cpu"
    with torch.no_grad(), torch.device("cpu") if elsewhere else nullcontext(), gradual_underflow():
        yield
