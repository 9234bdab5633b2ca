"""Scaled, grouped and integer products, against the same sums written out in float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

import accuracy
from accuracy import floats, internals
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.tiles.tiling import Tiling
from benchmarks.specimens.quantizers import runs_row_scales
from tests.oracle.test_tiles import tiles_of

aten = torch.ops.aten
E4M3, E8M0, BRAIN = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bfloat16
M, K, N = 256, 512, 384
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class WithoutKernels(internals.TorchDispatchMode):
    """Lets a CPU record the products that only a GPU has. A true value needs just their shapes."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled" in op.name():
            return torch.zeros(self.shape, dtype=BRAIN)
        return op(*args, **(kwargs or {}))


def codes(*shape):
    return torch.randn(shape).to(E4M3)


def scales(*shape):
    return torch.rand(shape) + 0.5


def spread(scale, *block):
    for dim, size in enumerate(block):
        scale = scale.double().repeat_interleave(size, dim)
    return scale


def by_columns(x):
    return x.mT.contiguous().mT


def check(fn, inputs, expected, device="cpu", *, runs=True, cut=True):
    """The true value is right, whole and in tiles. A real kernel passes, and a near miss fails."""
    inputs = [x.to(device) for x in inputs]
    runs = runs or device != "cpu"
    with nullcontext() if runs else WithoutKernels(expected.shape):
        truths = [accuracy.precise(fn, *inputs)]
        with tiles_of(expected.numel() // 4), tiles_of(expected.numel() // 4, device):
            assert len(Tiling(record(fn, inputs, None)).tiles) > 1 or not cut
            truths.append(accuracy.precise(fn, *inputs))
        dtype = truths[0].dtype
        outputs = {"rounded": expected.to(dtype), "off": (expected * 1.02).to(dtype)}
        result = accuracy.compare(fn, *inputs, backends=outputs)
    for true in truths:
        assert true.status == "bounded", true.reason
        torch.testing.assert_close(true.value.cpu(), expected, rtol=1e-11, atol=1e-11)
    assert result["eager"].ok == runs, result
    assert (result["rounded"].ok, result["off"].verdict) == (True, "inaccurate")


@on_each_device
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("recipe", ["TensorWise", "RowWise"])
def test_tensor_and_row_scales(recipe, version, device):
    def fn(a, b, left, right, bias):
        if version == 1:
            return torch._scaled_mm(a, b.T, left, right, bias, out_dtype=BRAIN)
        kind = getattr(ScalingType, recipe)
        return F.scaled_mm(a, b.T, left, kind, right, kind, bias=bias)

    a, b, bias = codes(M, K), codes(N, K), torch.randn(N).to(BRAIN)
    left, right = (scales(M, 1), scales(1, N)) if recipe == "RowWise" else (scales(), scales())
    expected = a.double() @ b.double().T * left.double() * right.double() + bias.double()
    runs = (recipe, version) == ("TensorWise", 1) or runs_row_scales()
    check(fn, [a, b, left, right, bias], expected, device, runs=runs)


@on_each_device
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("rows", [(1, 128), (1, 1), (128, 1)], ids=str)
def test_blocks_of_128(rows, version, device):
    def fn(a, b, left, right):
        if version == 1:
            left = by_columns(left) if rows[0] == 1 else left
            right = right.T.contiguous() if rows[1] == 1 else right.T
            return torch._scaled_mm(a, b.T, left, right, out_dtype=BRAIN)
        kinds = [getattr(ScalingType, f"BlockWise{size}x128") for size in rows]
        left, right = (by_columns(x) if n == 1 else x.T for x, n in zip((left, right), rows))  # noqa: B905
        return F.scaled_mm(a, b.T, left, kinds[0], right, kinds[1])

    a, b = codes(M, K), codes(N, K)
    left, right = scales(M // rows[0], K // 128), scales(N // rows[1], K // 128)
    expected = (a.double() * spread(left, rows[0], 128)) @ (
        b.double() * spread(right, rows[1], 128)
    ).T
    check(fn, [a, b, left, right], expected, device, runs=False)


def microscaled(rows, terms, name):
    """torchao's codes and swizzled scales, and the values that it reads back from them."""
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.mx_formats.utils import to_blocked

    x = torch.randn(rows, terms) * spread(torch.randn(rows, terms // 32).exp2(), 1, 32).float()
    packed = torch.float4_e2m1fn_x2
    if name == "nvfp4":
        q = NVFP4Tensor.to_nvfp4(x)
    else:
        q = MXTensor.to_mx(x, E4M3 if name == "mxfp8" else packed, 32)
    data = q.qdata if name == "mxfp8" else q.qdata.view(packed)
    return data, to_blocked(q.scale), q.dequantize(torch.float32).double()


@pytest.mark.parametrize("shape", [(M, 128, N), (130, 96, 48)], ids=str)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_swizzled_scales_and_packed_float4(name, version, shape):
    def fn(a, b, left, right, outer):
        if version == 1:
            return torch._scaled_mm(a, b.T, left, right, out_dtype=BRAIN)
        kind, swizzle = [ScalingType.BlockWise1x32], [SwizzleType.SWIZZLE_32_4_4]
        if name == "nvfp4":
            kind = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
            left, right = [left, outer], [right, outer]
        return F.scaled_mm(a, b.T, left, kind, right, kind, swizzle, swizzle)

    (a, left, x), (b, right, y) = (microscaled(n, shape[1], name) for n in shape[::2])
    expected = x @ y.T * (9 if (name, version) == ("nvfp4", 2) else 1)
    inputs = [a, b, left, right, torch.tensor(3.0)]
    check(fn, inputs, expected, runs=False, cut=shape[0] == M)


def test_unpack_reads_what_torchao_packs():
    data, _, values = microscaled(4, 32, "mxfp4")
    elements = floats.unpack(data)
    ratio = values.abs().amax(1, keepdim=True) / elements.abs().amax(1, keepdim=True)
    assert torch.equal(elements * ratio, values)


@on_each_device
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("dims", ["2x3", "3x2", "3x3", "2x2"])
def test_groups(dims, scaled, device):
    def fn(a, b, left, right, offsets):
        offsets = None if dims == "3x3" else offsets
        if scaled:
            return torch._scaled_grouped_mm(a, b.mT, left, right, offsets, out_dtype=BRAIN)
        return torch._grouped_mm(a.to(BRAIN), b.to(BRAIN).mT, offsets)

    sizes = [16, 80, 32]
    sizes_of = {"2x3": (sizes, 64, 48), "3x2": (64, 64, sizes), "2x2": (32, sizes, 48)}
    each = [x if x is sizes else [x] * 3 for x in sizes_of.get(dims, (32, 64, 48))]
    groups = [
        (codes(m, k), codes(n, k), scales(m), scales(n)) for m, k, n in zip(*each, strict=True)
    ]
    products = [
        a.double() @ b.double().T * (left.double()[:, None] * right if scaled else 1)
        for a, b, left, right in groups
    ]
    a, b, left, right = zip(*groups, strict=True)
    join_a, join_b = (torch.stack if n == "3" else torch.cat for n in dims[::2])
    along = (1,) if dims == "2x2" else ()
    inputs = [join_a(a, *along), join_b(b, *along), join_a(left), join_b(right)]
    inputs.append(torch.tensor(sizes).cumsum(0).int())
    expected = (
        torch.stack(products) if dims[0] == dims[2] else torch.cat(products, int(dims == "3x2"))
    )
    check(fn, inputs, expected, device, runs=not scaled, cut=dims[2] == "3")


def test_groups_with_swizzled_scales():
    def fn(a, b, left, right, offsets):
        return torch._scaled_grouped_mm(a, b.mT, left, right, offsets, out_dtype=BRAIN)

    a, left, x = zip(*(microscaled(rows, 64, "mxfp8") for rows in (32, 160)), strict=True)
    b, right, y = zip(*(microscaled(48, 64, "mxfp8") for _ in a), strict=True)
    inputs = [torch.cat(a), torch.stack(b), torch.cat(left).view(-1, 4), torch.stack(right)]
    expected = torch.cat([x[0] @ y[0].T, x[1] @ y[1].T])
    check(fn, [*inputs, torch.tensor([32, 192]).int()], expected, runs=False, cut=False)


def test_rows_after_the_last_group_have_no_value():
    a, b = torch.randn(32, 16).to(BRAIN), torch.randn(2, 16, 16).to(BRAIN)
    offsets = torch.tensor([0, 24]).int()
    assert not accuracy.precise(torch._grouped_mm, a, b, offsets).known[24:].any()
    true = accuracy.precise(lambda *inputs: torch._grouped_mm(*inputs)[:24], a, b, offsets)
    torch.testing.assert_close(true.value, a[:24].double() @ b[1].double())


@on_each_device
def test_int8_by_int8(device):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(M, K), (N, K)])
    expected = a.long() @ b.long().T
    wrong = expected.int()
    wrong[5, 7] += 1
    with tiles_of(M * N // 4, device):
        inputs = a.to(device), b.to(device).T
        assert torch.equal(accuracy.precise(torch._int_mm, *inputs).value.cpu().long(), expected)
        result = accuracy.compare(torch._int_mm, *inputs, backends={"wrong": wrong})
    assert (result["eager"].verdict, result["wrong"].verdict) == ("accurate", "wrong")


@on_each_device
def test_int8_weights(device):
    x, scale = torch.randn(8, K).to(BRAIN), scales(N).to(BRAIN) / 128
    weight = torch.randint(-128, 128, (N, K), dtype=torch.int8)
    expected = x.double() @ weight.double().T * scale.double()
    check(torch._weight_int8pack_mm, [x, weight, scale], expected, device)


@on_each_device
@pytest.mark.parametrize(("rows", "group", "inner_tiles"), [(N, 32, 2), (208, 128, 8)])
def test_packed_int4_weights(rows, group, inner_tiles, device):
    levels = torch.randint(16, (rows, K), dtype=torch.int32)
    if device == "cpu":
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, inner_tiles)
        product = torch._weight_int4pack_mm_for_cpu
    else:
        pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(device, torch.uint8)
        packed = aten._convert_weight_to_int4pack(pairs, inner_tiles)
        product = torch._weight_int4pack_mm
    x, scale, zero = (torch.randn(n, K // k).to(BRAIN) for n, k in [(8, 1), *[(rows, group)] * 2])
    weight = (levels - 8) * spread(scale, 1, group) + spread(zero, 1, group)
    inputs = [x, packed, torch.stack([scale.T, zero.T], -1).contiguous()]
    check(lambda x, w, s: product(x, w, group, s), inputs, x.double() @ weight.T, device)


def test_a_cpu_divides_by_the_scale_of_the_result():
    a, b, one = codes(16, 32), codes(16, 32), torch.tensor(1.0)
    fn = partial(torch._scaled_mm, scale_result=torch.tensor(4.0), out_dtype=E4M3)
    assert torch.equal(
        accuracy.precise(fn, a, b.T, one, one, casts="ignore").value, a.double() @ b.double().T / 4
    )
    # oneDNN's kernel, which some CPUs run, gets a code in a few hundred wrong.
    assert accuracy.compare(fn, a, b.T, one, one)["eager"].correctly_rounded > 0.98


def test_scales_of_the_wrong_shape_are_named():
    with pytest.raises(accuracy.AccuracyError, match=r"(?i)fn raised.*scal"):
        accuracy.precise(
            torch._scaled_mm, codes(16, 32), codes(16, 32).T, scales(3, 1), scales(1, 5)
        )
