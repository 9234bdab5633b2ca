import json
import signal
import subprocess
import sys
import time

import nbformat
import pandas as pd
import psutil
import pytest
import torch
from bs4 import BeautifulSoup

import accuracy
from accuracy.cli import main
from accuracy.display.notebook import DATA_FOLDER, keep, table
from accuracy.errors import AccuracyError
from accuracy.studies.atomic import locked

FINDING = """
import pandas as pd
from accuracy.display.notebook import finding, keep
finding(f"`{word}` has {len(word)} letters", ok=len(word) < 5)
keep(pd.DataFrame({"word": [word]}), "words")
"""
# What users' notebooks commonly hold: a chart library's script, a logo, a web font.
ONLINE = """
from IPython.display import HTML
HTML('<script src="chart.js"></script><img src="logo.png"><style>@import "font.css";</style>kept')
"""


def page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@pytest.fixture(scope="module")
def batch(tmp_path_factory, write_notebook):
    """A failing notebook and a grid of two, run together on a local cluster."""
    folder = tmp_path_factory.mktemp("batch")
    (folder / "beside.txt").write_text("a neighbour")
    reads = "print(open('beside.txt').read())"
    good = write_notebook(
        folder / "good.ipynb", FINDING, ONLINE, reads, parameters='word = ""', prose="# Words"
    )
    bad = write_notebook(folder / "bad.ipynb", "print('before')", "1 / 0", "print('af' + 'ter')")
    out = folder / "out"
    arguments = [str(bad), str(good), "-g", "word=exp,<b>gelu</b>", "--out", str(out)]
    return main(["report", *arguments, "--workers", "2"]), out


def test_a_failing_notebook_is_shown_as_failed_and_the_others_still_run(batch):
    status, out = batch
    assert status == 1
    cards = page(out / "index.html").select(".card")
    assert ["failed" in card["class"] for card in cards] == [True, False, False]
    assert "ZeroDivisionError" in cards[0].text
    printed = [each.text.strip() for each in page(out / "bad.html").select("main > pre")]
    assert "before" in printed
    assert "after" not in printed


def test_the_index_lists_findings_as_text_and_links_to_the_data(batch):
    _, out = batch
    index = page(out / "index.html")
    findings = [
        [part.text for part in item.select("span")] for item in index.select(".findings li")
    ]
    assert findings == [["ok", "exp has 3 letters"], ["not ok", "<b>gelu</b> has 11 letters"]]
    links = {link["href"] for link in index.select("a")}
    assert {"good-exp.html", "good-exp.ipynb", "good-exp-data/words.csv"} <= links
    assert all((out / link).is_file() for link in links)
    assert pd.read_csv(out / "good-exp-data/words.csv").word.tolist() == ["exp"]


def test_grid_runs_have_their_own_titles_and_downloads(batch):
    _, out = batch
    titles = ["Words (word = exp)", "Words (word = <b>gelu</b>)"]
    index = page(out / "index.html")
    assert [each.text for each in index.select(".card h2")[1:]] == titles
    report = page(out / "good-exp.html")
    assert report.title.text == report.h1.text == titles[0]
    assert len({link["download"] for link in index.select("a[href$='words.csv']")}) == 2


def test_code_is_folded_and_nothing_is_fetched(batch):
    report = page(batch[1] / "good-exp.html")
    assert report.select(".highlight")
    assert not report.select("details[open], script, img[src='logo.png']")
    assert all(code.find_parent("details") for code in report.select(".highlight"))
    assert "kept" in report.select(".output")[-1].text
    assert "font.css" not in str(report.select(".output")[-1])


def test_a_notebook_runs_in_its_own_folder_and_is_left_as_it_was(batch):
    _, out = batch
    executed = nbformat.read(out / "good-exp.ipynb", as_version=4)
    assert executed.cells[-1].outputs[0].text == "a neighbour\n"
    assert not nbformat.read(out.parent / "good.ipynb", as_version=4).cells[-1].outputs


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        ("import os; os._exit(1)", [], "the kernel died"),
        ("import time; time.sleep(600)", ["--timeout", "3"], "more than 3 s"),
    ],
)
def test_a_crash_or_a_hang_is_a_failed_report(
    tmp_path, write_notebook, capsys, source, options, error
):
    notebook = write_notebook(tmp_path / "mine.ipynb", source)
    assert main(["report", str(notebook), "-o", str(tmp_path / "out"), "--json", *options]) == 1
    assert error in json.loads(capsys.readouterr().out)["reports"][0]["error"]


