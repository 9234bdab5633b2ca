"""PyTorch's CUDA and ROCm random generator, reproduced on a CPU.

Every GPU thread owns a Philox4x32-10 stream, keyed by the seed. The counter holds the thread's
number and how many blocks of four words earlier draws have used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from accuracy.internals import TorchDispatchMode, tree_leaves
from accuracy.oracle.recording.functional import named_arguments

_BLOCK_SIZE = 256
_H100_THREADS = 132 * 2048
# A T4 holds this many threads at once. Longer draws are laid out by the size of the GPU.
_PORTABLE_LENGTH = 40 * 1024
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[np.ndarray], key: int) -> np.ndarray:
    """Philox4x32-10 of four arrays of 32-bit words, as uint64 with the words in the last axis.

    >>> hex(philox(np.zeros((4, 1)), key=0)[0, 0])
    '0x6627e8d5'
    """
    words: list[Any] = [np.asarray(word, dtype=np.uint64) for word in counter]
    a, b, c, d = words
    low, high = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & _WORD, first >> 32 ^ d ^ high, first & _WORD
        low, high = low + 0x9E3779B9 & _WORD, high + 0xBB67AE85 & _WORD
    return np.stack([a, b, c, d], axis=-1)


class CudaGenerator:
    """The draws that follow `torch.cuda.manual_seed(seed)`, as flat CPU tensors.

    `threads` is how many threads the GPU holds at once. `caveats` collects the reasons why the
    draws since the last seeding may differ from a GPU's.

    >>> CudaGenerator(0).uniform(3, torch.float32, 0, 1)
    tensor([0.3990, 0.5167, 0.0249])
    """

    def __init__(self, seed: int, *, threads: int = _H100_THREADS) -> None:
        self._threads = threads
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> None:
        self._seed, self._used = seed, 0
        self.caveats: set[str] = set()

    def uniform(self, count: int, dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
        """What `Tensor.uniform_` draws."""
        start, stop = torch.tensor([low, high], dtype=dtype)
        width, offset = (stop - start).item(), start.item()
        if dtype == torch.float64:
            unit = self._draw(count, 2, _unit_doubles)
            values = torch.from_numpy(_fused_multiply_add(unit, width, offset))
        else:
            # The kernel fuses the product and the sum, as working in float64 does.
            unit = self._draw(count, 4, _unit_floats)
            values = torch.from_numpy(unit * width + offset).float().to(dtype)
        return torch.where(values == stop, start, values)

    def integers(self, count: int, low: int, high: int) -> torch.Tensor:
        """What `torch.randint` draws, as int64."""
        if high - low >= 2**28:
            words = self._draw(count, 2, lambda words: words[:, ::2] << 32 | words[:, 1::2])
        else:
            words = self._draw(count, 4, lambda words: words)
        return torch.from_numpy((words % np.uint64(high - low)).view(np.int64) + low)

    def normal(self, count: int, dtype: torch.dtype, mean: float, std: float) -> torch.Tensor:
        """What `Tensor.normal_` draws, but for the last bits: the GPU's sine is approximate."""
        self.caveats.add("normal draws match a GPU's only to about six digits")
        wide = dtype == torch.float64

        def box_muller(words: np.ndarray) -> np.ndarray:
            unit = _unit_doubles(words) if wide else _unit_floats(words)
            radius, angle = np.sqrt(-2 * np.log(unit[:, ::2])), 2 * math.pi * unit[:, 1::2]
            pairs = np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=-1)
            return pairs.reshape(unit.shape)

        values = self._draw(count, 2 if wide else 4, box_muller)
        return torch.from_numpy(values * std + mean).to(dtype)

    def _draw(
        self, count: int, per_block: int, convert: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """`count` values in the kernel's order: each round, every thread makes `per_block`."""
        if count > _PORTABLE_LENGTH:
            self.caveats.add("a tensor this large is filled differently on each model of GPU")
        threads = min(self._threads, _BLOCK_SIZE * max(1, math.ceil(count / _BLOCK_SIZE)))
        rounds = math.ceil(count / (threads * per_block))
        block = np.repeat(np.arange(rounds, dtype=np.uint64) + self._used, threads)
        thread = np.tile(np.arange(threads), rounds)
        self._used += rounds
        words = philox([block & _WORD, block >> 32, thread, np.zeros_like(thread)], self._seed)
        values = convert(words).reshape(rounds, threads, per_block)
        return values.transpose(0, 2, 1).reshape(-1)[:count]


def _unit_floats(words: np.ndarray) -> np.ndarray:
    unit = words.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33)
    return unit.astype(np.float64)


