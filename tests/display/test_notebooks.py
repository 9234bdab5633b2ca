"""Every bundled notebook runs, by the command that users type, and its page opens offline."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

from accuracy.display.notebook import ulps
from accuracy.display.reports.catalog import bundled_folder

NAMES = sorted(path.stem for path in bundled_folder().glob("*.ipynb"))


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standard")
    command = [sys.executable, "-m", "accuracy", "report", "--json", "--timeout", "600"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return folder / "reports", {each["name"]: each for each in json.loads(done.stdout)["reports"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_kept_without_outputs_and_has_parameters(name):
    node = nbformat.read(bundled_folder() / f"{name}.ipynb", as_version=4)
    nbformat.validate(node)
    assert not any(cell.get("outputs") for cell in node.cells)
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in node.cells) == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_and_gives_findings_pictures_and_data(standard, name):
    out, reports = standard
    report = reports[name]
    assert report["error"] is None
    assert report["findings"]
    assert report["data"]
    assert all((out / path).stat().st_size for path in report["data"])
    page = (out / report["page"]).read_text(encoding="utf-8")
    assert 'src="data:image/png' in page
    # No progress bar is left behind as a widget.
    source = (bundled_folder() / f"{name}.ipynb").read_text(encoding="utf-8")
    assert page.count("This part is interactive") == source.count("accuracy.explore(")
    assert not re.search(r"[Pp]ress <strong>|click the", page)


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("01-start", "narrow_accumulator"),
        ("04-extremes", "on `planted` fails"),
        ("05-float64-leak", "precision_leak"),
        ("07-model", "block2.rotary"),
        ("04-extremes", "`textbook`"),
        ("09-triage", "returned garbage"),
        ("10-formats", "12 dB: `planted: ties away from zero`"),
        ("11-check", "“a norm that adds its bias first” fails"),
    ],
)
def test_a_notebook_finds_the_fault_that_it_plants(standard, name, planted):
    found = [each for each in standard[1][name]["findings"] if planted in each["text"]]
    assert found
    assert all(each["example"] for each in found)


@pytest.mark.parametrize("name", [name for name in NAMES if name[:2] not in ("02", "04", "08")])
def test_nothing_staged_fails_a_check(standard, name):
    """Those three find real errors of PyTorch's."""
    real = [each["ok"] for each in standard[1][name]["findings"] if not each["example"]]
    assert True in real
    assert False not in real


def test_findings_give_the_figures_of_their_tables(standard):
    out, reports = standard
    said = {name: " ".join(f["text"] for f in each["findings"]) for name, each in reports.items()}
    plane = pd.read_csv(out / "04-extremes-data/plane.csv", index_col="backend")
    assert f"of `eager` is {ulps(plane.max_finite_ulp['eager'])} ULP" in said["04-extremes"]
    errors = pd.read_csv(out / "02-half-precision-data/errors.csv")
    assert f"is {ulps(errors.max_finite_ulp.max())} ULP" in said["02-half-precision"]
    assert f"reaches {ulps(2.0**53)} ULP" in said["05-float64-leak"]  # zero, for all of 53 bits
    assert "This is a sample" in said["08-survey"]
    assert "does not pass" not in said["08-survey"]  # which would count a failure twice
    assert re.search(r"made up.*: 8 \(5 in .*; 3 whose operator", said["09-triage"])


@pytest.mark.browser
def test_the_pages_make_no_request_and_log_no_error(standard, chromium):
    out, reports = standard
    page = chromium.new_page(viewport={"width": 1100, "height": 800})
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    urls = [
        (out / name).as_uri() for name in ("index.html", *(r["page"] for r in reports.values()))
    ]
    for url in urls:
        page.goto(url)
        assert page.evaluate("document.images.length")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), url
        assert not page.locator(".highlight").first.is_visible()
    assert [url for url in requests if not url.startswith("data:")] == urls
    assert errors == []
