import math
from pathlib import Path

import mpmath
import pandas as pd
import pytest

from accuracy.studies import atlas
from accuracy.studies.atlas.tables import CUDA_BOUNDS, whole_steps, with_tables

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stored():
    return pd.read_parquet(ROOT / "data" / "atlas.parquet")


def test_every_function_was_measured_at_every_input(stored):
    wanted = {
        (name, device, dtype)
        for name in atlas.FUNCTIONS
        for device, dtypes in atlas.DTYPES.items()
        for dtype in dtypes
    }
    assert sorted(stored[atlas.KEY].itertuples(index=False, name=None)) == sorted(wanted)
    assert stored[["accuracy", "torch", "hardware"]].notna().all(axis=None)
    measured = stored[stored.status != "unsupported"]
    counts = set(zip(measured["dtype"], measured["count"], strict=True))
    assert counts == {("float16", 2**16), ("bfloat16", 2**16), ("float32", 2**32)}
    assert (measured[measured["dtype"] != "float32"].status == "bounded").all()
    assert measured[measured.status == "bounded"].confirmed.all()


def test_cuda_agrees_with_outside_figures(stored):
    rows = stored[stored["dtype"] == "float32"].set_index("function")
    assert rows.worst_input["exp"] == float.fromhex("-0x1.bcc73p+3")
    assert rows.max_ulp[["exp", "erfc"]].round(4).tolist() == [1.9310, 4.4867]
    beyond = {
        name
        for name, bound in CUDA_BOUNDS.items()
        if rows.max_ulp[name] == math.inf or whole_steps(rows.max_ulp[name]) > bound
    }
    assert beyond == {"erfcx", "i0", "i1", "lgamma", "ndtr"}  # each is explained in the docs


@pytest.mark.parametrize("name", ["exp", "sin", "tanh", "erf", "erfc", "log1p", "atanh"])
def test_the_stored_worst_cases_hold_in_mpmath(name, stored):
    formats = {"float16": (11, -14), "bfloat16": (8, -126), "float32": (24, -126)}
    for row in stored[stored.function == name].itertuples():
        precision, least = formats[row.dtype]
        with mpmath.workprec(200):
            true = getattr(mpmath, name)(mpmath.mpf(row.worst_input))
            gap = 2.0 ** (max(mpmath.frexp(true)[1] - 1, least) - precision + 1)
            assert row.max_ulp == pytest.approx(float(abs(row.worst_output - true) / gap), 1e-9)


def test_the_docs_show_the_stored_figures(stored):
    page = (ROOT / "docs" / "atlas.md").read_text(encoding="utf-8")
    assert with_tables(page, stored) == page
    assert with_tables(page, stored.assign(max_finite_ulp=7.0)) != page


def test_the_command_replaces_its_own_rows_and_rewrites_the_page(stored, tmp_path):
    out, page = tmp_path / "atlas.parquet", tmp_path / "atlas.md"
    stored[stored.function.isin(["sqrt", "exp"])].assign(max_finite_ulp=7.0).to_parquet(out)
    page.write_text("before\n<!-- errors -->\nold\n<!-- end -->\nafter\n")
    options = ["--dtype", "float16", "--out", str(out), "--docs", str(page)]
    atlas.main(["sqrt", "exp", "--missing", *options])
    assert (pd.read_parquet(out).max_finite_ulp == 7).all()
    atlas.main(["sqrt", "ndtri", *options])
    lines = page.read_text(encoding="utf-8").splitlines()
    assert (lines[0], lines[-1], len(pd.read_parquet(out))) == ("before", "after", 11)
    assert "| `sqrt` | 0.500 | 7.000 | 7.000 | 7.000 | 7.000 |" in lines
    assert "| `ndtri` | – |  |  |  |  |" in lines


def test_a_misspelt_function_is_refused_with_the_real_names(capsys):
    with pytest.raises(SystemExit, match="2"):
        atlas.main(["sqr"])
    assert "sqrt" in capsys.readouterr().err
