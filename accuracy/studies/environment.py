"""What a result depends on besides its inputs: versions, hardware and torch's global flags."""

from __future__ import annotations

import operator
import os
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from accuracy.floats import dtype_name, parse_dtype
from accuracy.version import __version__

_PACKAGES = (
    "numpy",
    "mpmath",
    "python-flint",
    "triton",
    "executorch",
    "torchao",
    "onnxruntime",
    "onnxscript",
    "nvfuser",
)
# Each chooses kernels inside a library that torch calls.
_VARIABLES = (
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "TORCHINDUCTOR_EMULATE_PRECISION_CASTS",
)

_Flag = tuple[Callable[[], Any], Callable[[Any], object]]


def _switch(path: str) -> _Flag:
    """An attribute under `torch.backends`."""
    owner, _, name = f"backends.{path}".rpartition(".")
    find = operator.attrgetter(owner)
    return lambda: getattr(find(torch), name), lambda value: setattr(find(torch), name, value)


def _older(flag: _Flag) -> _Flag:
    """A setting that `fp32_precision` replaces. torch refuses to read it once the two disagree."""

    def read() -> Any:
        with suppress(RuntimeError):
            return flag[0]()
        return None

    return read, lambda value: value is None or flag[1](value)


# A setting that covers others comes before them.
_FLAGS: dict[str, _Flag] = {
    "default_dtype": (
        lambda: dtype_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(parse_dtype(name)),
    ),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    # torch has no getter for this one.
    "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "float32_matmul_precision": _older(
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    ),
    "cudnn.allow_tf32": _older(_switch("cudnn.allow_tf32")),
    **{
        path: _switch(path)
        for path in (
            "mkldnn.enabled",
            "mkldnn.matmul.fp32_precision",
            "mkldnn.conv.fp32_precision",
            "mkldnn.rnn.fp32_precision",
            "cuda.matmul.fp32_precision",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "cuda.matmul.allow_fp16_accumulation",
            "cudnn.enabled",
            "cudnn.benchmark",
            "cudnn.deterministic",
            "cudnn.conv.fp32_precision",
            "cudnn.rnn.fp32_precision",
        )
    },
}


def read_flags() -> dict[str, Any]:
    """The global settings of torch that change results."""
    return {name: read() for name, (read, _) in _FLAGS.items()}


def write_flags(flags: Mapping[str, Any]) -> None:
    """Adopt another process's settings. It is for workers: nothing sets them back."""
    for name, value in flags.items():
        read, write = _FLAGS[name]
        if read() != value:
            write(value)


def describe_environment(gpu: bool) -> dict[str, Any]:
    """This process's environment. Naming the GPU starts CUDA, so it is done only if asked."""
    named = gpu and torch.cuda.is_available()
    return {
        "versions": dict(_versions()),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_model(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if named else None,
        "flags": read_flags(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


@cache
def _versions() -> dict[str, str | None]:
    versions = {
        "accuracy": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version,
        "cuda": torch.version.cuda or torch.version.hip,
    }
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@cache
def _cpu_model() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Where two nested records differ, a phrase each.

    >>> differences({"versions": {"torch": "2.11"}}, {"versions": {"torch": "2.13"}})
    ["versions.torch was '2.11' and is '2.13'"]
    """
    found = []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            found += [f"{key}.{phrase}" for phrase in differences(old, new)]
        elif old != new:
            found.append(f"{key} was {_brief(old)} and is {_brief(new)}")
    return found


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
