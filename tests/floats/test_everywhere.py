"""Sweeps, metrics and comparisons in every element format."""

import math

import numpy as np
import pytest
import torch

import accuracy
from accuracy import floats, metrics
from accuracy.floats import ELEMENT_FORMATS

each_format = pytest.mark.parametrize(
    "fmt", [fmt for fmt in ELEMENT_FORMATS if fmt.bits not in (16, 32, 64)], ids=lambda x: x.name
)


def root(x):
    return x.float().sqrt()


@each_format
def test_a_sweep_takes_each_bit_pattern_once(fmt, tmp_path):
    result = accuracy.sweep(root, fmt.name)
    assert result.total == result["eager"].count == 2**fmt.bits
    assert sum(binade.count for binade in result["eager"].binades) == result.total
    assert result.ok
    if result.inputs is not None:
        inputs = result.inputs.double()
        assert torch.equal(inputs[inputs.isfinite()].unique(), floats.values(fmt))
    accuracy.save(result, tmp_path / "sweep.parquet")
    assert f"root in {fmt.name}" in repr(accuracy.load(tmp_path / "sweep.parquet"))


@each_format
@pytest.mark.parametrize(("low", "high"), [(0.9, 1.01), (-3, -1e-9), (0.99, 2.01)])
def test_a_sweep_keeps_to_its_range(fmt, low, high):
    values = floats.values(fmt)
    values = values[(values >= low) & (values <= high)]
    if not len(values):
        with pytest.raises(accuracy.AccuracyError, match="no float8_e8m0fnu value"):
            accuracy.sweep(root, fmt, low=low, high=high)
        return
    assert torch.equal(accuracy.sweep(root, fmt, low=low, high=high).inputs.double(), values)


@pytest.mark.parametrize("name", ["float4_e2m1", "float8_e4m3fnuz"])
def test_a_sweep_of_pairs_finds_the_one_wrong_sum(name):
    def add(x, y):
        return x.float() + y.float()

    def wrong(x, y):
        return add(x, y) + ((x.float() == 1.5) & (y.float() == -3))

    result = accuracy.sweep(add, name, backends={"wrong": wrong})
    assert result.total == 4 ** floats.format_of(name).bits
    assert result["wrong"].worst_input == (1.5, -3)


@each_format
def test_errors_are_in_the_ulp_of_the_named_format(fmt):
    values = floats.values(fmt)[-3:]
    true = values[:1] + (values[1] - values[0]) / 4
    errors = metrics.ulp_error(values[:2], true.expand(2), dtype=fmt.name)
    assert errors.tolist() == [0.25, 0.75]
    assert metrics.summarize(values[:2], true.expand(2), dtype=fmt).correctly_rounded == 0.5


def test_an_array_of_ml_dtypes_brings_its_format():
    actual = np.array([4, 6], dtype=pytest.importorskip("ml_dtypes").float4_e2m1fn)
    assert metrics.ulp_error(actual, [4.5, 4.5]).tolist() == [0.25, 0.75]


def test_a_format_with_one_zero_has_no_wrong_one():
    actual = torch.zeros(2**14).to(torch.float8_e4m3fnuz)
    assert metrics.summarize(actual, torch.full((2**14,), -1e-9)).wrong_sign_zeros == 0


@pytest.mark.parametrize("casts", ["ignore", "keep"])
@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_an_output_in_a_rarer_float8_is_judged(name, casts):
    def fn(x):
        return x.exp().to(getattr(torch, name))

    x = torch.linspace(-4, 4, 300)
    backends = {"eager": "eager", "wrong": lambda x: fn(x + math.log(4))}
    result = accuracy.compare(fn, x, backends=backends, casts=casts)
    assert [result[label].ok for label in backends] == [True, False]
    assert "wrong" in repr(result)


@pytest.mark.filterwarnings("error:the search for a cause")
def test_packed_float4_is_judged_by_its_values(tmp_path):
    def fn(packed):
        return (packed.view(torch.uint8) ^ 0x88).view(packed.dtype)

    packed = torch.arange(256).to(torch.uint8).view(torch.float4_e2m1fn_x2).view(8, 32)
    assert torch.equal(accuracy.precise(fn, packed).value, -floats.unpack(packed).double())
    result = accuracy.compare(fn, packed, backends={"positive": lambda packed: packed})
    assert (result["eager"].verdict, result["positive"].verdict) == ("accurate", "wrong")
    accuracy.save(result, tmp_path / "result.parquet")
    assert accuracy.stress(floats.unpack, packed).ok


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e8m0fnu], ids=str)
def test_a_rarer_float8_can_be_stressed(dtype):
    assert accuracy.stress(root, torch.arange(1.0, 17).view(4, 4).to(dtype)).ok


def test_a_true_value_rounds_to_any_element_format():
    true = accuracy.precise(lambda x: x + x.exp() * 1e-30, torch.tensor([2.5, 5.0]).double())
    assert true.rounded("float4_e2m1").tolist() == [3, 6]
