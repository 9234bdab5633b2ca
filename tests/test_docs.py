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
INDEX = ROOT / "docs" / "index.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def gist(text):
    """The first words of each line. Figures, and which verdict passes, depend on the machine."""
    lines = text.strip().replace("within_budget", "accurate").splitlines()
    return [
        re.findall(r"[a-z_]{3,}", line)[:2] for line in lines if "rounding explains" not in line
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    """In a process of their own, since examples register backends and operators."""
    pattern = r"^```python\n(.*?)^```$(?:\s+^```text\n(.*?)^```$)?"
    examples = re.findall(pattern, page.read_text("utf-8"), re.M | re.S)
    script = tmp_path / "examples.py"
    script.write_text("".join(f"{code}print(end='\\0')\n" for code, _ in examples), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (_, shown), printed in zip(examples, done.stdout.split("\0")[:-1], strict=True):
        if shown:
            assert gist(printed) == gist(shown), printed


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
    assert [page.name for page in PAGES[1:] if f"({page.name})" not in prose(INDEX)] == [INDEX.name]
    api = prose(ROOT / "docs" / "api.md")
    names = [*accuracy.__all__, *accuracy.metrics.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", api)]
