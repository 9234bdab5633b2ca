"""A kernel's errors over their budget, from the whole output down to one element."""

from __future__ import annotations

import base64
import re
from functools import partial

import ipywidgets as widgets

from accuracy.analysis.closeup import CloseUp
from accuracy.analysis.trial import Trial
from accuracy.display.explore.clicks import Cells, Screen
from accuracy.display.explore.panel import Panel, badge, labelled, line, note, show
from accuracy.display.explore.point import describe_element
from accuracy.display.plots.budgets import budget_map
from accuracy.display.plots.canvas import Canvas
from accuracy.errors import AccuracyError
from accuracy.floats.numerics import NAMED, STANDARD, numerics_of
from accuracy.verdict.matching import output_paths
from accuracy.words import FAULTY, WORST_FIRST, Verdict

#: Along each side, the most cells that are drawn, and that take clicks.
_DRAWN, _CLICKED = 128, 32
_ZOOM = 8
_DECLARED, _NOTHING = "as declared", "nothing declared"
_ADDITIONS = (
    *NAMED,
    *("operands=bfloat16", "accumulator=hopper", "accumulator=float16", "accumulator=bfloat16"),
    *("intermediates=float16", "intermediates=bfloat16"),
)
#: Each takes two bytes for an element of the output.
_MAPS_KEPT = 4


