"""`accuracy lab`, and the explorers in the JupyterLab that it starts."""

import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

from accuracy.cli import main
from accuracy.display.notebook import sample

PATIENCE = 240  # seconds; a kernel imports torch while other tests hold the cores
MINE = "import accuracy\naccuracy.explore()"
SURVEY = """import accuracy, torch
cases = {fn.__name__: (fn, [torch.linspace(0, 1, 50)]) for fn in (torch.exp, torch.sin)}
accuracy.explore(accuracy.survey(cases=cases, backends=["eager"], workers=1))
"""
KERNEL = """import accuracy, torch
torch.manual_seed(0)
def kernel(a, b):
    c = accuracy.floats.round(a, "tf32").float() @ b
    c[20, 10], c[70, 90] = 1000, 100
    return c
accuracy.explore(accuracy.compare(torch.mm, *torch.randn(2, 96, 96), backends={"mine": kernel}))
"""
MODEL = """import copy
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.SiLU()) for _ in range(3)))
port = copy.deepcopy(model)
port[1][1].forward = lambda x: x * torch.sigmoid(1.05 * x)
accuracy.explore(accuracy.explain(model, torch.randn(4, 8), backend=port))
"""
WATCH = """model = nn.Sequential(nn.Identity(), nn.Linear(1, 1, bias=False)).half()
nn.init.constant_(model[1].weight, 1000)
with accuracy.watch(model) as watch:
    for size in (1, 20, 100):
        model(torch.full((1, 1), size).half())
accuracy.explore(watch)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory, write_notebook):
    """A server on a folder where the user has already edited one notebook."""
    home = tmp_path_factory.mktemp("lab")
    (folder := home / "mine").mkdir()
    write_notebook(folder / "02-half-precision.ipynb", MINE)
    write_notebook(folder / "survey.ipynb", SURVEY)
    write_notebook(folder / "kernel.ipynb", KERNEL, MODEL, WATCH)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (config := home / "JUPYTER_CONFIG_DIR").mkdir()
    # JupyterLab's own checks for news and updates would leave this machine.
    (config / "jupyter_server_config.py").write_text(
        "c.LabApp.news_url = None\n"
        "c.LabApp.check_for_updates_class = 'jupyterlab.NeverCheckForUpdate'\n"
        "c.LabApp.extension_manager = 'readonly'\n"
        "c.LabApp.expose_app_in_browser = True\n"
    )
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in places}
    command = [sys.executable, "-m", "accuracy", "lab", "mine", "--no-browser", f"--port={port}"]
    with open(log := home / "log", "w") as stream:
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=stream, stderr=stream)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"127\.0\.0\.1:\d+/\S*token=([0-9a-f]+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield folder, f"http://127.0.0.1:{port}", found[1]
    finally:
        server.terminate()
        server.wait(PATIENCE)


@pytest.fixture
def run(lab, chromium):
    """Opens a notebook, runs it, and returns the page."""
    _, address, token = lab
    page = chromium.new_page(viewport={"width": 1400, "height": 1300})
    page.set_default_timeout(1000 * PATIENCE)

    def run(name):
        page.goto(f"{address}/lab/workspaces/{name[:2]}/tree/{name}?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        page.locator(".jp-Notebook .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        page.locator(".accuracy, .jp-OutputArea [data-mime-type$=stderr]").first.wait_for()
        return page

    yield run
    page.close()


def expect_text(page, text):
    page.locator(".accuracy").get_by_text(text).first.wait_for()


def test_lab_copies_the_notebooks_and_keeps_the_users_edits(lab):
    folder, _, _ = lab
    assert len(list(folder.glob("0*.ipynb"))) == 9
    assert os.access(folder / "01-start.ipynb", os.W_OK)
    assert "Errors in float16" not in (folder / "02-half-precision.ipynb").read_text()


def test_lab_asks_for_its_token(lab):
    _, address, token = lab
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{address}/api/contents?token={token}") as reply:
        assert b"01-start.ipynb" in reply.read()
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{address}/api/contents")


def test_lab_refuses_a_file_as_its_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["lab", str(tmp_path / "file")]) == 2
    assert "give a folder" in capsys.readouterr().err


@pytest.mark.browser
def test_the_plot_follows_the_function_the_dtype_and_the_mouse(run, tmp_path):
    page = run("02-half-precision.ipynb")
    image = page.locator(".accuracy img:visible").first
    pictures = [image.screenshot()]

    def expect_new_picture(action):
        before = image.get_attribute("src")
        action()
        page.locator(f".accuracy img:visible:not([src='{before}'])").first.wait_for()
        page.wait_for_function(
            "[...document.querySelectorAll('.accuracy-status')].every(s => !s.innerText)"
        )
        picture = image.screenshot()
        assert picture not in pictures
        pictures.append(picture)

    expect_new_picture(lambda: page.get_by_label("Function", exact=True).last.select_option("exp"))
    expect_new_picture(lambda: page.get_by_label("dtype").select_option("bfloat16"))
    box = image.bounding_box()
    point = page.locator(".accuracy tr", has_text="input x").locator("td").first
    for across, sign in ((0.2, -1), (0.9, 1)):
        spot = box["x"] + across * box["width"], box["y"] + box["height"] / 2
        expect_new_picture(lambda spot=spot: page.mouse.click(*spot))
        assert sign * float(point.inner_text()) > 1
    expect_new_picture(page.get_by_role("button", name="Zoom in").click)
    assert float(page.get_by_role("textbox", name="From").input_value()) > 0

    page.get_by_label("or type").fill("gelo(x)")
    page.keyboard.press("Enter")
    expect_text(page, "did you mean gelu")

    page.get_by_label("or type").fill("x * 3")
    page.keyboard.press("Enter")
    image.wait_for()
    expect_new_picture(lambda: page.get_by_label("Function", exact=True).last.select_option("sin"))
    pictures.clear()
    expect_new_picture(lambda: page.get_by_label("or type").press("Enter"))
    assert page.get_by_label("Function", exact=True).last.input_value() == "typed →"

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    page.locator(".accuracy img:visible").wait_for()
    page.locator(".accuracy-sections button", has_text="Log").click()
    # Over the 10 MB that Jupyter takes by default.
    log = b"collecting tests, none of which has failed so far\n" * 220_000
    (path := tmp_path / "long.log").write_bytes(log + sample("failing-tests.log").read_bytes())
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload a log").click()
    chooser.value.set_files(path)
    expect_text(page, "1 to 8 of 8")
    page.locator(".accuracy button:visible", has_text="Replay").nth(1).click()
    expect_text(page, "Eager was right")
    page.locator(".accuracy img:visible").wait_for()


@pytest.mark.browser
def test_a_filtered_survey_row_opens_as_a_comparison(run):
    page = run("survey.ipynb")
    expect_text(page, "1 to 2 of 2")
    page.get_by_label("Operator").fill("sin")
    expect_text(page, "1 to 1 of 1")
    page.locator(".accuracy button:visible", has_text="Open").click()
    expect_text(page, re.compile(r"sin.* against the precise result"))
    page.locator(".accuracy img:visible").wait_for()


def click_in(area, across, down):
    """With the mouse, at these shares of its width and height."""
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    area.page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])


@pytest.mark.browser
def test_a_kernel_a_model_and_a_watched_run_are_explored(run):
    page = run("kernel.ipynb")
    kernel, model, watched = (page.locator(".jp-CodeCell").nth(place) for place in range(3))
    kernel.get_by_text("In view: 9,216 of").wait_for()
    kernel.locator("tr", has_text="1000.0").wait_for()
    click_in(kernel.locator(".accuracy-cells"), 90.5 / 96, 70.5 / 96)
    kernel.locator("tr", has_text="100.0").wait_for()
    assert kernel.get_by_label("Element").input_value() == "70, 90"
    kernel.get_by_label("Numerics").select_option("also tf32")
    kernel.get_by_text("Beyond the budget in all: 2.").wait_for()
    for count in (144, 4, 1):
        kernel.get_by_role("button", name="Zoom in").click()
        kernel.get_by_text(f"In view: {count} of").wait_for()
    kernel.get_by_role("button", name="Reproducer").click()
    with page.expect_download() as download:
        kernel.get_by_role("link", name="Download reproducer.py").click()
    with pytest.raises(AssertionError, match="the fault is still there"):
        exec(download.value.path().read_text(), {})
    kernel.get_by_label("Backend").select_option("eager")
    kernel.get_by_text("Beyond the budget in all: 0.").wait_for()

    for cell in (model, watched):
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        cell.locator(".accuracy").first.wait_for()
    model.get_by_text("1.1 (SiLU)", exact=True).wait_for()
    model.get_by_text("Beyond the budget in all: 32.").wait_for()
    click_in(model.locator(".accuracy-node", has_text="Linear"), 0.5, 0.5)
    model.get_by_text("1.0 (Linear)", exact=True).wait_for()
    model.get_by_text("Beyond the budget in all: 0.").wait_for()
    model.get_by_role("button", name="Advice").click()
    model.get_by_text("There is no advice").wait_for()

    watched.get_by_text("At step 2,").wait_for()
    click_in(watched.locator(".accuracy-node").first, 0.5, 0.5)
    watched.get_by_text("At step 2,").wait_for(state="detached")
    click_in(watched.locator(".accuracy-cells").first, 0.5, 0.75)
    watched.get_by_text("At step 2,").wait_for()
