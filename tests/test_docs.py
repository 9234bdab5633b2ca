"""The manual's examples print what it shows, its commands exist, and its links lead somewhere.

A page's `python` blocks run in order, as one file named example.py. What a block prints must stand
in a `text` block right after it. An `sh` block runs if a `text` block follows it. A `py` block does
not run, but if its first line is a comment with a file's name, it is saved under that name.

Outputs are compared word by word, and `...` stands for anything. Figures must agree to 1%. Where
they depend on the CPU's kernels, a comment above the output sets another tolerance:
`<!-- figures depend on the CPU: within 25% -->`.
"""

import importlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer

import accuracy
from accuracy.cli import build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
INDEX = ROOT / "docs" / "index.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

TOLERANCE = 0.01
FENCE = re.compile(
    r"^```(?P<language>\w*)\n(?P<code>(?:(?!```).*\n)*)```$"
    r"(?:\s+(?:<!-- figures depend on the CPU: within (?P<percent>\d+)% -->\s+)?"
    r"^```text\n(?P<shown>(?:(?!```).*\n)*)```$)?",
    re.M,
)
#: Digits in a name, as in `float16`, and a line's number, as in `example.py:12`, count as words.
FIGURE = r"(?<![\w.:])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?"


@dataclass
class Block:
    language: str
    code: str
    shown: str | None
    tolerance: float


def blocks(page, *languages):
    return [
        Block(language, code, shown or None, int(percent) / 100 if percent else TOLERANCE)
        for language, code, percent, shown in FENCE.findall(page.read_text("utf-8"))
        if not languages or language in languages
    ]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def agrees(printed, shown, tolerance):
    pieces = re.split(rf"(\.\.\.|\s+|{FIGURE})", shown.strip())
    patterns, figures = [], []
    for piece, between in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        patterns.append(re.escape(piece))
        if between == "...":
            patterns.append(".*?")
        elif between.isspace():
            patterns.append(r"\s+")
        elif between:
            patterns.append(f"({FIGURE})")
            figures.append(between)
    match = re.fullmatch("".join(patterns), printed.strip(), re.S)
    return match is not None and all(
        math.isclose(*(float(x.replace(",", "")) for x in pair), rel_tol=tolerance)
        for pair in zip(match.groups(), figures, strict=True)
    )


def run(command, folder):
    """In a process of its own, since examples register backends and operators."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "80"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    done.stdout = done.stdout.replace(f"{folder}{os.sep}", "")
    return done


def outputs(page, folder):
    """Each block that runs, with what it prints."""
    (folder / "notebooks").symlink_to(ROOT / "notebooks")
    for block in blocks(page, "py"):
        if name := re.match(r"# (\w+\.py)\n", block.code):
            (folder / name[1]).write_text(block.code, "utf-8")
    if examples := blocks(page, "python"):
        script = "".join(f"{block.code}print(end='\\0')\n" for block in examples)
        (folder / "example.py").write_text(script, "utf-8")
        done = run(f"{shlex.quote(sys.executable)} example.py", folder)
        assert done.returncode == 0, done.stderr
        yield from zip(examples, done.stdout.split("\0")[:-1], strict=True)
    for block in blocks(page, "sh"):
        if block.shown:
            done = run(block.code, folder)
            assert done.returncode in (0, 1), done.stderr  # 1 is a failed gate or test
            yield block, done.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(x.language == "python" or x.shown for x in blocks(page))],
    ids=lambda page: page.name,
)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    stale = [
        f"{block.code}\nprints\n{printed}\nbut the page shows\n{block.shown}"
        for block, printed in outputs(page, tmp_path)
        if not agrees(printed, block.shown or "", block.tolerance)
    ]
    assert not stale, "\n".join(stale)


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("mine is   wrong: 1,005 of float16 at a.py:120 by -2.51e-07, then some more", True),
        ("mine is right: 1,000 of float16 at a.py:120 by -2.5e-07, then some", False),
        ("mine is wrong: 1,020 of float16 at a.py:120 by -2.5e-07, then some", False),
        ("mine is wrong: 1,000 of float32 at a.py:120 by -2.5e-07, then some", False),
        ("mine is wrong: 1,000 of float16 at a.py:121 by -2.5e-07, then some", False),
        ("mine is wrong: 1,000 of float16 at a.py:120 by 2.5e-07, then some", False),
        ("mine is wrong: 1,000 of float16 at a.py:120 by -2.5e-08, then some", False),
        ("and mine is wrong: 1,000 of float16 at a.py:120 by -2.5e-07, then some", False),
    ],
)
def test_a_stale_word_or_figure_is_noticed(printed, same):
    shown = "mine is wrong: 1,000 of float16 at a.py:120 by -2.5e-07, then ..."
    assert agrees(printed, shown, TOLERANCE) == same


@each_page
def test_no_output_escapes_the_comparison(page):
    assert "```" not in prose(page)
    for block in blocks(page):
        assert block.language in ("python", "py", "sh", "toml", "yaml"), block.code
        assert block.language in ("python", "sh") or not block.shown, block.shown
        assert block.language == "python" or "print(" not in block.code, block.code
        assert not re.search(r"print\(.*#", block.code), block.code


@each_page
def test_the_commands_and_their_options_exist(page):
    commands = typer.main.get_command(build_app()).commands
    lines = "".join(block.code for block in blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("accuracy ")):
        _, name, *words = shlex.split(line, comments=True)
        known = {x for option in commands[name].params for x in option.opts + option.secondary_opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\(((?!https?:)[^) ]+)\)", re.sub(r"`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in anchors, link


def test_every_page_is_listed_and_every_public_name_is_described():
    assert [page.name for page in PAGES[1:] if f"({page.name})" not in prose(INDEX)] == [INDEX.name]
    api = prose(ROOT / "docs" / "api.md")
    names = [*accuracy.__all__, *accuracy.metrics.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", api)]


def test_the_examples_and_the_notebooks_use_only_public_names():
    public = {"accuracy.inputs.expressions.parse_function"}
    for module in ("accuracy", "accuracy.floats", "accuracy.metrics", "accuracy.display.notebook"):
        public |= {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    cells = [cell for path in NOTEBOOKS for cell in json.loads(path.read_text("utf-8"))["cells"]]
    code = "\n".join(
        ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        + [block.code for page in PAGES for block in blocks(page, "python", "py")]
    )
    used = set(re.findall(r"(?<!from )\baccuracy\.(?:floats\.|metrics\.)?\w+", code))
    used |= {f"accuracy.{x}" for x in re.findall(r"(?<![\w.])(?:floats|metrics)\.\w+", code)}
    for module, names in re.findall(r"from (accuracy\S*) import (.*)", code):
        used |= {f"{module}.{name}" for name in names.split(", ")}
    assert "accuracy.display.notebook.finding" in used
    assert used - public == set()
