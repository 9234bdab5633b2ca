"""Eager under `torch.autocast` to float16."""

from functools import partial

from accuracy.backends import autocast

prepare = partial(autocast.prepare, dtype="float16")
