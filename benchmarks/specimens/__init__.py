"""Faulty and sound kernels, written and labelled by a model, for `benchmarks/faults.py`."""

from benchmarks.specimens import (
    attention,
    by_cause,
    elementwise,
    hard,
    layers,
    products,
    quantizers,
    reductions,
)
from benchmarks.specimens.parts import Kernel

KERNELS = [
    kernel
    for family in (elementwise, reductions, products, layers, attention, by_cause, hard, quantizers)
    for kernel in family.KERNELS
]

__all__ = ["KERNELS", "Kernel"]
