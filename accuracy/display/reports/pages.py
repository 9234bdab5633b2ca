"""The HTML of a report and of the index. A page is one file, with no script."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jinja2
import nbformat
from bs4 import BeautifulSoup
from markupsafe import Markup
from nbconvert import HTMLExporter
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from traitlets.config import Config

from accuracy.display.notebook import Finding, findings_of, inline_html
from accuracy.display.reports.offline import offline
from accuracy.display.reports.plan import Job, as_typed
from accuracy.gate import Gated
from accuracy.studies.export import records
from accuracy.studies.survey.result import Survey

#: Marks the pages that a later run may overwrite.
GENERATOR = '<meta content="accuracy report" name="generator"/>'

_TEMPLATES = Path(__file__).parent / "templates"
#: How results name a line of a notebook's cell.
_LINE = re.compile(r"\bIn\[(\d+)\]:(\d+)")
#: On a narrow page, only cells of more characters wrap.
_LONG_CELL = 32
_CODE_STYLES = {"light": "xcode", "dark": "github-dark"}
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

    @property
    def faults(self) -> list[Finding]:
        """The findings that are not ok, without the examples."""
        return [each for each in self.findings if each.ok is False and not each.example]

    def objections(self) -> list[str]:
        """Its error and the findings that are not ok. A notebook must find something ok to pass."""
        found = [self.error] if self.error else []
        found += [each.text for each in self.faults]
        if not found and not any(each.ok and not each.example for each in self.findings):
            aside = ", apart from examples" * any(each.example for each in self.findings)
            found.append(f"nothing was judged: it has no finding that is ok or not ok{aside}")
        return found


def data_files(page: Path) -> set[str]:
    """The data that an earlier report's page links to, as paths from the page's folder."""
    links = BeautifulSoup(page.read_bytes(), "html.parser").select_one("nav > .files")
    return {unquote(str(link["href"])) for link in links.select("a[href]")} if links else set()


def render_page(report: Report, node: nbformat.NotebookNode, job: Job) -> str:
    """A report's page. Pictures that its text refers to are looked for beside the notebook."""
    exporter = HTMLExporter(
        template_name="basic",
        template_file="page.html.j2",
        extra_template_paths=[str(_TEMPLATES)],
        exclude_anchor_links=True,
        embed_images=True,
        filters={"numbered_code": _numbered_code},
        config=Config(
            NbConvertBase={"display_data_priority": _SHOWN_TYPES},
            CoalesceStreamsPreprocessor={"enabled": True},
        ),
    )
    exporter.log.disabled = True  # It warns of each picture that has no description.
    try:
        resources = {"metadata": {"path": str(job.notebook.path.parent)}}
        body, _ = exporter.from_notebook_node(node, resources)
    finally:
        exporter.log.disabled = False
    shown = findings_of(output for cell in node.cells for output in cell.get("outputs", ()))
    hidden = list((Counter(report.findings) - Counter(shown)).elements())
    soup = offline(body)
    _link_lines(soup)
    for cell in soup.select(".output td"):
        if len(cell.text) > _LONG_CELL:
            cell["data-long"] = ""
    if job.variant and soup.h1:
        soup.h1.append(f" ({job.variant})")
    return _render("report.html.j2", report=report, body=Markup(soup), hidden=hidden)


def render_index(reports: Sequence[Report], planned: int) -> str:
    """The index: failed runs first, then each run's findings."""
    return _render(
        "index.html.j2",
        reports=sorted(reports, key=lambda report: report.error is None),
        planned=planned,
        counts=Counter(each.label for report in reports for each in report.findings),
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
    environment.filters |= {"inline": _inline, "as_typed": as_typed}
    return environment.get_template(template).render(
        generator=Markup(GENERATOR),
        highlighting={theme: _token_colours(style) for theme, style in _CODE_STYLES.items()},
        made=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        **values,
    )


def _token_colours(style: str) -> Markup:
    return Markup("\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight")))


def _numbered_code(source: str, count: int | None) -> str:
    """A cell's code, in which line 19 of `In[2]` has the id `In-2-19`."""
    return highlight(source, PythonLexer(), HtmlFormatter(linespans=f"In-{count}" if count else ""))


def _inline(text: str, page: str = "") -> Markup:
    """A finding's text, whose places in the notebook lead to those lines of `page`."""
    return Markup(_with_links(inline_html(text), page))


def _with_links(escaped: str, page: str = "") -> str:
    return _LINE.sub(rf'<a href="{quote(page)}#In-\1-\2">\g<0></a>', escaped)


def _link_lines(soup: BeautifulSoup) -> None:
    """Make a link of each place in the notebook that an output names."""
    for text in soup.find_all(string=_LINE):
        if not text.find_parent(["a", "style", "details"]):
            text.replace_with(BeautifulSoup(_with_links(html.escape(text)), "html.parser"))
