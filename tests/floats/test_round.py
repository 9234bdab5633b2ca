"""`round` and `values` against ml_dtypes and gfloat, which share no code with them."""

import math

import numpy as np
import pytest
import torch
from flint import arb

from accuracy import AccuracyError, floats
from accuracy.floats import ELEMENT_FORMATS, Format, Mode, Specials, format_of
from accuracy.oracle.enclosures import numbers

gfloat, ml_dtypes = pytest.importorskip("gfloat"), pytest.importorskip("ml_dtypes")
known = pytest.importorskip("gfloat.formats")

E3M4 = Format("float8_e3m4", 5, min_exponent=-2, largest=15.5)
E4M3B11 = Format("float8_e4m3b11fnuz", 4, -10, largest=30, specials=Specials.UNSIGNED_ZERO)
IN_ML_DTYPES = [*(fmt for fmt in ELEMENT_FORMATS if fmt.bits <= 16), E3M4, E4M3B11]
IN_GFLOAT = {
    "float4_e2m1": known.format_info_ocp_e2m1,
    "float6_e2m3": known.format_info_ocp_e2m3,
    "float6_e3m2": known.format_info_ocp_e3m2,
    "float8_e4m3fn": known.format_info_ocp_e4m3,
    "float8_e5m2": known.format_info_ocp_e5m2,
    "float16": known.format_info_binary16,
    "bfloat16": known.format_info_bfloat16,
    "tf32": gfloat.FormatInfo(
        "tf32",
        19,
        11,
        bias=127,
        is_signed=True,
        domain=gfloat.Domain.Extended,
        has_nz=True,
        num_high_nans=2**10 - 1,
        has_subnormals=True,
        is_twos_complement=False,
    ),
}
MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def each(formats):
    return pytest.mark.parametrize("fmt", formats, ids=lambda fmt: fmt.name)


def numpy_type(fmt):
    name = f"{fmt.name}fn" if fmt.bits < 8 else fmt.name
    return getattr(ml_dtypes, name, None) or getattr(np, name)


def probes(fmt, dtype=torch.float64):
    """Every value and midpoint, overflows, and the numbers on either side of each."""
    grid = floats.values(fmt)
    beyond = fmt.largest + floats.ulp(grid[-1], fmt) * torch.tensor([0.5, 1, 1000]).double()
    rest = torch.tensor([0, math.inf, fmt.smallest_subnormal / 4], dtype=torch.float64)
    x = torch.cat([grid, (grid[:-1] + grid[1:]) / 2, beyond, rest]).abs().unique().to(dtype)
    x = torch.cat([x, x.nextafter(x.new_tensor(0)), x.nextafter(x.new_tensor(math.inf))])
    return torch.cat([x, -x])


def assert_same(ours, theirs):
    theirs = torch.as_tensor(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan())


@each(IN_ML_DTYPES)
def test_values_and_bits_are_those_of_ml_dtypes(fmt):
    kind = numpy_type(fmt)
    codes = np.arange(2**fmt.bits).astype(np.uint8 if fmt.bits <= 8 else np.uint16)
    with np.errstate(invalid="ignore"):
        decoded = codes.view(kind).astype(np.float64)
    assert floats.values(fmt).tolist() == np.unique(decoded[np.isfinite(decoded)]).tolist()
    assert (fmt.bits, fmt.epsilon) == (ml_dtypes.finfo(kind).bits, float(ml_dtypes.finfo(kind).eps))


@each(IN_ML_DTYPES)
def test_rounding_to_nearest_is_that_of_ml_dtypes(fmt):
    x = probes(fmt, torch.float32)
    if not fmt.has_sign:  # ml_dtypes takes all of float32's top subnormal binade upwards
        x = x[(x <= 2.0**-127) | (x >= 1.5 * 2.0**-127)]
    with np.errstate(all="ignore"):
        assert_same(floats.round(x, fmt), x.numpy().astype(numpy_type(fmt)).astype(np.float64))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", IN_GFLOAT)
