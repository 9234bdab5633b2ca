"""A failure as a script for a bug report: bit-exact inputs, the true values, and a check."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath
import torch

from accuracy.analysis.sources import TENSOR, NoSource, Writer
from accuracy.analysis.trial import Trial
from accuracy.backends.running import Backend
from accuracy.causes.tracing import record_kernel
from accuracy.errors import AccuracyError
from accuracy.floats import format_of, round_to_format, ulp
from accuracy.oracle.program import Program, tensors_of
from accuracy.processwide import gradual_underflow
from accuracy.verdict.results import Measurement
from accuracy.verdict.ruling import Ruling

_CALL = "fn(*inputs, **kwargs)"
# The backends that need torch alone. Any other is run through this package.
_RUNS = {
    "eager": f"result = {_CALL}",
    "refs": "from torch._prims.context import TorchRefsMode\n\n"
    f"with TorchRefsMode(strict=True):\n    result = {_CALL}",
    "inductor": "result = torch.compile(fn, fullgraph=True)(*inputs, **kwargs)",
}

_FLATTEN = """def flatten(tree):
    if isinstance(tree, (list, tuple, dict)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in flatten(item)]
    return [torch.as_tensor(tree)] if hasattr(tree, "shape") else []"""

_CHECK = """values = output.detach().cpu().resolve_conj()
values = (torch.view_as_real(values) if values.is_complex() else values).flatten().tolist()
excess = []
for index, true, allowed in truth:
    got, true = Decimal(values[index]), Decimal(true)
    if got.is_finite() and true.is_finite():
        excess.append(abs(got - true) / Decimal(allowed))
    else:
        excess.append(0 if str(got) == str(true) else Decimal("inf"))
    print(f"element {index}: got {values[index]!r}, true {true}")"""

_MOST_ELEMENTS = 4096
_RESERVED = {"fn", "kernel", "tensor", "flatten", "inputs", "kwargs", "result", "Decimal"}


@dataclass(frozen=True)
class Calling:
    """A function of the script that calls the kernel: `name(kernel, inputs, kwargs, *more)`."""

    definitions: Sequence[str]
    name: str
    more: Sequence[Any]


@gradual_underflow()
def write_script(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: Backend,
    trial: Trial | None,
    measured: Measurement,
    place: int | None = None,
    calling: Calling | None = None,
) -> str:
    """Source that raises AssertionError for as long as the backend has this fault.

    It checks the output at `place`, by default the worst. Without a `trial`, `calling` raises.
    """
    program = trial.recording if trial else None
    writer = Writer(_RESERVED, backend.device if backend.name in _RUNS else None)
    try:
        if backend.name is None:
            kernel, run = backend.given, "result = kernel(*inputs, **kwargs)"

            def steps() -> Program | None:
                if calling or program is None:  # recorded steps would not behave as it does
                    return None
                return record_kernel(kernel, inputs, kwargs, program.result)

            writer.callable("kernel", kernel, steps)
        else:
            writer.callable("fn", fn, lambda: program)
            run = _RUNS.get(backend.name) or _through_the_package(backend)
        if calling:
            writer.blocks += calling.definitions
            more = ", ".join(map(writer.value, calling.more))
            run = f"result = {calling.name}(kernel, inputs, kwargs, {more})"
        if program and program.written and (backend.name is None or backend.name in _RUNS):
            run += f"\nresult = [result, {', '.join(map(_argument, program.written))}]"
        arguments = _arguments(writer, inputs, kwargs)
    except NoSource:
        raise AccuracyError(
            "the backend or an input can be neither written as source nor pickled; wrap it in a "
            "function that a file defines, and that builds what it needs"
        ) from None
    name = getattr(fn, "__name__", type(fn).__name__)
    notes = [f"{backend.label} is {measured.verdict} on {name}: {measured.reason}."]
    notes += [f"Cause: {cause}." for cause in measured.causes]
    notes += [f"Found with torch {torch.__version__}. The inputs are bit-exact."]
    imports = "\n".join(["from decimal import Decimal", "", *sorted(writer.imports)])
    parts = [_comment(notes) + "\n" + imports, TENSOR, _FLATTEN, *writer.blocks]
    body = [arguments, run, *([_check(trial, measured, place)] if trial else [])]
    return "\n\n\n".join([*parts, "\n\n".join(body)]) + "\n"


def _comment(notes: list[str]) -> str:
    return "\n".join(f"# {line}" for note in notes for line in textwrap.wrap(note, 96))


def _through_the_package(backend: Backend) -> str:
    return (
        "import accuracy  # from torch-accuracy, which prepares this backend\n\n"
        f"name = {backend.label!r}\n"
        "measured = accuracy.compare(fn, *inputs, kwargs=kwargs, backends=[name])[name]\n"
        "result = [part.output for part in measured.parts] or measured.output"
    )


def _argument(name: str) -> str:
    """The source of a tensor with a name such as "input 1" or "input cache.keys"."""
    key, path = re.split(r"(?=[.[])|$", name.removeprefix("input "), maxsplit=1)
    return f"inputs[{key}]{path}" if key.isdigit() else f"kwargs[{key!r}]{path}"


def _arguments(writer: Writer, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    def source(value: Any) -> str:
        try:
            return writer.value(value)
        except NoSource:
            return writer.pickled(value)

    few = [x for x in tensors_of((inputs, kwargs)) if x.numel() <= 16 and x.layout == torch.strided]
    shown = _comment([f"{x.dtype}: {x.tolist()}" for x in few])
    listed = "".join(f"    {source(x)},\n" for x in inputs)
    return f"{shown}\ninputs = [\n{listed}]\nkwargs = {source(dict(kwargs))}".lstrip()


def _check(trial: Trial, measured: Measurement, place: int | None) -> str:
    count = len(trial.program.outputs)
    if not measured.parts:
        return f'assert len(flatten(result)) == {count}, "the number of outputs is wrong"'
    if place is None:
        place = next(i for i, part in enumerate(measured.parts) if part.verdict == measured.verdict)
    part, ruling = measured.parts[place], trial.rulings[measured.backend][place]
    pick = f"output = flatten(result)[{_position(trial, measured, place)}]\n"
    if ruling.test in ("shape", "dtype"):
        wanted = tuple(part.precise.shape) if ruling.test == "shape" else part.precise.dtype
        return f"{pick}assert output.{ruling.test} == {wanted}, output.{ruling.test}"
    rows = "".join(f"    {row!r},\n" for row in _truth(part, ruling))
    total = "max(excess)" if ruling.beyond is not None else "sum(excess) / len(excess)"
    return (
        "# The flat index, the true value, and a limit halfway to the error that was seen.\n"
        f'truth = [\n{rows}]\n{pick}{_CHECK}\nassert {total} <= 1, "the fault is still there"'
    )


def _position(trial: Trial, measured: Measurement, place: int) -> int:
    """Where the backend returns this output, which may differ from where `fn` does."""
    returned = tensors_of(trial.runs[measured.backend].output)
    return next((i for i, x in enumerate(returned) if x is measured.parts[place].output), place)


def _truth(part: Measurement, ruling: Ruling) -> list[tuple[int, str, float]]:
    precise, output = part.precise, part.output.cpu()
    chosen = precise.known.cpu() & (True if ruling.beyond is None else ruling.beyond.cpu())
    if ruling.beyond is None and output.is_floating_point():  # the others would dilute the mean
        off = chosen & (output.double() != round_to_format(precise.value.cpu(), precise.dtype))
        chosen = off if off.any() else chosen
    values, residuals = precise.value.cpu().flatten(), precise.residual.cpu().flatten()
    rows = []
    for index in chosen.flatten().nonzero()[:_MOST_ELEMENTS, 0].tolist():
        got, value, residual = (x[index].item() for x in (output.flatten(), values, residuals))
        if not output.is_complex():
            rows.append((index, *_true_and_allowed(got, value, residual, precise.dtype)))
            continue
        rows.append(
            (2 * index, *_true_and_allowed(got.real, value.real, residual.real, precise.dtype))
        )
        rows.append(
            (2 * index + 1, *_true_and_allowed(got.imag, value.imag, residual.imag, precise.dtype))
        )
    return rows


def _true_and_allowed(
    got: float, value: float, residual: float, dtype: torch.dtype
) -> tuple[str, float]:
    if isinstance(value, int):
        return str(int(value)), 0.5
    exact = torch.tensor(value, dtype=torch.float64, device="cpu")
    rounded = float(round_to_format(exact, dtype))
    if not math.isfinite(rounded):
        return str(rounded), 1.0
    least, observed = abs(rounded - value - residual), abs(got - value - residual)
    gap = float(ulp(exact, dtype))
    allowed = (least + observed) / 2 if math.isfinite(observed) else max(64 * gap, abs(value) / 16)
    if format_of(dtype).bits == 64 and residual:
        text = mpmath.nstr(mpmath.fadd(value, residual, exact=True), 21)
    else:
        text = repr(value)
    return text, float(f"{max(allowed, 1.01 * least, gap / 2, 5e-324):.3g}")
