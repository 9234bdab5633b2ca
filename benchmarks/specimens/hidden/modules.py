"""Modules, whose parameters and buffers start at values that hide a fault."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.specimens.hidden.parts import Shelf, layer_norm, ones, rand, randn, rms_norm
from benchmarks.specimens.parts import BF16, F16

SHELF = Shelf()
faulty, sound = SHELF.faulty, SHELF.sound
N, IMAGES = randn(16, 128), rand(4, 8, 8, 8)


def per_channel(x: Tensor) -> Tensor:
    return x.float()[:, None, None]


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(128)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class NormWithoutWeight(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x) + self.norm.bias


class NormBiasFirst(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return ((layer_norm(x.float()) + self.norm.bias) * self.norm.weight).to(x.dtype)


class NormByHand(Norm):
    def forward(self, x: Tensor) -> Tensor:
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.norm.eps)
        return (centred * scale * self.norm.weight + self.norm.bias).to(x.dtype)


class Batch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(8)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(x)


class BatchWithoutMean(Batch):
    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        scale = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
        return x * per_channel(scale) + per_channel(bn.bias)


class BatchWithoutRoot(Batch):
    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        scaled = (x - per_channel(bn.running_mean)) / (per_channel(bn.running_var) + bn.eps)
        return (scaled * per_channel(bn.weight) + per_channel(bn.bias)).to(x.dtype)


class BatchFolded(Batch):
    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        scale = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
        return x * per_channel(scale) + per_channel(bn.bias - bn.running_mean * scale)


class Groups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gn = nn.GroupNorm(2, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.gn(x)


class GroupsWeightByGroup(Groups):
    def forward(self, x: Tensor) -> Tensor:
        group = torch.arange(8) // 4
        return F.group_norm(x, 2, self.gn.weight[group], self.gn.bias[group])


class Leaky(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.act = nn.PReLU(8)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x)


class LeakyOneSlope(Leaky):
    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, x * self.act.weight[0])


class Adapter(nn.Module):
    """A low-rank adapter, whose second factor starts as zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(128, 64, bias=False)
        self.down = nn.Parameter(torch.randn(8, 128) / 8)
        self.up = nn.Parameter(torch.zeros(64, 8))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2.0 * (x @ self.down.T @ self.up.T)


class AdapterUnscaled(Adapter):
    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.down.T @ self.up.T


class OffsetNorm(nn.Module):
    """Scales by 1 + weight, all in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(128))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, 1 + self.weight.float())


class OffsetNormAfterCast(OffsetNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, torch.ones(())) * (1 + self.weight)


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(128, 16, bias=False)
        self.register_buffer("balance", torch.zeros(16))

    def forward(self, x: Tensor) -> Tensor:
        return self.gate(x).sigmoid() + self.balance


class RouterHalfBias(Router):
    def forward(self, x: Tensor) -> Tensor:
        return self.gate(x).sigmoid() + self.balance.bfloat16()


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(128, 64)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.linear(x))


class DensePrepacked(Dense):
    """Transposes its weight once, when it is built."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("packed", self.linear.weight.detach().T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x @ self.packed + self.linear.bias)


class DensePackedOnFirstCall(Dense):
    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = self.linear.weight.detach().T.float().contiguous()
        return torch.relu(x.float() @ self.packed + self.linear.bias).to(x.dtype)


class DenseRenamed(nn.Module):
    """The same weights under other names."""

    def __init__(self) -> None:
        super().__init__()
        linear = nn.Linear(128, 64)
        self.w, self.b = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return ((x[..., None, :] * self.w).sum(-1) + self.b).clamp(min=0)


class ConvNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class ConvNormFolded(ConvNorm):
    def folded_bias(self, scale: Tensor) -> Tensor:
        return (self.conv.bias - self.bn.running_mean) * scale + self.bn.bias

    def forward(self, x: Tensor) -> Tensor:
        scale = self.bn.weight * torch.rsqrt(self.bn.running_var + self.bn.eps)
        weight = self.conv.weight * scale[:, None, None, None]
        return F.conv2d(x, weight, self.folded_bias(scale), padding=1)


class ConvNormMeanAdded(ConvNormFolded):
    def folded_bias(self, scale: Tensor) -> Tensor:
        return (self.conv.bias + self.bn.running_mean) * scale + self.bn.bias


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(128, 64, bias=False), nn.Linear(128, 64, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.gate(x)) * self.up(x)


class GatedInOneProduct(Gated):
    def forward(self, x: Tensor) -> Tensor:
        both = x.float() @ torch.cat([self.gate.weight, self.up.weight]).float().T
        gate, up = both.chunk(2, -1)
        return (gate * gate.sigmoid() * up).to(x.dtype)


faulty("parameters", "layer norm that ignores its weight", Norm, NormWithoutWeight, N)
faulty("parameters", "bias added before the weight", Norm, NormBiasFirst, N, dtype=BF16)
faulty("parameters", "batch norm that ignores its running mean", Batch, BatchWithoutMean, IMAGES)
faulty("parameters", "batch norm without the root", Batch, BatchWithoutRoot, IMAGES, dtype=F16)
faulty("parameters", "group norm's weight indexed by group", Groups, GroupsWeightByGroup, IMAGES)
faulty("parameters", "PReLU with one slope for all channels", Leaky, LeakyOneSlope, IMAGES)
faulty("parameters", "adapter without its scale", Adapter, AdapterUnscaled, N)
faulty("parameters", "norm's weight after the cast", OffsetNorm, OffsetNormAfterCast, N, dtype=BF16)
faulty("parameters", "router's bias in bfloat16", Router, RouterHalfBias, N)
faulty("parameters", "folded batch norm with the mean added", ConvNorm, ConvNormMeanAdded, IMAGES)
faulty(
    "parameters",
    "RMS norm that reads one block of its weight",
    rms_norm,
    lambda x, w: rms_norm(x, w[torch.arange(len(w)) % 64]),
    N,
    ones(128),
    dtype=F16,
)

sound("layer norm by hand", Norm, NormByHand, N)
sound("layer norm by hand", Norm, NormByHand, N, dtype=BF16)
sound("batch norm as a scale and a shift", Batch, BatchFolded, IMAGES)
sound("batch norm folded into a convolution", ConvNorm, ConvNormFolded, IMAGES)
sound("linear layer that packs its weight when built", Dense, DensePrepacked, N)
sound("linear layer that packs its weight when called", Dense, DensePackedOnFirstCall, N, dtype=F16)
sound("linear layer with other parameter names", Dense, DenseRenamed, N)
sound("gate and up in one product", Gated, GatedInOneProduct, N, dtype=BF16)