def test_every_mode_is_that_of_gfloat(name, mode, saturate):
    fmt = format_of(name)
    x = probes(fmt)
    if mode != "nearest" or saturate:
        x = torch.cat([x[:: 1 + len(x) // 50_000], x[x.abs() > fmt.largest * 0.99]])
    x = x[(x.abs() > 1e-300) | (x == 0)]  # gfloat's own scaling underflows
    clamps = saturate or fmt.specials == Specials.NONE
    with np.errstate(all="ignore"):
        theirs = gfloat.round_ndarray(IN_GFLOAT[name], x.numpy(), MODES[mode], sat=clamps)
    assert_same(floats.round(x, name, mode, saturate), theirs)


@pytest.mark.parametrize("mode", Mode)
@each([fmt for fmt in ELEMENT_FORMATS if fmt.bits <= 8])
def test_arb_rounds_alike(fmt, mode):
    x = probes(fmt)
    x = x[x.isfinite() & (x != 0)]
    exact = [numbers.round_exact(arb(number), fmt, mode) for number in x.tolist()]
    assert_same(floats.round(x, fmt, mode), np.array(exact))


@each([fmt for fmt in ELEMENT_FORMATS if fmt.bits < 32])
def test_ordinals_count_the_values(fmt):
    grid = floats.values(fmt)
    ordinals = floats.to_ordinal(grid, fmt)
    assert torch.equal(ordinals[grid >= 0], torch.arange(fmt.last_code + 1))
    assert torch.equal(floats.from_ordinal(ordinals, fmt).double(), grid)


def test_a_format_holds_another_if_it_has_all_its_values():
    small = [fmt for fmt in (*ELEMENT_FORMATS, floats.INT8, floats.INT4) if fmt.bits < 32]
    grids = {fmt: floats.values(fmt) for fmt in small}
    for outer in small:
        for inner in small:
            has_all = torch.equal(floats.round(grids[inner], outer), grids[inner])
            assert outer.holds(inner) == has_all, (outer.name, inner.name)


def test_the_operator_passes_torchs_own_checks():
    x, scale = torch.randn(4, 6).T.requires_grad_(), torch.rand(6, 1) + 1
    options = "float4_e2m1", 2, 0, 6.0, "none", "nearest", True, torch.float32
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.accuracy.round, (x, scale, None, *options), test_utils=checks)


def test_an_exported_program_has_one_step_for_it():
    class Rounds(torch.nn.Module):
        def forward(self, x):
            return floats.round(x, "float6_e3m2", "down")

    x = torch.tensor([0.3, -9.0])
    program = torch.export.export(Rounds(), (x,), strict=True)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.accuracy.round.default]
    assert program.module()(x).tolist() == [0.25, -10.0]


def test_gradients_pass_as_through_a_cast():
    x = torch.tensor([0.3, 2.4], requires_grad=True)
    floats.round(x, "float4_e2m1").square().sum().backward()
    assert x.grad.tolist() == [1.0, 4.0]


def test_python_numbers_are_not_rounded_on_the_way():
    assert floats.round([2.5 + 2**-40], "float4_e2m1").tolist() == [3.0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: floats.round(torch.ones(1), "float5"), "float5 is not a known.*float4_e2m1"),
        (lambda: floats.round(torch.ones(1), "mxfp4"), "block format.*quantize"),
        (lambda: floats.round(torch.ones(1), "tf32", "odd"), "mode must be one of nearest"),
        (lambda: floats.round(torch.ones(1) * 1j, "tf32"), "complex"),
        (lambda: floats.round("1.5", "tf32"), "real numbers"),
        (lambda: floats.values("float32"), "too many values"),
        (lambda: format_of("tf32").dtype, "no dtype for tf32"),
        (lambda: Format("mine", 2, 0, largest=7.0), "more than 2 bits"),
        (lambda: Format("mine", 0, 0, largest=6.0), "precision"),
        (lambda: Format("mine", 2, 4, largest=6.0), "at least"),
        (lambda: Format("mine", 2, 0, 6.0, "inf"), "specials"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(AccuracyError, match=words):
        call()
