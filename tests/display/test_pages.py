"""What a page says and how it looks, from notebooks that need not run."""

import base64
import re

import nbformat
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

import accuracy
from accuracy.display.notebook import Finding, verdicts
from accuracy.display.plots.canvas import Picture, png
from accuracy.display.reports.catalog import Notebook
from accuracy.display.reports.pages import Report, render_index, render_page
from accuracy.display.reports.plan import Job
from accuracy.tables import html_table

STAGED = Finding("`planted` is wrong at In[2]:3.", ok=False, example=True)
GOOD, BAD = Finding("`exp` is fine.", ok=True), Finding("`erf` is off.", ok=False)
CODE = """import torch
def kernel(x, n=2):  # doubles
    return n * x, "text"
"""

# The least contrast of any text with what lies behind it, by WCAG's formula.
LEAST_CONTRAST = """() => {
  const parse = colour => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const ground = node => {
    if (!node) return [255, 255, 255];
    const [r, g, b, a] = parse(getComputedStyle(node).backgroundColor);
    return ground(node.parentElement).map((under, i) => a * [r, g, b][i] + (1 - a) * under);
  };
  const linear = c => c <= 10.31 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const speaks = node => [...node.childNodes].some(x => x.nodeType == 3 && x.data.trim());
  return [...document.body.querySelectorAll("*")].filter(speaks).map(node => {
    const ratio = light(parse(getComputedStyle(node).color)) / light(ground(node));
    return [Math.max(ratio, 1 / ratio), node.outerHTML.slice(0, 80)];
  }).sort((a, b) => a[0] - b[0])[0];
}"""


def report(*findings, name="mine"):
    return Report(name, name, {}, None, findings, f"{name}.html", f"{name}.ipynb", (), 1.0, "")


def rendered(folder, *cells):
    job = Job(Notebook(folder / "mine.ipynb", "", "mine", {}), "mine", {}, folder)
    return render_page(report(STAGED), nbformat.v4.new_notebook(cells=list(cells)), job)


def showing(*outputs):
    shown = [new_output("display_data", data) for data in outputs]
    return new_code_cell(CODE, execution_count=2, outputs=shown)


def soup(text):
    return BeautifulSoup(text, "html.parser")


def test_an_example_neither_fails_nor_passes_a_check():
    assert report(GOOD, STAGED).ok
    assert report(GOOD, STAGED, BAD).objections() == [BAD.text]
    (objection,) = report(Finding("fine", ok=True, example=True)).objections()
    assert objection.startswith("nothing was judged")


def test_the_index_opens_with_the_real_faults_alone():
    index = soup(render_index([report(GOOD, STAGED), report(BAD, BAD, name="other")], 2))
    overview = index.select_one(".overview")
    assert "2 not ok, 1 ok" in overview.text
    assert [" ".join(item.text.split()) for item in overview.select("li")] == [
        "other: erf is off. And 1 more."
    ]
    assert [badge.text for badge in index.select(".badge")] == ["ok", "example", "not ok", "not ok"]
    assert {"eager", "refs"} <= {term.text for term in index.select("dt")}


def test_verdicts_marks_the_staged_backends(capsys):
    result = accuracy.compare(torch.neg, torch.ones(2), backends={"planted": torch.abs})
    verdicts(result, examples=["planted"])
    labels = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert labels == ["ok", "example"]
    with pytest.raises(accuracy.AccuracyError, match="`plant`, but the backends are"):
        verdicts(result, examples=["plant"])


@pytest.mark.parametrize(
    ("share", "words"), [(1, "No value could"), (0.999, "Under 1%"), (0.75, "Only 25%")]
)
def test_a_wide_budget_is_told_by_what_was_checked(capsys, share, words):
    result = accuracy.compare(torch.neg, torch.ones(2), backends=[])
    object.__setattr__(result["eager"], "unconstrained", share)
    verdicts(result)
    assert words in capsys.readouterr().out


def test_a_place_in_the_notebook_leads_to_its_line(tmp_path):
    text = rendered(tmp_path, showing({"text/plain": "<b> at In[2]:3"}))
    page = soup(text)
    (target,) = {link["href"] for link in page.select("main a")}
    assert page.select_one(target).text.strip() == CODE.splitlines()[2].strip()
    assert page.select_one("main > pre").text == "<b> at In[2]:3"
    assert "In[2]" in page.summary.text
    assert soup(render_index([report(STAGED)], 1)).select(f"a[href='mine.html{target}']")


def test_a_cells_messages_are_folded_together(tmp_path):
    messages = [new_output("stream", name="stderr", text=f"{word}\n") for word in ("one", "two")]
    page = soup(rendered(tmp_path, new_code_cell("", outputs=messages)))
    assert [each.pre.text.split() for each in page.select("details")] == [["one", "two"]]


def test_instructions_for_a_widget_stay_out_of_the_page(tmp_path):
    told = new_markdown_cell("Press Replay", metadata={"tags": ["interactive"]})
    text = rendered(tmp_path, new_markdown_cell("Read this"), told)
    assert ("Read this" in text, "Press Replay" in text) == (True, False)


def test_a_page_keeps_styles_and_drawings_and_drops_what_runs(tmp_path):
    styled = pd.DataFrame({"a": [1, 2]}).style.highlight_max(color="pink").to_html()
    drawing = '<svg viewBox="0 0 9 9"><rect width="4" stroke-width="2" fill="red"/></svg>'
    active = '<a href="javascript:go()" onclick="go()">go</a><script>go()</script><img src="a.png">'
    page = soup(rendered(tmp_path, showing({"text/html": styled + drawing + active})))
    output = page.select_one(".output")
    assert "pink" in output.style.string
    assert output.select(re.search(r"#\w+", output.style.string)[0])[0].text == "2"
    assert output.rect.attrs == {"width": "4", "stroke-width": "2", "fill": "red"}
    assert "go()" not in str(output)
    assert "[not embedded: a.png]" in output.text


@pytest.fixture
def pages(tmp_path):
    findings = [STAGED, GOOD, BAD, Finding("A note.")]
    picture = base64.b64encode(png(Picture(figsize=(9.2, 2)), dpi=100)).decode()
    tables = (
        html_table(["a_long_column_name"] * 8, [[*range(7), "a few words " * 5]]),
        html_table(["op"], [["exp"]]),
    )
    html = [{"text/html": x} for x in (*tables, *(each._repr_html_() for each in findings))]
    return rendered(tmp_path, showing({"image/png": picture}, *html)), render_index(
        [report(*findings)], 2
    )


@pytest.mark.browser
@pytest.mark.parametrize(("theme", "ground"), [("light", 255), ("dark", 15)])
def test_all_text_is_legible_in_both_themes(chromium, pages, theme, ground):
    tab = chromium.new_page(color_scheme=theme)
    for text in pages:
        tab.set_content(text)
        assert f"rgb({ground}," in tab.evaluate("getComputedStyle(document.body).backgroundColor")
        contrast, where = tab.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, where


@pytest.mark.browser
def test_on_a_phone_a_picture_enlarges_and_only_a_cut_table_says_so(chromium, pages):
    tab = chromium.new_page(viewport={"width": 400, "height": 800})
    tab.set_content(pages[0])
    assert tab.locator("img").bounding_box()["width"] < 400
    tab.locator("img").click()
    assert tab.locator("img").bounding_box()["width"] >= 860
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    assert tab.locator("td", has_text="a few words").bounding_box()["width"] > 250
    cues = "all => all.slice(0, 2).map(each => getComputedStyle(each, '::before').visibility)"
    assert tab.locator(".output").evaluate_all(cues) == ["visible", "hidden"]
