"""The HTML of a report and of the index. A page is one file, with no script."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jinja2
import nbformat
from bs4 import BeautifulSoup
from markupsafe import Markup
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter
from traitlets.config import Config

from accuracy.display.notebook import Finding, findings_of, inline_html
from accuracy.gate import Gated
from accuracy.studies.export import records
from accuracy.studies.survey.result import Survey

#: Marks the pages that a later run may overwrite.
GENERATOR = '<meta content="accuracy report" name="generator"/>'

_TEMPLATES = Path(__file__).parent / "templates"
_ACTIVE = "script, link, iframe, frame, object, embed, base, meta[http-equiv]"
_CSS_FETCH = re.compile(r"@import[^;]*;?|url\(\s*(?!\s*['\"]?\s*(?:data:|#))[^)]*\)", re.IGNORECASE)
_SHOWN_TYPES = [
    "application/vnd.jupyter.widget-view+json",
    "text/html",
    "text/markdown",
    "image/svg+xml",
    "image/png",
    "image/jpeg",
    "text/plain",
]


@dataclass(frozen=True)
class Report(Gated):
    """One run as the index shows it. The paths are relative to the index."""

    name: str
    title: str
    parameters: dict[str, Any]
    error: str | None
    findings: tuple[Finding, ...]
    page: str
    notebook: str
    data: tuple[str, ...]
    seconds: float
    environment: str
    #: The first picture, as base64 PNG.
    _picture: str | None = None

    def objections(self) -> list[str]:
        """Its error and the findings that are not ok. A notebook must find something ok to pass."""
        found = [self.error] if self.error else []
        found += [each.text for each in self.findings if each.ok is False]
        if not found and not any(each.ok for each in self.findings):
            found.append("nothing was judged: it has no finding that is ok or not ok")
        return found


def data_files(page: Path) -> set[str]:
    """The data that an earlier report's page links to, as paths from the page's folder."""
    links = BeautifulSoup(page.read_bytes(), "html.parser").select_one("nav > .files")
    return {unquote(str(link["href"])) for link in links.select("a[href]")} if links else set()


def render_page(report: Report, node: nbformat.NotebookNode, folder: Path) -> str:
    """A report's page. Pictures that its text refers to are looked for in `folder`."""
    exporter = HTMLExporter(
        template_name="basic",
        template_file="page.html.j2",
        extra_template_paths=[str(_TEMPLATES)],
        exclude_anchor_links=True,
        embed_images=True,
        config=Config({"NbConvertBase": {"display_data_priority": _SHOWN_TYPES}}),
    )
    exporter.log.disabled = True  # It warns of each picture that has no description.
    try:
        body, _ = exporter.from_notebook_node(node, {"metadata": {"path": str(folder)}})
    finally:
        exporter.log.disabled = False
    shown = findings_of(output for cell in node.cells for output in cell.get("outputs", ()))
    hidden = list((Counter(report.findings) - Counter(shown)).elements())
    return _render("report.html.j2", report=report, body=Markup(_offline(body)), hidden=hidden)


def render_index(reports: Sequence[Report], planned: int) -> str:
    """The index: failed runs first, then each run's findings."""
    return _render(
        "index.html.j2",
        reports=sorted(reports, key=lambda report: report.error is None),
        planned=planned,
        environments=sorted({report.environment for report in reports} - {""}),
    )


def render_solutions(result: Survey, notes: Sequence[str]) -> str:
    """The page of a folder of checked solutions: the failures first, each with its script."""
    return _render(
        "solutions.html.j2",
        rows=list(records(result.to_frame())),
        notes=notes,
        device=result.selection["device"],
        version=result.environment["versions"]["torch"],
    )


def solutions_start() -> str:
    """What every such page begins with, and no other."""
    page = _render("solutions.html.j2", rows=[], notes=[])
    return "".join(page.partition("</title>")[:2])


def _render(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["inline"] = lambda text: Markup(inline_html(text))
    return environment.get_template(template).render(
        generator=Markup(GENERATOR),
        highlighting=Markup(HtmlFormatter().get_style_defs(".highlight")),
        made=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        **values,
    )


def _offline(body: str) -> str:
    """The body without what runs or fetches. The page's content policy blocks whatever is left."""
    soup = BeautifulSoup(body, "html.parser")
    for tag in soup.select(_ACTIVE):
        tag.extract()
    for tag in soup.select("[src]"):
        if not (source := str(tag["src"])).startswith("data:"):
            tag.replace_with(f"[not embedded: {source}]")
    for tag in soup.find_all(True):
        for name in [n for n in tag.attrs if n.startswith("on") or n in ("srcset", "poster")]:
            del tag[name]
        if tag.has_attr("style"):
            tag["style"] = _CSS_FETCH.sub("", str(tag["style"]))
        if tag.name == "style" and tag.string:
            tag.string = _CSS_FETCH.sub("", tag.string)
    return str(soup)
