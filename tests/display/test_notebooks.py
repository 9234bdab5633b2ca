"""Every bundled notebook runs, by the command that users type, and its page opens offline."""

import json
import os
import subprocess
import sys

import nbformat
import pytest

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


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("01-start", "narrow_accumulator"),
        ("04-extremes", "on `planted` fails"),
        ("05-float64-leak", "precision_leak"),
        ("07-model", "block2.rotary"),
        ("10-formats", "12 dB: `example: ties away from zero`"),
        ("11-check", "`example: a norm that adds its bias first` fails"),
    ],
)
def test_a_notebook_finds_the_fault_that_it_plants(standard, name, planted):
    assert any(planted in finding["text"] for finding in standard[1][name]["findings"])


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
