"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import accuracy
from accuracy.cli import build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def run_examples(page, folder):
    """In a process of its own, since examples register backends and operators."""
    script = folder / "examples.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_readme_shows_its_examples_real_output(tmp_path):
    def without_figures(text):  # they depend on the device
        return [re.findall(r"[a-z_]{3,}", line)[:3] for line in text.splitlines()]

    printed, (shown,) = run_examples(PAGES[0], tmp_path), blocks(PAGES[0], "text")
    assert without_figures(printed) == without_figures(shown)


@each_page
def test_the_commands_and_their_options_exist(page):
    commands = typer.main.get_command(build_app()).commands
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("accuracy ")):
        _, name, *words = shlex.split(line, comments=True)
        known = {x for option in commands[name].params for x in option.opts + option.secondary_opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\(((?!https?:)[^) ]+)\)", re.sub(r"`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_every_page_is_listed_and_every_public_name_is_described():
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in prose(PAGES[0])]
    api = prose(ROOT / "docs" / "api.md")
    names = [*accuracy.__all__, *accuracy.metrics.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", api)]
