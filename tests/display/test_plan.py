import pytest

from accuracy import AccuracyError
from accuracy.display.reports.plan import Settings, plan

PARAMETERS = """
name = "exp"  # a comment with = in it
sizes = [1, 2]
atol = 0.5
count: int = 3
fast = False
extra = None
"""


@pytest.fixture
def notebook(tmp_path, write_notebook):
    return str(write_notebook(tmp_path / "mine.ipynb", "pass", parameters=PARAMETERS))


def test_no_name_means_the_numbered_notebooks_in_order():
    numbers = [int(job.name[:2]) for job in plan([], Settings())]
    assert numbers == list(range(1, max(len(numbers), 9) + 1))


@pytest.mark.parametrize("name", ["2", "02", "half-precision", "02-half-precision.ipynb"])
def test_a_bundled_notebook_is_found_by_number_or_name(name):
    assert [job.name for job in plan([name], Settings())] == ["02-half-precision"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("name", "010", "010"),
        ("name", "clamp(x, 0, 1)", "clamp(x, 0, 1)"),
        ("sizes", "8", [8]),
        ("sizes", "[8, 16]", [8, 16]),
        ("atol", "1e-3", 0.001),
        ("atol", "2", 2.0),
        ("count", "1e3", 1000),
        ("fast", "yes", True),
        ("extra", "{dim: -1}", {"dim": -1}),
    ],
)
def test_a_value_takes_the_type_of_its_default(notebook, name, text, value):
    (job,) = plan([notebook], Settings({name: text}))
    assert repr(job.parameters) == repr({name: value})


def test_a_misspelt_parameter_lists_the_real_ones(notebook):
    with pytest.raises(AccuracyError, match=r"did you mean sizes.*name, sizes, atol, count, fast"):
        plan([notebook], Settings({"size": "3"}))


@pytest.mark.parametrize(("name", "text"), [("atol", "small"), ("atol", "0,5"), ("fast", "maybe")])
def test_a_value_of_the_wrong_type_is_refused(notebook, name, text):
    with pytest.raises(AccuracyError, match=f"parameter {name} takes"):
        plan([notebook], Settings({name: text}))


def test_a_grid_runs_every_combination_under_its_own_name(notebook):
    jobs = plan([notebook], Settings({"count": "7"}, {"name": "a/b, a:b", "atol": "1,2"}))
    expected = [(name, atol, 7) for name in ("a/b", "a:b") for atol in (1, 2)]
    assert [tuple(j.parameters[k] for k in ("name", "atol", "count")) for j in jobs] == expected
    assert len({job.name for job in jobs}) == 4
    assert not any("/" in job.name for job in jobs)


def test_runs_of_one_notebook_are_titled_by_what_differs(notebook, tmp_path):
    jobs = plan([notebook, "start"], Settings({"count": "7"}, {"name": "x + y, x * y"}))
    titles = ["mine (name = x + y)", "mine (name = x * y)", "A five-minute start"]
    assert [job.title for job in jobs] == titles
    (file := tmp_path / "batch.yaml").write_text(
        "reports: [mine.ipynb, {notebook: mine.ipynb, sizes: [3]}]"
    )
    titles = ["mine (sizes = 1, 2)", "mine (sizes = 3)"]
    assert [job.title for job in plan([], Settings(), file)] == titles


def test_long_paths_in_a_grid_keep_their_ends_in_the_file_names(notebook):
    paths = ",".join(f"{'deep/' * 30}{name}.log" for name in ("cpu", "gpu"))
    names = [job.name for job in plan([notebook], Settings(grid={"name": paths}))]
    assert [(len(name), name[-7:]) for name in names] == [(100, "cpu.log"), (100, "gpu.log")]


def test_a_huge_grid_is_refused_before_it_is_built(notebook):
    many = ",".join(map(str, range(10_000)))
    with pytest.raises(AccuracyError, match="more than 1,000 runs"):
        plan([notebook], Settings(grid={"count": many, "atol": many, "name": many}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_report_which_overrides_the_file(notebook, tmp_path, encoding):
    file = tmp_path / "batch.yaml"
    text = (
        "parameters: {name: common, atol: 1e-3, count: 1}\n"
        "reports:\n"
        "  - notebook: mine.ipynb\n"
        "    parameters: {name: no, count: 2}\n"
        "    grid: {sizes: [[1], [2, 3]]}\n"
    )
    file.write_text(text, encoding=encoding, newline="\r\n")
    assert [job.parameters for job in plan([], Settings({"count": "3"}), file)] == [
        {"name": "no", "atol": 0.001, "count": 3, "sizes": sizes} for sizes in ([1], [2, 3])
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("{name: 1.10, count: 010, atol: 1e-3}", {"name": "1.10", "count": 10, "atol": 0.001}),
        ("{name: no, fast: no, extra: no}", {"name": "no", "fast": False, "extra": "no"}),
        ("{atol: .inf, count: none, fast: 'On'}", {"atol": 1e999, "count": None, "fast": True}),
        ("{count: !!int 3, name: !!python/name:os.getcwd a}", {"count": 3, "name": "a"}),
        ("extra: [010, '010', 1.0, ~, 12:30]", {"extra": [10, "010", 1.0, None, "12:30"]}),
        (
            "extra: {a: &a {x: 1}, b: {<<: *a, y: 2}}",
            {"extra": {"a": {"x": 1}, "b": {"x": 1, "y": 2}}},
        ),
    ],
)
def test_yaml_is_read_as_it_was_meant(notebook, tmp_path, text, values):
    (tmp_path / "a.yaml").write_text(text)
    (job,) = plan([notebook], Settings(), tmp_path / "a.yaml")
    assert repr(job.parameters) == repr(values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b\n", "again on line 2"),
        ("grid:\n\tname: [a]\n", "not valid YAML on line 2"),
        ("- name\n", "name: value"),
        ("", "sets nothing"),
        ("reports:\n  - grid: {}\n", "needs a line 'notebook"),
        ("a: &a [*a]\n", "expands to over"),
        (
            "".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9 if n else 1}]\n" for n in range(12)),
            "expands to over",
        ),
    ],
)
def test_a_bad_yaml_file_is_explained(notebook, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(AccuracyError, match=message):
        plan([notebook], Settings(), tmp_path / "bad.yaml")


def test_a_damaged_notebook_is_explained(tmp_path):
    (tmp_path / "cut.ipynb").write_text('{"cells": [')
    with pytest.raises(AccuracyError, match="not a readable notebook"):
        plan([str(tmp_path / "cut.ipynb")], Settings())