def test_ctrl_c_ends_the_batch_and_its_kernel_and_keeps_what_is_done(tmp_path, write_notebook):
    waits = "import os, time; os.mkdir(f'kernel-{os.getpid()}'); time.sleep(600)"
    for name, source in (("a", "pass"), ("b", waits), ("c", "pass")):
        write_notebook(tmp_path / f"{name}.ipynb", source)
    # A shell's background job inherits an ignored SIGINT.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from accuracy.cli import main; sys.exit(main(['report', '.', '--workers', '1']))"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as batch:
        while not (mark := next(tmp_path.glob("kernel-*"), None)):
            assert batch.poll() is None
            time.sleep(0.1)
        batch.send_signal(signal.SIGINT)
    assert batch.returncode == 130
    assert not psutil.pid_exists(int(mark.name.removeprefix("kernel-")))
    assert "1 report, 2 not finished" in page(tmp_path / "reports/index.html").text


def test_only_check_turns_a_finding_into_a_status_and_a_rerun_may_overwrite(
    tmp_path, write_notebook
):
    notebook = write_notebook(tmp_path / "mine.ipynb", FINDING, parameters='word = "softplus"')
    arguments = ["report", str(notebook), "--out", str(tmp_path / "out")]
    assert main(arguments) == 0
    assert main([*arguments, "--check"]) == 1


def test_findings_outlive_the_output_that_showed_them(tmp_path, write_notebook):
    loop = """
from IPython.display import clear_output
from accuracy.display.notebook import finding
for step in range(3):
    clear_output(wait=step == 2)
    finding(f"step {step}", ok=step > 0)
"""
    notebook = write_notebook(tmp_path / "mine.ipynb", loop, "%%capture\nfinding('captured')")
    out = tmp_path / "out"
    assert main(["report", str(notebook), "--out", str(out), "--check"]) == 1
    index, report = (
        [item.text for item in page(out / name).select(".findings span:not(.badge)")]
        for name in ("index.html", "mine.html")
    )
    assert index == ["step 0", "step 1", "step 2", "captured"]
    assert report == ["step 0", "step 1", "captured"]
    assert not (out / "mine-data").exists()


@pytest.mark.parametrize(
    ("cells", "early"),
    [
        (["import sys; sys.exit(0)", "print('never')"], True),
        (["raise SystemExit", "print('never')"], True),
        (["print('all')", "import sys; sys.exit(0)", ""], False),
    ],
)
def test_an_exit_fails_a_notebook_that_has_cells_left(tmp_path, write_notebook, cells, early):
    passes = "from accuracy.display.notebook import finding; finding('fine', ok=True)"
    notebook = write_notebook(tmp_path / "mine.ipynb", passes, *cells)
    assert main(["report", str(notebook), "--out", str(tmp_path / "out"), "--check"]) == early
    for name in ("index.html", "mine.html"):
        assert ("1 code cell did not run" in page(tmp_path / "out" / name).text) == early


def test_a_name_kept_again_loses_nothing_and_a_rerun_adds_nothing(tmp_path, write_notebook):
    keeps = """
import pandas as pd
from accuracy.display.notebook import keep
for place, name in enumerate(["t", "t", "T", "t-2"]):
    keep(pd.DataFrame({"place": [place]}), name)
"""
    notebook = write_notebook(tmp_path / "mine.ipynb", keeps)
    for _ in range(2):
        assert main(["report", str(notebook), "--out", str(tmp_path / "out")]) == 0
        files = (tmp_path / "out/mine-data").iterdir()
        kept = {path.stem: pd.read_csv(path).place.item() for path in files}
        assert kept == {"t": 0, "t-2": 1, "T-3": 2, "t-2-2": 3}