class KernelExplorer(Panel):
    """Opens at the worst element of the worst output, of that backend or else of the worst.

    A `script` that is given stands for that backend's reproducer.
    """

    def __init__(self, trial: Trial, label: str | None = None, script: str = "") -> None:
        super().__init__()
        self._trial = trial
        self._trials: dict[tuple[str, str], Trial] = {}
        self._maps: dict[tuple[str, int, str], CloseUp] = {}
        self.close_up: CloseUp | None = None
        self.picked, self.depth = (0, 0), 0
        self.view = range(0), range(0)
        verdicts = {name: each.verdict for name, each in trial.comparison.items()}
        label = label or max(reversed(verdicts), key=lambda name: _severity(verdicts[name]))
        self._scripts = {label: script}
        parts = [_severity(part.verdict) for part in trial.comparison[label].parts] or [0]
        outputs = enumerate(output_paths(trial.result))
        paths = [(path or "the result", k) for k, path in outputs]
        choose = partial(labelled, widgets.Dropdown)
        self.backend = choose("Backend", 210, options=[*verdicts], value=label)
        self.output = choose("Output", 220, options=paths, value=parts.index(max(parts)))
        options = [(_DECLARED,) * 2, (_NOTHING,) * 2, *((f"also {x}", x) for x in _ADDITIONS)]
        self.numerics = choose("Numerics", 270, options=options)
        show(self.output, len(paths) > 1)
        self.index = labelled(widgets.Text, "Element", 210, continuous_update=False)
        self.verdict, self.extent, self.point, self.link = (widgets.HTML() for _ in range(4))
        self.cells = Cells(self, self._click, "Drawing…")
        self.screen = Screen(self.cells)
        self.zoom_in = self.button(
            "Zoom in", partial(self._zoom, 1), "Drawing…", "About the element"
        )
        self.zoom_out = self.button("Zoom out", partial(self._zoom, -1), "Drawing…")
        self._all = self.button("All", lambda: self._zoom(-self.depth), "Drawing…")
        self._write = self.button("Reproducer", self._offer_script, "Writing…")
        worst = self.button("Worst in view", lambda: self._pick_in(*self.view), "Drawing…")
        self.screen.layout.flex = "0 1 470px"
        beside = widgets.VBox([self.index, self.point], layout={"flex": "1 1 340px"})
        self.screen.layout.margin = "0 12px 0 0"
        picture = line(self.screen, beside)
        picture.layout.align_items = "flex-start"
        self.body = widgets.VBox(
            [line(self.zoom_in, self.zoom_out, self._all, worst), self.extent, picture]
        )
        self.arrange(
            line(self.backend, self.output, self.numerics),
            self.verdict,
            line(self._write, self.link),
            self.status,
            self.body,
        )
        self.on_change([self.backend, self.output, self.numerics], self._open, "Mapping…")
        self.on_change([self.index], self._go_to_typed, "Drawing…")
        self.action(self._open)()

    def _open(self) -> None:
        """The view and the element stay while the output does, so that backends can be compared."""
        earlier, self.close_up = self.close_up, None
        self.verdict.value = self.link.value = ""
        show(self.body, False)
        show(self._write, False)
        found = self._chosen()
        measured = found.measurement
        self.verdict.value = badge(measured.verdict) + "".join(
            note(text, "accuracy-text") for text in (measured.reason, *found.remarks())
        )
        has_script = found.can_rerun or bool(self._scripts.get(found.label))
        show(self._write, has_script and measured.verdict in FAULTY)
        if found.obstacle(found.label):
            return
        height, width = found.ratios.plane
        self.close_up = found
        if earlier is None or earlier.place != found.place:
            self.depth, self.view = 0, (range(height), range(width))
            self.picked = found.ratios.worst(*self.view)
        self._draw()
        show(self.body, True)

    def _chosen(self) -> CloseUp:
        label, place, choice = key = self.backend.value, self.output.value, self.numerics.value
        if (label, choice) not in self._trials:
            numerics = self._trial.runs[label].numerics
            if choice != _DECLARED:
                numerics = STANDARD if choice == _NOTHING else numerics | numerics_of(choice)
            self._trials[label, choice] = self._trial.under(label, numerics)
        found = self._maps.pop(key, None) or CloseUp(self._trials[label, choice], label, place)
        self._maps = dict([*self._maps.items(), (key, found)][-_MAPS_KEPT:])
        return found

    def _click(self, row: int, column: int) -> None:
        rows, columns = (_edges(span, _CLICKED) for span in self.view)
        self._pick_in(range(*rows[row : row + 2]), range(*columns[column : column + 2]))

    def _pick_in(self, rows: range, columns: range) -> None:
        if self.close_up:
            self.picked = self.close_up.ratios.worst(rows, columns)
            self._draw()

    def _go_to_typed(self) -> None:
        if self.close_up:
            ratios = self.close_up.ratios
            self.picked = ratios.spot_of(_index(self.index.value, ratios.shape))
            if all(map(range.__contains__, self.view, self.picked)):
                self._draw()
            else:
                self._zoom(0)

    def _zoom(self, levels: int) -> None:
        if self.close_up is None or (levels > 0 and self.zoom_in.disabled):
            return
        plane, self.depth = self.close_up.ratios.plane, max(self.depth + levels, 0)
        most = -(-max(plane) // _ZOOM**self.depth)
        rows, columns = (
            _around(at, min(most, size), size) for at, size in zip(self.picked, plane, strict=True)
        )
        self.view = rows, columns
        self._draw()

    def _draw(self) -> None:
        assert self.close_up is not None
        ratios, canvas = self.close_up.ratios, Canvas(None, None)
        rows, columns = (_edges(span, _DRAWN) for span in self.view)
        pooled = ratios.pooled(rows, columns)
        budget_map(canvas, pooled, (rows, columns), self.picked, len(ratios.shape))
        self.screen.put(canvas.figure)
        area = canvas.figure.axes[0].get_position()
        self.screen.take_clicks(area, *(min(len(span), _CLICKED) for span in self.view))
        self.zoom_in.disabled = pooled.size == 1
        self.zoom_out.disabled = self._all.disabled = self.depth == 0
        self.extent.value = note(self._extent(self.close_up))
        index = ratios.index_of(*self.picked)
        self.index.value, self.point.value = ", ".join(map(str, index)), ""
        self.point.value = describe_element(self.close_up.element(index), self.backend.value)

    def _extent(self, found: CloseUp) -> str:
        ratios, verdict = found.ratios, found.measurement.verdict
        total, (rows, columns) = ratios.shape.numel(), self.view
        text = f"In view: {len(rows) * len(columns):,} of {total:,} element{'s' * (total != 1)}, "
        text += f"shape {list(ratios.shape)}. Beyond the budget in all: {ratios.beyond:,}."
        text += f" Unknown: {ratios.unknown:,}." * bool(ratios.unknown)
        if verdict == "accurate" and ratios.beyond:
            text += " Errors of so few ULP pass whatever their budget."
        if verdict in FAULTY and not ratios.beyond:
            text += " The errors fail together, not one by one."
        return f"{text} A click picks the worst element there."

    def _offer_script(self) -> None:
        script = self._scripts.get(self.backend.value) or self._chosen().script()
        self.link.value = download_link(script)


def download_link(script: str) -> str:
    content = script.encode(errors="backslashreplace")
    address = f"data:text/x-python;base64,{base64.b64encode(content).decode()}"
    size = f"{-(-len(content) // 1000):,} kB"
    return f'<a download="reproducer.py" href="{address}">Download reproducer.py ({size})</a>'


def _severity(verdict: Verdict) -> int:
    """A backend that gave an error comes last, since it has nothing to show."""
    return -WORST_FIRST.index(Verdict.SKIPPED if verdict == Verdict.ERROR else verdict)


def _edges(span: range, most: int) -> list[int]:
    count = min(len(span), most)
    return [span.start + k * len(span) // count for k in range(count + 1)]


def _around(at: int, length: int, size: int) -> range:
    start = min(max(at - length // 2, 0), size - length)
    return range(start, start + length)


def _index(text: str, shape: tuple[int, ...]) -> list[int]:
    words = re.findall(r"[^\s,()\[\]]+", text)
    if len(words) == len(shape) and all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
        pairs = list(zip(map(int, words), shape, strict=True))
        if all(-size <= at < size for at, size in pairs):
            return [at % size for at, size in pairs]
    last = ", ".join(str(size - 1) for size in shape)
    raise AccuracyError(f"{text!r} is no index in {list(shape)}; the last is [{last}]")
