import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accuracy import AccuracyError
from accuracy.floats import FORMATS, all_values, format_of, from_ordinal, round_to, to_ordinal, ulp
from accuracy.floats.grid import has_signed_codes

SMALL = [fmt for fmt in FORMATS if fmt.bits <= 16 and has_signed_codes(fmt)]
each_small_format = pytest.mark.parametrize("fmt", SMALL, ids=lambda fmt: fmt.name)


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.name)
def test_formats_agree_with_finfo(fmt):
    info = torch.finfo(fmt.dtype)
    assert (fmt.largest, fmt.smallest_normal, fmt.bits) == (info.max, info.tiny, info.bits)


@each_small_format
def test_all_values_are_the_finite_bit_patterns_in_order(fmt):
    codes = torch.arange(2**fmt.bits).to(torch.uint8 if fmt.bits == 8 else torch.int16)
    decoded = codes.view(fmt.dtype).double()
    values = all_values(fmt)
    assert torch.equal(values.double(), decoded[decoded.isfinite()].sort().values)
    assert (to_ordinal(values).diff() == 1).all()
    assert torch.equal(from_ordinal(to_ordinal(values), fmt).double(), values.double())


@each_small_format
def test_ulp_is_the_gap_to_the_next_value_away_from_zero(fmt):
    values = all_values(fmt).double()
    positive = values[~values.signbit()]
    assert torch.equal(ulp(positive[:-1], fmt), positive.diff())
    assert torch.equal(ulp(-positive[:-1], fmt), positive.diff())


@each_small_format
def test_every_midpoint_rounds_to_even_and_its_neighbours_to_their_own_side(fmt):
    values = all_values(fmt)
    values = values[~values.double().signbit()]
    low, high = values[:-1].double(), values[1:].double()
    middle = (low + high) / 2
    even = torch.where(to_ordinal(values[:-1]) % 2 == 0, low, high)
    assert torch.equal(round_to(middle, fmt).double(), even)
    assert torch.equal(round_to(middle.nextafter(low), fmt).double(), low)
    assert torch.equal(round_to(-middle.nextafter(high), fmt).double(), -high)
    assert torch.equal(round_to(middle, fmt, torch.full_like(middle, 1e-300)).double(), high)


@given(st.floats(allow_nan=False))
def test_rounding_agrees_with_numpy(x):
    with np.errstate(over="ignore"):
        for name in ("float16", "float32"):
            ours = round_to(torch.tensor(x, dtype=torch.float64), name).item()
            assert repr(ours) == repr(float(np.float64(x).astype(name)))


def test_overflow_starts_half_a_gap_past_the_largest_value():
    x = torch.tensor([65519.999, 65520.0, 464.0, 464.001], dtype=torch.float64)
    assert round_to(x[:2], "fp16").tolist() == [65504.0, math.inf]
    kept, lost = round_to(x[2:], torch.float8_e4m3fn).double().tolist()
    assert kept == 448.0
    assert math.isnan(lost)


def test_the_ulp_of_a_subnormal_float64_is_the_smallest_float():
    assert Fraction(ulp(torch.tensor(1e-310, dtype=torch.float64), "fp64").item()) * 2**1074 == 1


@pytest.mark.parametrize("dtype", ["int32", "float17"])
def test_other_dtypes_are_refused_with_the_known_ones(dtype):
    with pytest.raises(AccuracyError, match="bfloat16"):
        format_of(dtype)
