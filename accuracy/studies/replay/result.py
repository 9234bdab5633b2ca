"""What replaying a log returns, and what follows from it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from accuracy.internals import tree_leaves
from accuracy.logs import Failure
from accuracy.logs.results import plural
from accuracy.tables import Shown, Table, inert
from accuracy.verdict.results import Comparison
from accuracy.words import FAULTY

if TYPE_CHECKING:
    import pandas as pd

# Each finding, of a logged {subject}.
_FINDINGS = {
    "garbage": "eager was right and the {subject} returned garbage",
    "less_accurate": "eager was right and the {subject} was several times farther from the truth",
    "comparable": "eager was right and the {subject} was about as close, so the pass rule is "
    "too tight",
    "mismatch": "eager is right on the test's inputs, so suspect the {subject} or the tolerance",
    "eager_off": "eager itself is off on the test's inputs, so it is a poor yardstick",
    "undecided": "the true value is unknown for the test's inputs",
    "similar": "the inputs are only similar, so the replay cannot say who was wrong",
}
_SUBJECTS = {"python_ref": "reference", "decomp": "decomposition"}
# Rounding does not give an error of this share of the result, where eager's is far smaller.
_GARBAGE_SHARE = 0.25
_FAR, _SEVERAL = 100, 4
_COLUMNS = (
    *("test", "op", "dtype", "device", "inputs", "logged_ref_distance", "logged_torch_distance"),
    *("ref_distance", "torch_distance", "eager", "others", "finding", "conclusion", "evidence"),
)
_SHOWN = ("test", "inputs", "logged_ref_distance", "logged_torch_distance", "torch_distance")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Replay(Comparison):
    """A Comparison on the rebuilt inputs of a logged failure."""

    failure: Failure
    #: Whether a logged figure shows that these are the test's own inputs, and why or why not.
    confirmed: bool
    evidence: str
    #: The backends that give the failing implementation's logged figure here.
    reproduced_by: tuple[str, ...] = ()
    #: The call that was compared: `fn(*arguments, **kwargs)`.
    fn: Callable[..., Any] | None = field(default=None, metadata={"stored": False})
    arguments: tuple[Any, ...] = field(default=(), metadata={"stored": False})
    kwargs: Mapping[str, Any] = field(default_factory=dict, metadata={"stored": False})

    @property
    def finding(self) -> str:
        """The conclusion's short name."""
        eager, logged = self["eager"], self.failure
        if not self.confirmed:
            return "similar"
        if not eager.ok:
            return "eager_off" if eager.verdict in FAULTY else "undecided"
        distance, yardstick = logged.ref_distance, logged.torch_distance
        # The verdict is about eager here. It speaks for the logged eager only if that was as close.
        here = eager.max_abs if logged.dialect == "decomp" else eager.distance
        if distance is None or yardstick is None or not yardstick <= 2 * (here or 0):
            return "mismatch"
        far = distance > _FAR * yardstick and distance >= _GARBAGE_SHARE * self._size()
        if far or not math.isfinite(distance):
            return "garbage"
        return "less_accurate" if distance > _SEVERAL * yardstick else "comparable"

    @property
    def conclusion(self) -> str:
        """Who was wrong, as far as the replay shows, in a sentence or two."""
        sentence = f"{self._claim()[0].upper()}{self._claim()[1:]}."
        if self.reproduced_by:
            return (
                f"{sentence} The logged error comes out again on {', '.join(self.reproduced_by)}."
            )
        sound = [label for label, m in self.items() if m.ok and label != "eager"]
        if sound and self.finding in ("garbage", "less_accurate"):
            return f"{sentence} The fault does not show here on {', '.join(sound)}."
        return sentence

    def to_dict(self) -> dict[str, Any]:
        """The logged figures, the measured ones and the conclusion as one row."""
        logged = self.failure
        others = (f"{label}: {m.verdict}" for label, m in self.items() if label != "eager")
        values = (
            *(logged.test, logged.op, logged.dtype, logged.device),
            "confirmed" if self.confirmed else "similar",
            *(logged.ref_distance, logged.torch_distance, self.ref_distance, self.torch_distance),
            *(self["eager"].verdict, ", ".join(others)),
            *(self.finding, self.conclusion, self.evidence),
        )
        return dict(zip(_COLUMNS, values, strict=True))

    def _claim(self) -> str:
        subject = _SUBJECTS.get(self.failure.dialect or "", "implementation under test")
        return _FINDINGS[self.finding].format(subject=subject)

    def _size(self) -> float:
        """The distance that a result of all zeros would have had."""
        values = (leaf.value for leaf in tree_leaves(self.precise) if hasattr(leaf, "value"))
        sizes = [(value * 1.0).abs().nan_to_num(0, 0) for value in values if value.numel()]
        if self.failure.dialect == "decomp":
            return max((size.max().item() for size in sizes), default=0.0)
        return sum(size.sum().item() for size in sizes)

    def _blocks(self) -> Iterable[str | Table]:
        return self.failure.test or "", self.evidence, *super()._blocks(), self.conclusion


@dataclass(frozen=True, eq=False, repr=False)
class Replays(Sequence[Replay], Shown):
    """The replays of a log's failures."""

    replays: tuple[Replay, ...] = ()
    #: The failures that could not be replayed, each with the reason.
    skipped: tuple[tuple[Failure, str], ...] = ()

    @overload
    def __getitem__(self, index: int) -> Replay: ...
    @overload
    def __getitem__(self, index: slice) -> Replays: ...
    def __getitem__(self, index: int | slice) -> Replay | Replays:
        return Replays(self.replays[index]) if isinstance(index, slice) else self.replays[index]

    def __len__(self) -> int:
        return len(self.replays)

    @property
    def conclusion(self) -> str:
        """What the replays show together."""
        if not self.replays:
            return (
                "No failure could be replayed." if self.skipped else "There is nothing to replay."
            )
        total = len(self.replays)
        confirmed = sum(each.confirmed for each in self.replays)
        sentences = [
            f"Replayed {total} of {plural(total + len(self.skipped), 'failure')}; "
            f"a logged figure confirms the inputs of {confirmed or 'none'}."
        ]
        for claim, count in Counter(each._claim() for each in self.replays).most_common():
            sentences.append(f"In {f'all {count}' if count == total > 1 else count}, {claim}.")
        return " ".join(sentences)

    def to_frame(self) -> pd.DataFrame:
        """A row for each replay. Text that a spreadsheet would run gets a leading apostrophe."""
        import pandas as pd

        rows = [list(map(inert, each.to_dict().values())) for each in self.replays]
        return pd.DataFrame(rows, columns=list(_COLUMNS))

    def _blocks(self) -> Iterable[str | Table]:
        rows = [each.to_dict() for each in self.replays]
        shown = [c for c in (*_SHOWN, "eager", "others", "finding") if any(r[c] for r in rows)]
        doubts = Counter(each.evidence for each in self.replays if not each.confirmed)
        reasons = Counter(reason for _, reason in self.skipped)
        tables = [
            (shown, [[row[column] for column in shown] for row in rows]),
            (("replays", "not confirmed"), [[n, text] for text, n in doubts.most_common()]),
            (("failures", "not replayed"), [[n, text] for text, n in reasons.most_common()]),
        ]
        return *(Table(header, body) for header, body in tables if body), self.conclusion
