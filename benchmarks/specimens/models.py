"""A decoder and an encoder, with faulty and sound ports of them. All are model-written."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, WORDS = 96, 4, 128
HEAD = WIDTH // HEADS
#: The position of the first token, far enough on for bfloat16 to lose count.
START = 1000


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(WIDTH) / 4)

    def forward(self, x: Tensor) -> Tensor:
        return (unit(x.float()) * self.weight.float()).to(self.weight.dtype)


def unit(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Rotary(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return tables(positions(x), frequencies(), x.dtype)


def positions(x: Tensor) -> Tensor:
    return torch.arange(START, START + x.shape[1]).float()


def frequencies(base: float = 1e4) -> Tensor:
    return base ** -(torch.arange(0, HEAD, 2).float() / HEAD)


def tables(at: Tensor, rates: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = (at[:, None].float() * rates.float()).repeat(1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def split(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float = HEAD**-0.5, ahead: int = 0) -> Tensor:
    scores = q @ k.mT * scale
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + ahead)
    return scores.masked_fill(later, -math.inf).float().softmax(-1).to(v.dtype) @ v


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.q(x), self.k(x), self.v(x)

    def share(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(2, 1)

    rotate, attend = staticmethod(rotate), staticmethod(attend)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = map(split, self.project(x))
        q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
        return self.o(self.attend(q, self.share(k), self.share(v)).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.act, self.down = nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.gate(x)) * self.up(x))


class Router(nn.Module):
    """Its bias steers only the choice, and stays in float32."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, WIDTH) / WIDTH)
        self.bias = 8 + torch.randn(experts) / 32

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = F.linear(x.float(), self.weight.float()).sigmoid()
        chosen = (scores + self.bias).topk(2).indices
        return scores.gather(-1, chosen).to(x.dtype), chosen


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = Router(4), nn.ModuleList(Gated() for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        (weights, chosen), total = self.router(flat), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            total = total.index_add(0, token, expert(flat[token]) * weights[token, rank, None])
        return total.view_as(x)


class Block(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(), Norm(), mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), cos, sin)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, depth: int, mlp: type[nn.Module] = Gated) -> None:
        super().__init__()
        self.embed, self.rotary = nn.Embedding(WORDS, WIDTH), Rotary()
        self.blocks = nn.ModuleList(Block(mlp()) for _ in range(depth))
        self.norm, self.head = Norm(), nn.Linear(WIDTH, WORDS, bias=False)
        nn.init.normal_(self.embed.weight, std=1 / WIDTH**0.5)
        self.head.weight = self.embed.weight

    def scaled(self, x: Tensor) -> Tensor:
        return x * math.sqrt(WIDTH)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.scaled(self.embed(ids))
        cos, sin = self.rotary(x)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).chunk(3, -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = map(split, self.project(x))
        x = self.norm1(x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.mlp(x))


class Encoder(nn.Module):
    """Token 0 is padding."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def masked(self, dtype: torch.dtype) -> float:
        return torch.finfo(dtype).min

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]))
        mask = x.new_zeros(ids.shape).masked_fill(ids == 0, self.masked(x.dtype))[:, None, None]
        for layer in self.layers:
            x = layer(x, mask)
        return x


def build(family: str, depth: int = 12, seed: int = 0) -> tuple[nn.Module, Tensor]:
    """A model in bfloat16, and its input."""
    torch.manual_seed(seed)
    ids = torch.randint(1, WORDS, (2, 24))
    ids[1, 17:] *= family != "encoder"
    mlp = Mixture if family == "mixture" else Gated
    model = Encoder(depth) if family == "encoder" else Decoder(depth, mlp)
    if family == "loud":  # its scores and hidden values are beyond float16's range
        for block in model.blocks:
            for linear in (block.attention.q, block.attention.k, block.mlp.gate, block.mlp.up):
                linear.weight.data *= 256
            block.mlp.down.weight.data /= 256**2
    return model.bfloat16().eval(), ids


def spoilt(output: Tensor) -> dict[str, Tensor]:
    swapped = output.clone()
    swapped[0, 7] = output[0, 8]
    scaled = {"zeros": 0.0, "negated": -1.0, "a tenth too much": 1.1}
    return {name: output * x for name, x in scaled.items()} | {"one wrong token": swapped}


@dataclass(frozen=True)
class Port:
    """A copy of a model, changed at each module that has the `path`. In a fault the "*" is the
    middle layer, and in a sound port every layer."""

    name: str
    family: str
    path: str
    change: Callable[[Any], object]
    is_faulty: bool = True
    grad: bool = False

    def place(self, depth: int) -> str:
        return self.path.replace("*", str(depth // 2))

    def of(self, model: nn.Module, depth: int = 12) -> nn.Module:
        port, every = copy.deepcopy(model), {self.path.replace("*", str(i)) for i in range(depth)}
        for path in [self.place(depth)] if self.is_faulty else sorted(every):
            self.change(port.get_submodule(path))
        return port


def using(**methods: Callable[..., Any]) -> Callable[[nn.Module], None]:
    """Replaces these methods of a module."""

    def change(module: nn.Module) -> None:
        vars(module).update({name: MethodType(x, module) for name, x in methods.items()})

    return change


def forward(method: Callable[..., Any]) -> Callable[[nn.Module], None]:
    return using(forward=method)


def summed_in_bfloat16(a: Tensor, b: Tensor, step: int) -> Tensor:
    total = a.new_zeros(*a.shape[:-1], b.shape[-1])
    for start in range(0, len(b), step):
        total = total + a[..., start : start + step] @ b[start : start + step]
    return total


def truncated(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


def interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def scores_in_float16(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q.half(), k.half(), v.half()).bfloat16()


def hidden_in_float16(m: Gated, x: Tensor) -> Tensor:
    return m.down((m.act(m.gate(x)).half() * m.up(x).half()).bfloat16())


def unbiased_variance(m: nn.LayerNorm, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True)
    return ((x - mean) * torch.rsqrt(variance + m.eps) * m.weight + m.bias).to(x.dtype)


class NarrowWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return pull @ weight, summed_in_bfloat16(pull.flatten(0, 1).T, x.flatten(0, 1), 1)


def constant_divisor(m: Norm, x: Tensor) -> Tensor:
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).detach()
    return (x.float() * scale * m.weight.float()).to(x.dtype)


_NORM, _ATTENTION, _MLP = "blocks.*.norm2", "blocks.*.attention", "blocks.*.mlp"
FAULTS = [
    Port(
        "rotary positions in bfloat16",
        "decoder",
        "rotary",
        forward(lambda m, x: tables(positions(x).bfloat16(), frequencies(), x.dtype)),
    ),
    Port(
        "rotary frequencies in bfloat16",
        "decoder",
        "rotary",
        forward(lambda m, x: tables(positions(x), frequencies().bfloat16(), x.dtype)),
    ),
    Port(
        "another rotary base",
        "decoder",
        "rotary",
        forward(lambda m, x: tables(positions(x), frequencies(1e5), x.dtype)),
    ),
    Port(
        "embedding scale rounded to bfloat16",
        "decoder",
        "",
        using(scaled=lambda m, x: x * torch.tensor(math.sqrt(WIDTH), dtype=x.dtype)),
    ),
    Port(
        "norm's weight after the cast",
        "decoder",
        _NORM,
        forward(lambda m, x: unit(x.float()).to(x.dtype) * m.weight),
    ),
    Port("norm in bfloat16", "decoder", _NORM, forward(lambda m, x: unit(x) * m.weight)),
    Port(
        "norm with a larger epsilon",
        "decoder",
        _NORM,
        forward(lambda m, x: (unit(x.float(), 0.03) * m.weight).to(x.dtype)),
    ),
    Port(
        "norm that subtracts the mean",
        "decoder",
        _NORM,
        forward(lambda m, x: F.layer_norm(x, (WIDTH,), m.weight)),
    ),
    Port("float16 overflow in the scores", "loud", _ATTENTION, using(attend=scores_in_float16)),
    Port("float16 overflow in the feed-forward layer", "loud", _MLP, forward(hidden_in_float16)),
    Port(
        "scale from the model's width",
        "decoder",
        _ATTENTION,
        using(attend=lambda m, *qkv: attend(*qkv, scale=WIDTH**-0.5)),
    ),
    Port(
        "mask that shows the next token",
        "decoder",
        _ATTENTION,
        using(attend=lambda m, *qkv: attend(*qkv, ahead=1)),
    ),
    Port(
        "interleaved rotary pairs",
        "decoder",
        _ATTENTION,
        using(rotate=lambda m, *x: interleaved(*x)),
    ),
    Port(
        "key heads tiled, not repeated",
        "decoder",
        _ATTENTION,
        using(share=lambda m, x: x.repeat(1, 2, 1, 1)),
    ),
    Port(
        "values through float8",
        "decoder",
        _ATTENTION,
        using(attend=lambda m, q, k, v: attend(q, k, v.to(torch.float8_e4m3fn).to(v.dtype))),
    ),
    Port(
        "gate and up swapped",
        "decoder",
        _MLP,
        forward(lambda m, x: m.down(m.act(m.up(x)) * m.gate(x))),
    ),
    Port("gelu for silu", "decoder", f"{_MLP}.act", forward(lambda m, x: F.gelu(x))),
    Port(
        "sums kept in bfloat16",
        "decoder",
        f"{_MLP}.down",
        forward(lambda m, x: summed_in_bfloat16(x, m.weight.T, 4)),
    ),
    Port(
        "last term of a product dropped",
        "decoder",
        f"{_MLP}.up",
        forward(lambda m, x: x[..., :-1] @ m.weight.T[:-1]),
    ),
    Port(
        "a cast that truncates",
        "decoder",
        f"{_ATTENTION}.o",
        forward(lambda m, x: truncated(x.float() @ m.weight.float().T)),
    ),
    Port(
        "weights through float8",
        "decoder",
        f"{_ATTENTION}.v",
        lambda m: m.weight.data.copy_(m.weight.to(torch.float8_e4m3fn)),
    ),
    Port(
        "parallel residual",
        "decoder",
        "blocks.*",
        forward(lambda m, x, *at: x + m.attention(m.norm1(x), *at) + m.mlp(m.norm2(x))),
    ),
    Port(
        "logits capped",
        "decoder",
        "head",
        forward(lambda m, x: (F.linear(x, m.weight).float() / 10).tanh().mul(10).to(x.dtype)),
    ),
    Port(
        "router's bias in bfloat16",
        "mixture",
        f"{_MLP}.router",
        lambda m: setattr(m, "bias", m.bias.bfloat16()),
    ),
    Port(
        "one expert's weights off by 2%",
        "mixture",
        f"{_MLP}.experts.1.up",
        lambda m: m.weight.data.mul_(1.02),
    ),
    Port(
        "gradients accumulated in bfloat16",
        "decoder",
        f"{_MLP}.up",
        forward(lambda m, x: NarrowWeightGradient.apply(x, m.weight)),
        grad=True,
    ),
    Port(
        "norm's divisor left out of the gradient",
        "decoder",
        _NORM,
        forward(constant_divisor),
        grad=True,
    ),
    Port(
        "padding mask ignored",
        "encoder",
        "layers.*",
        using(attend=lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v)),
    ),
    Port(
        "sigmoid approximation of gelu",
        "encoder",
        "layers.*.mlp.1",
        forward(lambda m, x: x * (1.702 * x).sigmoid()),
    ),
    Port("bias left out", "encoder", "layers.*.out", forward(lambda m, x: F.linear(x, m.weight))),
    Port("variance divided by N - 1", "encoder", "layers.*.norm1", forward(unbiased_variance)),
    Port(
        "positions off by one",
        "encoder",
        "places",
        forward(lambda m, at: F.embedding(at + 1, m.weight)),
    ),
]


def fuse_projections(m: Attention) -> None:
    m.qkv = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
    m.qkv.weight = nn.Parameter(torch.cat([m.q.weight, m.k.weight, m.v.weight]))
    del m.q, m.k, m.v
    using(project=lambda m, x: m.qkv(x).split([WIDTH, WIDTH // 2, WIDTH // 2], -1))(m)


def fuse_gate_into_up(m: Gated) -> None:
    def fused(m: Gated, x: Tensor) -> Tensor:
        gate, up = m.up(x).chunk(2, -1)
        return m.down(F.silu(gate) * up)

    m.up.weight = nn.Parameter(torch.cat([m.gate.weight, m.up.weight]))
    forward(fused)(m)


def split_projections(m: Layer) -> None:
    m.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    for part, weight, bias in zip(m.parts, m.qkv.weight.chunk(3), m.qkv.bias.chunk(3), strict=True):
        part.weight, part.bias = nn.Parameter(weight), nn.Parameter(bias)
    del m.qkv
    using(project=lambda m, x: [part(x) for part in m.parts])(m)


def fuse_sum_into_norm(m: Block) -> None:
    def summing(m: Norm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x.float() + residual
        return Norm.forward(m, total), total.to(x.dtype)

    def block(m: Block, x: Tensor, *at: Tensor) -> Tensor:
        hidden, x = m.norm2(m.attention(m.norm1(x), *at), x)
        return x + m.mlp(hidden)

    forward(summing)(m.norm2)
    forward(block)(m)


def wide_residual(m: Block, x: Tensor, *at: Tensor) -> Tensor:
    total = x.float() + m.attention(m.norm1(x), *at)
    return (total + m.mlp(m.norm2(total.to(x.dtype)))).to(x.dtype)


def permute_for_interleaving(m: Attention) -> None:
    order = torch.arange(HEAD).view(2, -1).T.flatten()
    for linear in (m.q, m.k):
        linear.weight.data = linear.weight.unflatten(0, (-1, HEAD))[:, order].flatten(0, 1)
    using(rotate=lambda m, x, cos, sin: interleaved(x, cos[:, order], sin[:, order]))(m)


def move_a_scale(m: Gated) -> None:
    m.up.weight.data *= 4
    m.down.weight.data /= 4


def online_softmax(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q.float() @ k.float().mT * HEAD**-0.5
    scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.to(v.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype)


def sdpa(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def sound(name: str, family: str, path: str, change: Any, *, grad: bool = False) -> Port:
    return Port(name, family, path, change, is_faulty=False, grad=grad)


SOUND = [
    sound("a plain copy, with gradients", "encoder", "", lambda m: None, grad=True),
    sound("fused projections", "decoder", _ATTENTION, fuse_projections),
    sound("fused projections, with gradients", "decoder", _ATTENTION, fuse_projections, grad=True),
    sound("gate fused into up", "decoder", _MLP, fuse_gate_into_up),
    sound("split projections", "encoder", "layers.*", split_projections),
    sound(
        "projections that are never called",
        "decoder",
        _ATTENTION,
        using(project=lambda m, x: [F.linear(x, p.weight) for p in (m.q, m.k, m.v)]),
    ),
    sound("SDPA for spelt-out attention", "decoder", _ATTENTION, using(attend=sdpa)),
    sound("SDPA, with gradients", "decoder", _ATTENTION, using(attend=sdpa), grad=True),
    sound(
        "spelt-out attention for SDPA",
        "encoder",
        "layers.*",
        using(attend=lambda m, q, k, v, mask: (q @ k.mT / HEAD**0.5 + mask).softmax(-1) @ v),
    ),
    sound("softmax divided last", "decoder", _ATTENTION, using(attend=online_softmax)),
    sound(
        "fused norm",
        "decoder",
        _NORM,
        forward(lambda m, x: F.rms_norm(x, (WIDTH,), m.weight, 1e-6)),
    ),
    sound("sum fused into the norm", "decoder", "blocks.*", fuse_sum_into_norm),
    sound("residual kept in float32", "decoder", "blocks.*", forward(wide_residual)),
    sound(
        "gating in float32",
        "decoder",
        _MLP,
        forward(lambda m, x: m.down((m.act(m.gate(x).float()) * m.up(x)).to(x.dtype))),
    ),
    sound(
        "rotary in float32",
        "decoder",
        _ATTENTION,
        using(rotate=lambda m, x, cos, sin: rotate(x.float(), cos, sin).to(x.dtype)),
    ),
    sound(
        "logits in float32",
        "decoder",
        "head",
        forward(lambda m, x: F.linear(x.float(), m.weight.float())),
    ),
    sound("silu spelt out", "decoder", f"{_MLP}.act", forward(lambda m, x: x * x.sigmoid())),
    sound(
        "bias added after the product",
        "encoder",
        "layers.*.out",
        forward(lambda m, x: x @ m.weight.T + m.bias),
    ),
    sound(
        "tokens in two chunks",
        "decoder",
        _MLP,
        forward(lambda m, x: torch.cat([Gated.forward(m, part) for part in x.chunk(2, 1)], 1)),
    ),
    sound(
        "weights permuted for interleaved rotary pairs",
        "decoder",
        _ATTENTION,
        permute_for_interleaving,
    ),
    sound("a scale moved between projections", "decoder", _MLP, move_a_scale),
    sound("infinity in the mask", "encoder", "", using(masked=lambda m, dtype: -math.inf)),
    sound("SDPA before a mixture of experts", "mixture", _ATTENTION, using(attend=sdpa)),
]
