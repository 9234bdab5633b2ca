import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import accuracy
from accuracy import AccuracyError, floats
from accuracy.floats import BLOCK_FORMATS, BlockFormat, Format, Mode, format_of, operator

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAMES = [fmt.name for fmt in BLOCK_FORMATS]
NAMES += ["float8_tensor", "int8_row", "int4_group32", "int4_group32_affine", "float8_tile16"]


def data(*shape, dtype=torch.bfloat16, spread=4):
    """Rows of unlike sizes. In bfloat16 many elements are ties."""
    generator = torch.Generator().manual_seed(0)
    x, sizes = (torch.randn(s, generator=generator) for s in (shape, (*shape[:-1], 1)))
    return (x * (sizes * spread).exp2()).to(dtype)


def nearest(number, fmt):
    """By a search of the values, in fractions. A tie goes to the even code."""
    grid = [Fraction(v) for v in floats.values(fmt).tolist() if v >= 0]
    code = min(range(len(grid)), key=lambda k: (abs(grid[k] - abs(number)), k % 2))
    return grid[code] if number >= 0 else -grid[code]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mxfp8", "mxfp8_e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2"),
        ("mxfp6", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2"),
        ("mxfp4", "mxfp4_e2m1"),
    ],
)
def test_mx_formats_are_those_of_gfloat(name, theirs):
    gfloat, known = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    x = data(40, 32, spread=20)
    x[0], x[1], x[2, 0] = 0, data(32) * 2.0**-126, 3e38
    info = getattr(known, f"format_info_{theirs}")
    rows = x.double().numpy()
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in rows]
    q = floats.quantize(x, name)
    assert (q.elements.double() * q.scales).tolist() == np.array(expected).tolist()


@pytest.mark.parametrize(
    ("rounding", "scales"),
    [
        ("floor", [1, 1, 1, 1, 1]),
        ("even", [1, 1, 1, 1, 2]),
        ("rceil", [1, 1, 1, 2, 2]),
        ("ceil", [1, 2, 2, 2, 2]),
    ],
)
def test_each_scale_rounding_changes_at_its_own_magnitude(rounding, scales):
    x = torch.tensor([[4], [4 + 2**-21], [6], [6 + 2**-21], [7]])
    assert floats.quantize(x, "mxfp4", scale_rounding=rounding).scales[:, 0].tolist() == scales


def test_nvfp4_is_exact_arithmetic_on_two_scales():
    x = data(4, 32, spread=2)
    q = floats.quantize(x, "nvfp4")
    outer = Fraction(q.tensor_scale.item())
    assert outer == float(np.float32(x.abs().max().item() / (448 * 6)))
    blocks = zip(x.view(-1, 16), q.scales.flatten().tolist(), q.elements.view(-1, 16), strict=True)
    for block, scale, elements in blocks:
        assert scale == nearest(Fraction(block.abs().max().item()) / 6 / outer, "float8_e4m3fn")
        quotients = [Fraction(v) / Fraction(scale) / outer for v in block.tolist()]
        assert elements.tolist() == [nearest(v, "float4_e2m1") for v in quotients]
    assert q.bits == 4 + 8 / 16 + 32 / 128


@pytest.mark.parametrize(
    ("name", "dim", "block"),
    [
        ("int8_tensor", -1, (3, 20, 40)),
        ("int8_row", -1, (1, 1, 40)),
        ("int8_row", 0, (3, 1, 1)),
        ("int8_group16", -1, (1, 1, 16)),
        ("int8_group16", 1, (1, 16, 1)),
        ("int8_tile16", -1, (1, 16, 16)),
    ],
)
def test_each_block_has_its_own_scale_and_the_last_may_be_short(name, dim, block):
    x = data(3, 20, 40, dtype=torch.float32)
    q = floats.quantize(x, name, dim)
    assert q.block == block
    assert q.scales.shape == tuple(math.ceil(n / b) for n, b in zip(x.shape, block, strict=True))
    for place in np.ndindex(q.scales.shape):
        box = tuple(slice(k * b, (k + 1) * b) for k, b in zip(place, block, strict=True))
        scale = x[box].abs().max() / 127
        assert torch.equal(q.elements[box].double(), (x[box].double() / scale).round())
        assert torch.equal(q.dequantize()[box], q.elements[box] * scale)


def test_an_affine_block_spans_its_extremes():
    q = floats.quantize(torch.tensor([10.0, 12.2, 40.0]), "int4_group4_affine")
    assert (q.scales.item(), q.offsets.item(), q.elements.tolist()) == (2, 26, [-8, -7, 7])
    assert q.dequantize().tolist() == [10, 12, 40]


def test_a_format_of_ones_own():
    e1m2 = Format("e1m2", precision=3, min_exponent=0, largest=1.75, specials="none")
    mine = BlockFormat("mine", e1m2, scale=format_of("bfloat16"), block=(2,))
    q = floats.quantize(torch.tensor([3.5, 1.2, -0.4375, 0.3]), mine)
    assert q.dequantize().tolist() == [3.5, 1.0, -0.4375, 0.3125]
    assert q.bits == 4 + 16 / 2


