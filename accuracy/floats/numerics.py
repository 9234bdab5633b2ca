"""What an implementation is allowed beyond working in float32 and storing in its dtypes."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from accuracy.errors import AccuracyError
from accuracy.floats.calibrated import Quantization
from accuracy.floats.formats import Format
from accuracy.floats.names import format_of

#: Hopper's tensor cores as cuBLAS uses them by default, and with `use_fast_accum=True`.
TENSOR_CORES, FAST_TENSOR_CORES = "hopper", "hopper-fast"
_CHOICES = {"functions": ("accurate", "fast"), "subnormals": ("keep", "flush")}


@dataclass(frozen=True)
class Numerics:
    """The shortcuts that a kernel may take. They widen the budget, and change no true value.

    A format is given by name, as a dtype or as a record, and a built-in one is kept by name.

    >>> Numerics(operands="tf32") | Numerics(functions="fast")
    Numerics(operands='tf32', functions='fast')
    """

    #: A product may round its operands to this format.
    operands: Any = None
    #: Running sums are kept in this format, or on tensor cores: "hopper" or "hopper-fast".
    accumulator: Any = "float32"
    #: Any step may round its operands and its result to this format.
    intermediates: Any = None
    #: "fast" allows the GPU's approximate exponential, logarithm, sine, tanh and reciprocal.
    functions: str = "accurate"
    #: "flush" allows any subnormal number to be taken as zero.
    subnormals: str = "keep"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                raise AccuracyError(
                    f"{name} must be {' or '.join(map(repr, choices))}, not {given!r}"
                )
        for name in ("operands", "intermediates"):
            if not isinstance(given := getattr(self, name), Quantization | None):
                object.__setattr__(self, name, _canonical(name, given))
        if not self.on_tensor_cores:
            object.__setattr__(self, "accumulator", _canonical("accumulator", self.accumulator))
            if not isinstance(format_of(self.accumulator), Format):
                raise AccuracyError(f"a running sum cannot be kept in {self.accumulator}")

    @property
    def on_tensor_cores(self) -> bool:
        return self.accumulator in (TENSOR_CORES, FAST_TENSOR_CORES)

    def changes(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        mine = ((entry, getattr(self, entry.name)) for entry in fields(self))
        return {entry.name: value for entry, value in mine if value != entry.default}

    def __or__(self, other: Numerics) -> Numerics:
        """What either allows. Of two formats for one purpose, the coarser stands."""
        mine = self.changes()
        wider = {
            name: value
            for name, value in other.changes().items()
            if name not in mine or _precision(value) < _precision(mine[name])
        }
        return replace(self, **wider) if wider else self

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.changes().items())
        return f"Numerics({', '.join(shown)})"

    def text(self) -> str:
        """As `numerics_of` reads it, and the command line takes it."""
        return ",".join(f"{key}={getattr(x, 'name', x)}" for key, x in self.changes().items())

    def spelling(self) -> str:
        """As a user would pass it: `numerics="tf32"`."""
        if name := next((name for name, named in NAMED.items() if named == self), None):
            return f'numerics="{name}"'
        within = (
            name for name, x in NAMED.items() if self.changes().items() <= x.changes().items()
        )
        also = next((f' (a part of "{name}")' for name in within), "")
        return "numerics=accuracy." + repr(self).replace("'", '"') + also


def _canonical(name: str, given: Any) -> Any:
    try:
        fmt = format_of(given)
    except AccuracyError as error:
        raise AccuracyError(f"in the {name} of a Numerics, {error}") from None
    try:
        return fmt.name if format_of(fmt.name) == fmt else fmt
    except AccuracyError:  # a user's own format
        return fmt


def _precision(value: Any) -> float:
    """In bits. Tensor cores keep nearly float32's, or 14 of a float8 product's."""
    if isinstance(value, Quantization):
        return 7
    if value in (TENSOR_CORES, FAST_TENSOR_CORES, "fast", "flush"):
        return 23 if value == TENSOR_CORES else 14
    fmt = format_of(value)
    return getattr(fmt, "element", fmt).precision


STANDARD = Numerics()
NAMED = {
    "tf32": Numerics(operands="tf32"),
    "fast-math": Numerics(functions="fast", subnormals="flush"),
    "fp8-fast-accum": Numerics(accumulator=FAST_TENSOR_CORES),
}


def numerics_of(given: Numerics | str | None) -> Numerics:
    """From a name, or from text such as "tf32,functions=fast", as on the command line.

    >>> numerics_of("tf32, accumulator=fp16")
    Numerics(operands='tf32', accumulator='float16')
    """
    if given is None or isinstance(given, Numerics):
        return given or STANDARD
    found, keys = STANDARD, [entry.name for entry in fields(Numerics)]
    for part in given.split(",") if isinstance(given, str) else [""]:
        key, _, value = (word.strip().lower() for word in part.partition("="))
        if not (key in keys if value else key in NAMED):
            raise AccuracyError(
                f"{given!r} names no numerics; use {', '.join(map(repr, NAMED))}, or a Numerics "
                f"with some of {', '.join(keys)}, such as operands=bfloat16"
            )
        found |= Numerics(**{key: value}) if value else NAMED[key]
    return found