def _unit_doubles(words: np.ndarray) -> np.ndarray:
    return (words[:, ::2] ^ words[:, 1::2] << 21).astype(np.float64) * 2.0**-53 + 2.0**-54


def _fused_multiply_add(unit: np.ndarray, width: float, offset: float) -> np.ndarray:
    """unit·width + offset, with the rounding errors of both steps recovered and added back."""

    def split(value: Any) -> tuple[Any, Any]:
        mantissa, exponent = np.frexp(value)
        head = np.ldexp(np.round(mantissa * 2.0**26), exponent - 26)
        return head, value - head

    (a, b), (c, d) = split(unit), split(width)
    product = unit * width
    product_error = ((a * c - product) + a * d + b * c) + b * d
    total = product + offset
    share = total - product
    sum_error = (product - (total - share)) + (offset - share)
    return total + (sum_error + product_error)


class _Draws(TorchDispatchMode):
    """Replaces what random operators drew from the CPU's generator by the GPU's values."""

    def __init__(self, generator: CudaGenerator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            result = func(*args, **kwargs)
        options = named_arguments(func, args, kwargs)
        name = func.overloadpacket.__name__.removesuffix("_like")
        if not isinstance(result, torch.Tensor) or not self._fill(result, name, options):
            self._generator.caveats.add(f"the GPU's {name} is not reproduced")
        return result

    def _fill(self, tensor: torch.Tensor, name: str, options: dict[str, Any]) -> bool:
        target = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        count, dtype = target.numel(), target.dtype
        low = options.get("from", options.get("low", 0))
        high = options.get("to", options.get("high"))
        if options.get("generator") is not None or isinstance(high, torch.Tensor):
            return False
        if name in ("rand", "uniform_"):
            values = self._generator.uniform(count, dtype, low, 1 if high is None else high)
        elif name in ("randn", "normal_"):
            std = options.get("std", 1) / (math.sqrt(2) if tensor.is_complex() else 1)
            values = self._generator.normal(count, dtype, options.get("mean", 0), std)
        elif name in ("randint", "random_") and high is not None:
            values = self._generator.integers(count, low, high)
        else:
            return False
        # Kernels walk a tensor in memory order.
        walked = target.permute(sorted(range(target.ndim), key=target.stride, reverse=True))
        walked.copy_(values.view(walked.shape))
        return True


class _Placement(TorchFunctionMode):
    """Keeps "CUDA" tensors on the CPU and remembers which they are.

    Sample generators also draw on the CPU, and those draws must not move the GPU's generator.
    """

    def __init__(self, generator: CudaGenerator) -> None:
        super().__init__()
        self._draws = _Draws(generator)
        self._placed = torch.utils.weak.WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.device:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(tensor in self._placed for tensor in tensors)
        if on_gpu and func == torch.Tensor.device.__get__:  # type: ignore[attr-defined]
            return torch.device("cuda", 0)
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            on_gpu, args = torch.device(args[1]).type == "cuda", (args[0], "cpu", *args[2:])
        elif kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if not on_gpu or func is torch.Tensor.cpu:
            return func(*args, **kwargs)
        with self._draws:
            result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._placed[leaf] = True
        return result


@contextmanager
def emulated_cuda(generator: CudaGenerator) -> Iterator[None]:
    """Inside, tensors made with `device="cuda"` lie on the CPU and draw from `generator`.

    >>> with emulated_cuda(CudaGenerator(0)):
    ...     x = torch.rand(3, device="cuda")
    >>> x
    tensor([0.3990, 0.5167, 0.0249])
    """
    with _Placement(generator):
        yield
