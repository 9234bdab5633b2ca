import re
from pathlib import Path

import pytest

import accuracy
from accuracy.inputs import opinfo
from accuracy.studies.known import excuse, read_known
from accuracy.studies.survey.cases import Builder
from accuracy.studies.survey.rows import Place

ROOT = Path(__file__).parents[2]
KNOWN = read_known(ROOT / "data" / "survey-known.toml")
DEFECTS = [entry for entry in KNOWN if "op" in entry.patterns]


def test_each_known_defect_names_real_operators_and_a_section_of_the_findings():
    headings = re.findall("^#+ (.*)", (ROOT / "docs" / "findings.md").read_text("utf-8"), re.M)
    assert DEFECTS
    for entry in DEFECTS:
        assert entry.reason in headings
        assert opinfo.select(entry.patterns["op"])


def verdicts(op, dtype):
    for sample in opinfo.samples(op, dtype):
        result = accuracy.compare(sample.fn, *sample.inputs, kwargs=sample.kwargs, backends=[])
        yield result["eager"].verdict


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("matrix_exp", "bfloat16"),
        ("nn.functional.soft_margin_loss", "float16"),
        ("nn.functional.adaptive_avg_pool3d", "bfloat16"),
        ("nn.functional.instance_norm", "bfloat16"),
        ("special.ndtr", "float32"),
        ("sinc", "float32"),
    ],
)
def test_opinfos_samples_show_each_kind_of_defect(op, dtype):
    verdict = next(v for v in verdicts(op, dtype) if v in ("inaccurate", "wrong"))
    assert excuse(DEFECTS, {"op": op, "dtype": dtype, "backend": "eager", "verdict": verdict})


@pytest.mark.parametrize(
    ("op", "dtype", "index"),
    [
        ("div.trunc_rounding", "float16", 7),
        ("grid_sampler_3d", "float16", 12),
        ("igamma", "float32", 5),
        ("nn.functional.grid_sample", "bfloat16", 25),
        ("nn.functional.interpolate.trilinear", "bfloat16", 12),
        ("special.shifted_chebyshev_polynomial_t", "float32", 4),
    ],
)
def test_large_errors_that_one_rounding_explains_are_no_finding(op, dtype, index):
    case = Builder("cpu", opinfo.DEFAULT_SEED).build(Place(op, dtype, "sample", index))
    assert accuracy.compare(case.fn, *case.inputs, kwargs=case.kwargs, backends=[]).ok


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex32_result_gets_its_whole_row():
    case = Builder("cpu", opinfo.DEFAULT_SEED).build(Place("complex", "float16", "sample", 1))
    row = accuracy.compare(case.fn, *case.inputs)["refs"].to_dict()
    assert (row["verdict"], row["versus_eager"]) == ("accurate", "same")