@pytest.mark.parametrize("name", NAMES)
def test_zeros_and_empty_tensors_stay_as_they_are(name):
    for x in (torch.zeros(16, 32).half(), torch.ones(0, 32), torch.ones(3, 0)):
        torch.testing.assert_close(floats.quantize(x, name).dequantize(), x, rtol=0, atol=0)


def test_a_nan_spoils_just_its_block():
    x = torch.ones(2, 32)
    x[0, 3] = math.nan
    assert floats.quantize(x, "mxfp4").dequantize().isnan().sum(1).tolist() == [32, 0]


@pytest.mark.parametrize("casts", ["ignore", "keep"])
@pytest.mark.parametrize("name", NAMES)
def test_the_true_elements_are_those_that_it_returns(name, casts):
    def fn(x):
        return floats.quantize(x, name).elements

    x = data(16, 40)
    true = accuracy.precise(fn, x, casts=casts)
    assert true.status == "bounded"
    assert torch.equal(true.value, fn(x).double())
    assert not true.radius.any()


def test_fn_may_return_the_record():
    true = accuracy.precise(lambda x: floats.quantize(x, "mxfp4"), torch.tensor([0.1, 1.5]))
    assert (true.elements.value.tolist(), true.scales.value.tolist()) == ([0.5, 6], [0.25])


def test_it_compiles_as_one_graph():
    def fn(x):
        return floats.quantize(x, "nvfp4").dequantize() + floats.round(x, "tf32", "up")

    x = data(4, 32)
    assert torch.equal(torch.compile(fn, backend="aot_eager", fullgraph=True)(x), fn(x))


def test_gradients_pass_straight_through():
    x = data(2, 32, dtype=torch.float32).requires_grad_()
    floats.quantize(x, "mxfp4").dequantize().sum().backward()
    assert torch.equal(x.grad, torch.ones(2, 32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("name", ["float4_e2m1", "float8_e4m3fn", "float8_e5m2fnuz", "tf32"])
def test_the_fused_pass_equals_the_plain_one(name, saturate, device):
    fmt = format_of(name)
    x = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16).view(8, 64, 128)
    scale = torch.tensor([1, 3, 0.7, 2**-100], device=device).repeat(16)[:, None]
    for arguments in [(x, None, None), (x.float().mT, scale.T, scale.T / 3), (x, scale, None)]:
        ours = operator.fused(*arguments, fmt, saturate, torch.float32).double()
        plain = operator.plain(*arguments, fmt, Mode.NEAREST, saturate)
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.signbit() | ours.isnan(), plain.signbit() | plain.isnan())


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_the_same(name):
    x = data(256, 520)
    there, here = floats.quantize(x.cuda(), name), floats.quantize(x, name)
    assert torch.equal(there.elements.cpu(), here.elements)
    assert torch.equal(there.dequantize().cpu(), here.dequantize())


def test_rank_counts_what_each_format_loses():
    x = torch.tensor([7.0, 0.2, 1.0, 0.0]).repeat(8)
    rows = floats.rank(x, ["mxfp4", "int8_row", torch.float8_e4m3fn]).set_index("format")
    assert list(rows.index) == ["float8_e4m3fn", "int8_row", "mxfp4"]
    snr_db = 10 * math.log10((49 + 0.04 + 1) / (1 + 0.04))
    assert rows.loc["mxfp4"].tolist() == pytest.approx([snr_db, 0.25, 0.25, 4.25])
    assert rows.loc["int8_row"].tolist()[1:] == [0, 0, 9]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: floats.quantize(x, "mxfp5"), "mxfp5 is not a known.*nvfp4"),
        (lambda x: floats.quantize(x, "int8"), "int8_row"),
        (lambda x: floats.quantize(x, "mxfp4", dim=1), "dim must be"),
        (lambda x: floats.quantize(x, "float8_tile128"), "blocks of 2 dimensions"),
        (lambda x: floats.quantize(x.long(), "mxfp4"), "must hold floats"),
        (lambda x: floats.quantize(x, "mxfp4", scale_rounding="up"), "one of floor"),
        (lambda x: floats.quantize(x, "nvfp4", scale_rounding="ceil"), "powers of two"),
        (lambda x: floats.rank(x / 0), "NaN or an infinity"),
        (lambda x: floats.unpack(x), "uint8"),
        (lambda x: format_of("float8_row_affine"), "integer elements"),
        (lambda x: BlockFormat("mine", floats.INT4, floats.TF32, 32), "tuple"),
        (lambda x: BlockFormat("mine", "int4", floats.TF32, (32,)), "must be a Format"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(AccuracyError, match=words):
        call(torch.ones(32))
