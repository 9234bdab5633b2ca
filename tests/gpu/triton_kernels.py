"""Triton kernels as people write them. Each keyword plants a fault, or makes a sound choice."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")


@triton.jit
def _product(
    a, b, c, m, n, k, stop, a_row, a_column, b_row, b_column,
    PRECISION: tl.constexpr, HALF_SUM: tl.constexpr, TRUNCATE: tl.constexpr,
    SHORT_TILE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, stop, STEP):
        terms = start + tl.arange(0, STEP)
        left = tl.load(
            a + rows[:, None] * a_row + terms[None, :] * a_column,
            (rows[:, None] < m) & (terms[None, :] < k),
            0.0,
        )
        right = tl.load(
            b + terms[:, None] * b_row + columns[None, :] * b_column,
            (terms[:, None] < k) & (columns[None, :] < n),
            0.0,
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
        if HALF_SUM:
            total = total.to(c.dtype.element_ty).to(tl.float32)
    if SHORT_TILE >= 0:
        number = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        total = tl.where(number == SHORT_TILE, 0.0, total)
    if TRUNCATE:
        result = total.to(c.dtype.element_ty, fp_downcast_rounding="rtz")
    else:
        result = total.to(c.dtype.element_ty)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * n + columns[None, :], result, inside)


def product(
    a, b, *, precision="ieee", half_sum=False, truncate=False, lost_tile=-1,
    whole_steps=False, whole_tiles=False, strides=True,
):  # fmt: skip
    (m, k), n, tile, step = a.shape, b.shape[1], 64, 32
    c = a.new_zeros(m, n)
    grid = (m // tile if whole_tiles else triton.cdiv(m, tile), triton.cdiv(n, tile))
    _product[grid](
        a, b, c, m, n, k, k - k % step if whole_steps else k,
        *a.stride(), *(b.stride() if strides else (n, 1)),
        precision, half_sum, truncate, lost_tile, tile, step,
    )  # fmt: skip
    return c


@triton.jit
def _attention(q, k, v, out, scale, length, ahead, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    queries = tl.load(q + head + rows[:, None] * WIDTH)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BLOCK + ahead, length), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        keys = tl.load(k + head + seen[:, None] * WIDTH)
        values = tl.load(v + head + seen[:, None] * WIDTH)
        scores = tl.dot(queries, tl.trans(keys)) * (scale * 1.4426950408889634)
        scores = tl.where(seen[None, :] <= rows[:, None] + ahead, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * fade[:, None])
        peak = higher
    tl.store(out + head + rows[:, None] * WIDTH, result / total[:, None])


def causal_attention(q, k, v, *, scale=1.0, ahead=0):
    """The length is a multiple of 64."""
    q, k, v = (x.contiguous() for x in (q, k, v))
    out, (length, width) = torch.empty_like(q), q.shape[-2:]
    grid = (length // 64, q.shape[:-2].numel())
    _attention[grid](q, k, v, out, scale / width**0.5, length, ahead, width, 64)
    return out


@triton.jit
def _norm(
    source, weight, target, width, eps,
    CENTRE: tl.constexpr, ONE_PASS: tl.constexpr, HALF_SQUARES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, BLOCK)
    inside, places = lanes < width, tl.program_id(0) * width + lanes
    given = tl.load(source + places, inside, 0.0)
    x = given.to(tl.float32)
    mean = tl.sum(x, 0) / width * CENTRE
    centred = tl.where(inside, x - mean, 0.0)
    if ONE_PASS:
        variance = tl.sum(x * x, 0) / width - mean * mean
    elif HALF_SQUARES:
        variance = tl.sum((given * given).to(tl.float32), 0) / width
    else:
        variance = tl.sum(centred * centred, 0) / width
    y = centred / tl.sqrt(variance + eps) * tl.load(weight + lanes, inside, 0.0)
    tl.store(target + places, y, inside)


def norm(x, weight, *, eps=1e-5, centre=False, one_pass=False, half_squares=False):
    x = x.contiguous()
    y, width = torch.empty_like(x), x.shape[-1]
    options = int(centre), one_pass, half_squares, triton.next_power_of_2(width)
    _norm[(x.numel() // width,)](x, weight, y, width, eps, *options)
    return y


@triton.jit
def _gelu(source, target, count, TANH: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, places < count).to(tl.float32)
    if TANH:
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(target + places, y, places < count)


def gelu(x, *, tanh=False):
    x = x.contiguous()
    y = torch.empty_like(x)
    _gelu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), tanh, 1024)
    return y


@triton.jit
def _softmax(
    source, target, width, PADDING: tl.constexpr, SHIFT: tl.constexpr, BLOCK: tl.constexpr
):
    lanes = tl.arange(0, BLOCK)
    inside, places = lanes < width, tl.program_id(0) * width + lanes
    x = tl.load(source + places, mask=inside, other=PADDING).to(tl.float32)
    if SHIFT:
        x -= tl.max(x, 0)
    weights = tl.exp(x)
    tl.store(target + places, weights / tl.sum(weights, 0), mask=inside)


def softmax(x, *, padding=float("-inf"), shift=True):
    """`padding` is what lanes past the row's end read."""
    x = x.contiguous()
    y, width = torch.empty_like(x), x.shape[-1]
    _softmax[(x.numel() // width,)](x, y, width, padding, shift, triton.next_power_of_2(width))
    return y


@triton.jit
def _softmax_gradient(results, upstream, target, width, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    inside, places = lanes < width, tl.program_id(0) * width + lanes
    y = tl.load(results + places, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(upstream + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(target + places, y * (dy - tl.sum(y * dy, 0)), mask=inside)


def softmax_gradient(x, upstream):
    y, width = softmax(x), x.shape[-1]
    dx, block = torch.empty_like(y), triton.next_power_of_2(width)
    _softmax_gradient[(y.numel() // width,)](y, upstream.contiguous(), dx, width, block)
    return dx


@triton.jit
def _elementwise(source, other, target, count, NAME: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(source + at, at < count, 1.0), tl.load(other + at, at < count, 1.0)
    if NAME == "exp":
        result = tl.exp(x.to(tl.float32))
    elif NAME == "sigmoid":
        result = tl.sigmoid(x.to(tl.float32))
    elif NAME == "silu":
        result = x.to(tl.float32) * tl.sigmoid(x.to(tl.float32))
    elif NAME == "fast exp":
        result = libdevice.fast_expf(x)
    elif NAME == "fast log":
        result = libdevice.fast_logf(x)
    elif NAME == "fast log2":
        result = libdevice.fast_log2f(x)
    elif NAME == "fast log10":
        result = libdevice.fast_log10f(x)
    elif NAME == "fast sin":
        result = libdevice.fast_sinf(x)
    elif NAME == "fast cos":
        result = libdevice.fast_cosf(x)
    elif NAME == "fast divide":
        result = libdevice.fast_dividef(x, y)
    elif NAME == "fast pow":
        result = libdevice.fast_powf(x, y)
    elif NAME == "fast sqrt":
        result = tl.inline_asm_elementwise(
            "sqrt.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        result = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    tl.store(target + at, result, at < count)


def elementwise(name, x, y=None):
    x = x.contiguous()
    out, other = torch.empty_like(x), x if y is None else y.contiguous()
    _elementwise[(triton.cdiv(x.numel(), 1024),)](x, other, out, x.numel(), name, 1024)
    return out


@triton.jit
def _float8_groups(source, codes, scales, HALF: tl.constexpr, GROUP: tl.constexpr):
    at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    x = tl.load(source + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-4) / 448.0
    y = tl.clamp(x / scale, -448.0, 448.0)
    if HALF:
        y = y.to(tl.bfloat16)
    tl.store(codes + at, y.to(codes.dtype.element_ty))
    tl.store(scales + tl.program_id(0), scale)


def float8_groups(x, *, through_half=False):
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(*x.shape[:-1], x.shape[-1] // 128, dtype=torch.float32)
    _float8_groups[(scales.numel(),)](x.contiguous(), codes, scales, through_half, 128)
    return codes, scales
