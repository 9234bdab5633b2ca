"""What a capture holds, as far as that can be told without the reference model."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from accuracy.floats import dtype_name
from accuracy.floats.dtypes import at_least_float32
from accuracy.taps.files import read_capture


@dataclass(frozen=True)
class Content:
    """A tensor that a module made."""

    path: str
    kind: str
    name: str
    is_gradient: bool
    dtype: str
    shape: tuple[int, ...]
    #: Of its finite nonzero magnitudes, if it has any.
    smallest: float | None
    largest: float | None
    #: How many elements are NaN or +∞. A mask may hold −∞.
    spoilt: int


def contents_of(path: str | os.PathLike[str]) -> list[Content]:
    """In the order in which they were made."""
    found, runs = [], read_capture(path)
    for number, run in enumerate(runs, 1):
        for seen in (x for x in run.sightings if not x.is_inward):
            call, x = run.calls[seen.call], run.read(seen.key)
            x = x.abs() if x.is_complex() else x if x.is_floating_point() else x.double()
            x = x.to(at_least_float32(x.dtype))
            sizes = x[x.isfinite() & (x != 0)].abs()
            least, most = map(float, sizes.aminmax()) if sizes.numel() else (None, None)
            name = f"call {number}: " * (len(runs) > 1) + "gradient of " * seen.is_gradient
            name += f"{seen.role} {seen.name}".strip()
            about = call.path, call.kind, name, seen.is_gradient, dtype_name(seen.dtype), seen.shape
            found.append(Content(*about, least, most, int((~(x < math.inf)).count_nonzero())))
    return found
