"""From the sightings and updates of each watched step to the hazards of a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from accuracy.floats import dtype_name
from accuracy.floats.dtypes import is_finite
from accuracy.studies.watch import births
from accuracy.studies.watch.births import Birth
from accuracy.studies.watch.result import Hazard, Range, Watch
from accuracy.studies.watch.sightings import Handover, read
from accuracy.studies.watch.updates import Update


class Findings:
    def __init__(self, model: nn.Module, watch: Watch) -> None:
        self._model, self._watch = model, watch
        #: The step that is being judged.
        self.step = 0
        #: The last step with a NaN or an infinity. Its later ones follow from its first.
        self._spoilt = -1
        self._has_float16 = False
        #: A negative infinity in the model's result, and the modules whose own did no harm.
        self._suspect: Handover | None = None
        self._masks: set[str] = set()
        #: The first of the steps in a row that a scaler has been left to mend.
        self._overflow: Hazard | None = None
        #: The full-precision parameters that some step has moved.
        self._moved: set[str] = set()
        self._peaks: dict[tuple[str, str, torch.dtype], float] = {}

    def of_values(self, sightings: Sequence[Handover]) -> None:
        new = self._read(sightings)
        self._has_float16 |= any(x.extent.dtype == torch.float16 for x in sightings)
        self._note(births.out_of_range(new))
        if first := next((x for sign, x in new if sign == "nonfinite"), None):
            self._note_nonfinite(births.nonfinite(births.source_of(first, self._masks)))
            return
        last = sightings[-1].maker
        for x in sightings:
            if "minus_infinity" in x.signs and x.maker is last and x.role != "operand":
                self._suspect = births.source_of(x, self._masks)
        if self._suspect is None:
            self._masks.update(x.maker.path for sign, x in new if sign == "minus_infinity")

    def of_gradients(self, sightings: Sequence[Handover], scale: float) -> None:
        """A scaler makes them as large as it can, and skips the step if that is too large."""
        new = self._read(sightings)
        self._note(x for x in births.out_of_range(new) if scale <= 1 or x[0] != "near_overflow")
        if scale <= 1:
            self._note(births.silent_loss(sightings))
        first = next((x for sign, x in new if sign == "nonfinite"), None)
        if first is None:
            if self._suspect:
                self._masks.add(self._suspect.maker.path)
            self._suspect = self._overflow = None
            return
        self.end_step()
        birth = births.nonfinite(first)
        if self._overflow is None or self._overflow.where != birth[1]:
            self._overflow = Hazard(birth[0], birth[1], self.step, birth[2])
        if not (scale > 1 and self._has_float16 and births.may_be_overflow(first)):
            self._note_nonfinite(birth, self._overflow)
        self._spoilt = self.step

    def of_updates(self, updates: Iterable[Update]) -> None:
        for update in updates if self._spoilt != self.step else ():
            if not update.is_finite:
                made = f"made a NaN or an infinity in {dtype_name(update.dtype)}"
                evidence = f"the optimizer's step {made}, from a finite gradient"
                self._note_nonfinite(("nonfinite", update.where, evidence))
            elif update.lost and update.where not in self._moved:
                self._note([("lost_update", update.where, update.lost)])
            elif not update.lost and update.dtype.itemsize >= 4:
                # Any schedule has steps too small for float32, at its start or its end.
                self._moved.add(update.where)
                self._watch.withdraw("lost_update", update.where)

    def end_step(self) -> None:
        """No finite backward pass has shown the result's negative infinities to be a mask."""
        suspect, self._suspect = self._suspect, None
        if suspect and suspect.maker.path not in self._masks:
            self._note_nonfinite(births.nonfinite(suspect))

    def _read(self, sightings: Sequence[Handover]) -> list[tuple[str, Handover]]:
        read(x.extent for x in sightings)
        for x in sightings:
            if x.role in ("result", "gradient") and x.maker.module and not x.parameter:
                key, extent = (x.maker.path, x.role, x.extent.dtype), x.extent
                largest = max(extent.high, 0.0) if births.is_masked(extent) else extent.largest
                if largest > self._peaks.get(key, -1.0) or extent.smallest < math.inf:
                    self._peaks[key] = max(largest, self._peaks.get(key, 0.0))
                    dtype = dtype_name(extent.dtype)
                    self._watch.cover(Range(key[0], x.role, dtype, extent.smallest, largest))
        return births.mark(sightings)

    def _note(self, found: Iterable[Birth]) -> None:
        for name, where, evidence in found:
            self._watch.note(Hazard(name, where, self.step, evidence))

    def _note_nonfinite(self, birth: Birth, since: Hazard | None = None) -> None:
        if self._spoilt == self.step:
            return
        self._spoilt = self.step
        known = any(x.name == "nonfinite" for x in self._watch.hazards)
        if known and not all(is_finite(x) for x in self._model.parameters()):
            return  # the first one has spread through the optimizer
        if since:
            self._watch.note(since)
        self._note([birth])
