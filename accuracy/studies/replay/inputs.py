"""The inputs that a logged OpInfo test may have had, rebuilt on a CPU."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from accuracy.errors import AccuracyError
from accuracy.inputs import opinfo
from accuracy.inputs.philox import CudaGenerator, emulated_cuda
from accuracy.internals import tree_leaves, tree_map
from accuracy.logs import Failure
from accuracy.logs.names import split_test
from accuracy.logs.samples import LoggedCall, Name, TensorSpec, parse_sample

#: The most elements, in and out, of a call that is built from a log's description.
MAX_ELEMENTS = 2**22
_MAX_SAMPLES = 1000
_CONSTANTS = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout)
}
# Templates that take OpInfo's larger set of inputs, for logs that do not say.
_USES_REFERENCE_INPUTS = re.compile("python_ref|numpy_ref|reference_numerics|compare_cpu")
_DEVICE = re.compile(r"(?:cuda|xpu|mps)(?::\d+)?")
_MAKES_OWN_INPUTS = re.compile(r"extremal|_(?:small|large|normal)|_vs_|non_standard")


class Match(enum.IntEnum):
    """How well a sample fits what the log says of it, best first."""

    EXACT = enum.auto()
    #: The logged shapes and arguments, at another index: indices drift between versions.
    MOVED = enum.auto()
    #: The logged index, where the log has no usable description.
    INDEX = enum.auto()
    #: Made from the log's description, since this PyTorch has no such sample.
    DESCRIBED = enum.auto()
    #: The log names no sample that exists here.
    ANY = enum.auto()


@dataclass(frozen=True)
class Rebuilt:
    """Arguments on the CPU, and why they may differ from the test's."""

    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]
    match: Match
    index: int | None
    caveats: tuple[str, ...]


