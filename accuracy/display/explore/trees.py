"""A model's modules as a tree that unfolds along the chosen one."""

from __future__ import annotations

import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import ipywidgets as widgets

from accuracy.display.explore.clicks import Cells
from accuracy.display.explore.panel import Panel, badge, labelled, note
from accuracy.words import WORST_FIRST

#: Of more children than this, only those are listed that have trouble or lie near the chosen one.
_MOST_CHILDREN, _NEAR = 12, 2
_TROUBLE = WORST_FIRST[:4]
ROOT = "(the model)"


@dataclass(frozen=True)
class TreeNode:
    """`verdict` gives its colour, and `word` stands in its badge in place of that."""

    kind: str = ""
    verdict: str = ""
    word: str = ""
    figure: str = ""

    @property
    def has_trouble(self) -> bool:
        return self.verdict in _TROUBLE


class Tree(widgets.VBox):
    """`nodes` go by path. Those that lie between them, such as a ModuleList, are added."""

    def __init__(
        self,
        panel: Panel,
        nodes: Mapping[str, TreeNode],
        figure: str,
        describe: Callable[[str], None],
    ) -> None:
        self._describe = describe
        self._nodes: dict[str, TreeNode] = {}
        self._children: dict[str, list[str]] = defaultdict(list)
        self._inside: dict[str, list[TreeNode]] = defaultdict(list)
        for path, node in {**nodes, "": nodes.get("", TreeNode())}.items():
            for each in _lineage(path):
                if each not in self._nodes:
                    self._nodes[each] = nodes.get(each, TreeNode())
                    self._children[each.rpartition(".")[0]] += [each] * bool(each)
                self._inside[each] += [node] * (each != path and node.has_trouble)
        #: The path that each line opens.
        self.lines: list[str] = []
        options = [(path or ROOT, path) for path in self._nodes]
        self.path = labelled(widgets.Dropdown, "Module", 380, options=options)
        self.text = widgets.HTML(layout={"margin": "0"})
        self.cells = Cells(panel, lambda row, _: self.choose(self.lines[row]), "Opening…")
        self.cells.layout.top = self.cells.layout.left = "0"
        self.cells.layout.width = self.cells.layout.height = "100%"
        self.cells.add_class("accuracy-lines")
        frame = widgets.Box([self.text, self.cells], layout={"max_width": "720px"})
        frame.add_class("accuracy-frame")
        hint = widgets.HTML(note(f"Click a line to open it. The figure is {figure}."))
        super().__init__([self.path, hint, frame])
        panel.on_change([self.path], lambda: self.choose(self.path.value), "Opening…")

    def choose(self, path: str) -> None:
        self.path.value = path
        lines = list(self._below("", _lineage(path)))
        self.lines = [target for target, _ in lines]
        self.text.value = "".join(text for _, text in lines)
        self.cells.lay(len(lines), 1)
        self._describe(path)

    def _below(self, path: str, lineage: list[str]) -> Iterator[tuple[str, str]]:
        yield path, self._line(path, lineage)
        children = self._children[path] if path in lineage else []
        near = next((k for k, child in enumerate(children) if child in lineage), 0)
        troubled = [x for x in children if self._nodes[x].has_trouble or self._inside[x]]
        folded: list[str] = []
        for place, child in enumerate(children):
            listed = len(children) <= _MOST_CHILDREN or abs(place - near) <= _NEAR
            if listed or child in troubled[:_MOST_CHILDREN]:
                yield from self._fold(folded, lineage)
                yield from self._below(child, lineage)
                folded = []
            else:
                folded.append(child)
        yield from self._fold(folded, lineage)

    def _fold(self, paths: list[str], lineage: list[str]) -> Iterator[tuple[str, str]]:
        if len(paths) == 1:
            yield from self._below(paths[0], lineage)
        elif paths:
            name = f"{len(paths)} more: {_name(paths[0])} to {_name(paths[-1])}"
            own = [self._nodes[x] for x in paths if self._nodes[x].has_trouble]
            inside = _tally([*own, *(node for x in paths for node in self._inside[x])])
            yield paths[len(paths) // 2], _html(paths[0], "⋯", "", name, inside, "")

    def _line(self, path: str, lineage: list[str]) -> str:
        node = self._nodes[path]
        sign = "" if not self._children[path] else "▾" if path in lineage else "▸"
        badges = "" if path in lineage else _tally(self._inside[path])
        if node.has_trouble or (node.verdict and not badges):
            badges = badge(node.verdict, node.word) + badges
        return _html(path, sign, _name(path), node.kind, badges, node.figure, path == lineage[-1])


def _tally(nodes: list[TreeNode]) -> str:
    """A badge for the worst of the trouble that is folded away."""
    counts = Counter((node.verdict, node.word or node.verdict) for node in nodes)
    if not counts:
        return ""
    verdict, word = worst = min(counts, key=lambda key: WORST_FIRST.index(key[0]))
    return badge(verdict, f"{counts[worst]} {word} inside")


def _html(
    path: str, sign: str, name: str, kind: str, badges: str, figure: str, chosen: bool = False
) -> str:
    indent = f"padding-left:{12 * (len(_lineage(path)) - 1)}px"
    name, kind, figure = map(html.escape, (name, kind, figure))
    return (
        f'<div class="accuracy-node{" accuracy-chosen" * chosen} mathjax_ignore">'
        f'<span style="{indent}"><i>{sign}</i>{name} <span class="accuracy-note">{kind}</span>'
        f"</span>{badges}<span>{figure}</span></div>"
    )


def _name(path: str) -> str:
    return path.rpartition(".")[2] or ROOT


def _lineage(path: str) -> list[str]:
    """From the model down to this path."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]