def test_a_rerun_deletes_only_the_data_that_it_wrote(tmp_path, write_notebook):
    keeps = """
import pandas as pd
from accuracy.display.notebook import keep
keep(pd.DataFrame({"a": [1]}), name)
"""
    notebook = write_notebook(tmp_path / "mine.ipynb", keeps, parameters='name = ""')
    command, data = (
        ["report", str(notebook), "-o", str(tmp_path / "out")],
        tmp_path / "out/mine-data",
    )
    assert main([*command, "-p", "name=first"]) == 0
    (data / "notes.csv").write_text("my notes")
    assert main([*command, "-p", "name=notes"]) == 0
    files = {path.name: path.read_text().split() for path in data.iterdir()}
    assert files == {"notes.csv": ["my", "notes"], "notes-2.csv": ["a", "1"]}


def test_a_folder_that_is_in_use_or_unwritable_is_found_before_any_run(
    tmp_path, write_notebook, capsys
):
    notebook = write_notebook(tmp_path / "mine.ipynb", "open('ran', 'w').close()")
    with locked(tmp_path / "out/index.html", "report"):
        assert main(["report", str(notebook), "-o", str(tmp_path / "out")]) == 2
    assert "another report is writing" in capsys.readouterr().err
    assert main(["report", str(notebook), "-o", str(notebook / "below a file")]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_what_a_forked_process_prints_reaches_the_report(tmp_path, write_notebook):
    forks = """
import multiprocessing, time
child = multiprocessing.get_context("fork").Process(target=print, args=["from", "a fork"])
child.start(); child.join(); time.sleep(1)
"""
    notebook = write_notebook(tmp_path / "mine.ipynb", forks)
    assert main(["report", str(notebook), "-o", str(tmp_path / "out")]) == 0
    assert "from a fork" in page(tmp_path / "out/mine.html").text


def test_results_are_kept_apart_too_and_a_refused_one_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv(DATA_FOLDER, str(tmp_path))
    with pytest.raises(AccuracyError, match="not a result"):
        keep("text", "run")
    for fn in (torch.neg, torch.abs):
        keep(accuracy.compare(fn, torch.ones(2), backends=[]), "run")
    kept = {path.stem: accuracy.load(path).name for path in tmp_path.iterdir()}
    assert kept == {"run": "neg", "run-2": "abs"}


def test_the_users_own_files_are_never_overwritten(tmp_path, write_notebook, capsys):
    notebook = write_notebook(tmp_path / "mine.ipynb", "pass")
    before = notebook.read_bytes()
    assert main(["report", str(notebook), "--out", str(tmp_path)]) == 2
    assert notebook.read_bytes() == before
    (site := tmp_path / "site").mkdir()
    (site / "index.html").write_text("my home page")
    assert main(["report", str(notebook), "--out", str(site)]) == 2
    assert (site / "index.html").read_text() == "my home page"
    assert capsys.readouterr().err.count("would overwrite") == 2


def test_files_are_known_by_their_ending_in_any_case(tmp_path, write_notebook, capsys):
    notebook = write_notebook(tmp_path / "Mine.IPYNB", "pass", parameters="size = 1")
    (settings := tmp_path / "Nightly.YML").write_text("size: 2")
    (tmp_path / "._Mine.ipynb").write_bytes(b"\0\5\26\7")  # as macOS leaves on a shared drive
    for given in (notebook, tmp_path):
        assert main(["report", str(given), str(settings), "--list", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == {"Mine": {"size": 2}}


def test_a_table_tells_a_missing_figure_from_a_nan(capsys):
    figures = pd.Series([0.5, None, float("nan")], dtype=object)
    table(pd.DataFrame({"op": ["exp", "log", None], "distance": figures}))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:] == [["exp", "0.5"], ["log"], ["nan"]]


def test_list_shows_the_parameters_and_runs_nothing(tmp_path, capsys):
    assert main(["report", "start", "--list", "--json", "--out", str(tmp_path / "out")]) == 0
    assert json.loads(capsys.readouterr().out)["01-start"]["dtype"] == "float16"
    assert not (tmp_path / "out").exists()