class Rebuilder:
    """Finds a failure's operator in OpInfo's table, and redraws its samples."""

    def __init__(self, failure: Failure) -> None:
        self._failure = failure
        parts = split_test(failure.test or "", failure.sample_index is not None)
        self.template = parts.template if parts else ""
        entry = parts.entry if parts else (failure.op or "").replace(".", "_")
        self._info: Any = _entries().get(entry)
        if self._info is None:
            subject = (
                f"{failure.op!r} is not" if failure.op else "the log names no operator that is"
            )
            raise AccuracyError(
                f"{subject} in this PyTorch's OpInfo table, so the inputs cannot be rebuilt; "
                "pass the test's own inputs to compare"
            )
        dtype = _CONSTANTS.get(f"torch.{failure.dtype}")
        if not isinstance(dtype, torch.dtype):
            raise AccuracyError(
                "the log does not give the test's dtype; include the line with the test's name"
            )
        self._dtype = dtype
        self.name: str = getattr(self._info, "torch_opinfo", self._info).full_name
        self.fn: Callable[..., Any] = opinfo.function(self.name)
        self._logged = parse_sample(failure.sample or "")
        # PyTorch appends the device to the name of the class that holds the template.
        suite = (failure.suite or "").removesuffix((failure.device or "").upper())
        suites = dict.fromkeys(filter(None, (suite, parts and parts.suite)))
        self._seeds = [opinfo.seed_of_test(f"{name}.{self.template}") for name in suites]

    def candidates(self, every_seed: bool) -> Iterator[Rebuilt]:
        """The samples that fit the log, seeded as PyTorch does now or in every way that it has."""
        # Older versions use one seed for all tests, and the oldest do not reset it between samples.
        seeds = (*self._seeds, opinfo.DEFAULT_SEED, None)
        for seed in seeds if every_seed else seeds[:1]:
            found = False
            for candidate in self._samples(seed, self._logged):
                found = True
                yield candidate
                if candidate.match is Match.EXACT:
                    break
            if self._logged and not found:
                if self._can_build(self._logged):
                    yield self._described(self._logged, seed)
                else:
                    yield from self._samples(seed, None)

    def _samples(self, seed: int | None, logged: LoggedCall | None) -> Iterator[Rebuilt]:
        failure, info = self._failure, self._info
        reference = failure.sample_kind == "reference" or (
            failure.sample_kind is None and _USES_REFERENCE_INPUTS.search(self.template)
        )
        build = (reference and info.reference_inputs_func) or info.sample_inputs_func
        generator = CudaGenerator(opinfo.DEFAULT_SEED)
        # A builder that is no generator draws everything at once, before any reseeding.
        with self._drawing(generator, opinfo.DEFAULT_SEED) as device:
            source = iter(build(info, device, self._dtype, False))
            state = torch.get_rng_state()
        early = set(generator.caveats)
        for index in range(_MAX_SAMPLES + (failure.sample_index or 0)):
            with self._drawing(generator, seed):
                if seed is None:
                    torch.set_rng_state(state)
                sample = next(source, None)
                state = torch.get_rng_state()
                if sample is None:
                    return
                match = self._match(index, sample, logged)
            if match is not None:
                if "noncontiguous" in self.template:
                    sample = sample.noncontiguous()
                arguments = ((sample.input, *sample.args), dict(sample.kwargs))
                yield self._candidate(arguments, match, index, early | generator.caveats)

    def _match(self, index: int, sample: Any, logged: LoggedCall | None) -> Match | None:
        same_index = index == self._failure.sample_index
        if logged is None:
            return Match.INDEX if same_index else Match.ANY
        call = parse_sample(sample.summary())
        if call is None or not call.same_as(logged):
            return None
        return Match.EXACT if same_index else Match.MOVED

    def _described(self, call: LoggedCall, seed: int | None) -> Rebuilt:
        generator = CudaGenerator(opinfo.DEFAULT_SEED)
        with self._drawing(generator, seed) as device:
            arguments = tree_map(lambda leaf: self._realise(leaf, device), tuple(call))
        return self._candidate(arguments, Match.DESCRIBED, None, generator.caveats)

    def _can_build(self, call: LoggedCall) -> bool:
        """A log could ask for any amount of memory, so the call first runs without data."""
        try:
            inputs, kwargs = tree_map(lambda leaf: self._realise(leaf, "meta"), tuple(call))
            kwargs = kwargs | ({"device": "meta"} if "device" in kwargs else {})
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                leaves = tree_leaves((inputs, kwargs, self.fn(*inputs, **kwargs)))
        except Exception:  # An argument is no literal, or the operator does not take it.
            return False
        if sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)) > MAX_ELEMENTS:
            raise AccuracyError(
                f"the logged sample has over {MAX_ELEMENTS:,} elements, the limit; "
                "pass the test's own inputs to compare"
            )
        return True

    def _realise(self, leaf: Any, device: str) -> Any:
        if isinstance(leaf, Name):
            return _CONSTANTS[leaf.text]
        if not isinstance(leaf, TensorSpec):
            return leaf
        dtype: Any = _CONSTANTS.get(f"torch.{leaf.dtype}", self._dtype)
        if device == "meta":
            return torch.empty(leaf.shape, dtype=dtype, device=device)
        return torch.testing.make_tensor(
            leaf.shape, dtype=dtype, device=device, noncontiguous=not leaf.contiguous
        )

    @contextmanager
    def _drawing(self, generator: CudaGenerator, seed: int | None) -> Iterator[str]:
        """Gives the device to draw on. With no seed the GPU's generator goes on where it was."""
        on_gpu = self._failure.device == "cuda"
        if seed is not None:
            generator.manual_seed(seed)
        with (
            opinfo.seeded(opinfo.DEFAULT_SEED if seed is None else seed),
            warnings.catch_warnings(action="ignore"),
            emulated_cuda(generator) if on_gpu else nullcontext(),
        ):
            yield "cuda:0" if on_gpu else "cpu"

    def _candidate(
        self, arguments: Any, match: Match, index: int | None, caveats: set[str]
    ) -> Rebuilt:
        inputs, kwargs = tree_map(_on_cpu, arguments)
        reasons = sorted(caveats)
        if self._failure.device not in ("cpu", "cuda", None):
            reasons.append(f"the random generator of {self._failure.device} is not reproduced")
        if _MAKES_OWN_INPUTS.search(self.template):
            reasons.append("this test puts in values of its own, which are not rebuilt")
        return Rebuilt(inputs, kwargs, match, index, tuple(reasons))


def best_fit(candidates: list[Rebuilt]) -> Rebuilt:
    """The first that fits the log best; a scalar or empty sample only for lack of others."""

    def is_trivial(candidate: Rebuilt) -> bool:
        leaves = tree_leaves(candidate.inputs)
        return all(math.prod(getattr(leaf, "shape", ())) <= 1 for leaf in leaves)

    return min(
        candidates, key=lambda each: (each.match, each.match is Match.ANY and is_trivial(each))
    )


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    is_device = isinstance(leaf, str | torch.device) and _DEVICE.fullmatch(str(leaf))
    return "cpu" if is_device else leaf


@functools.cache
def _entries() -> dict[str, Any]:
    """Both of OpInfo's tables, by the spelling in a test's name."""
    entries = itertools.chain(opinfo.operators().items(), opinfo.python_refs().items())
    return {name.replace(".", "_"): info for name, info in entries}
