"""Eager under `torch.autocast` to bfloat16."""

from functools import partial

from accuracy.backends import autocast

prepare = partial(autocast.prepare, dtype="bfloat16")
