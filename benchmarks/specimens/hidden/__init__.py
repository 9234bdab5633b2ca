"""Kernels that are right on their example, for `benchmarks/check.py`. Some are wrong elsewhere.

A model wrote and labelled them, without sight of the search that they test.
"""

from benchmarks.specimens.hidden import backward, conduct, integers, modules, sizes, values
from benchmarks.specimens.hidden.parts import Specimen

SPECIMENS = [
    specimen
    for family in (values, modules, integers, sizes, conduct, backward)
    for specimen in family.SHELF.specimens
]

__all__ = ["SPECIMENS", "Specimen"]
