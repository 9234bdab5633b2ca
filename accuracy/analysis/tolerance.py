"""The tightest tolerances that sound implementations of a function pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accuracy.analysis import planted
from accuracy.analysis.compare import run_trial
from accuracy.analysis.gathering import Gathered, gather, sizes
from accuracy.analysis.trial import Trial
from accuracy.budget.noisy import UNIFORM, real_parts
from accuracy.errors import AccuracyError
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.processwide import gradual_underflow
from accuracy.tables import Shown, Table, printable

if TYPE_CHECKING:
    import pandas as pd

#: Deviations allowed between two sound implementations. A half format's errors are mostly a few
#: bounded roundings; a wide one's are sums of many, with longer tails.
_HALF_MARGIN, _WIDE_MARGIN = 5.0, 6.5
#: With fewer elements, other inputs may cancel where these happen not to.
_FEW = 256
_FAR_FROM_UNDERFLOW = 2.0**64


@dataclass(frozen=True)
class Attempt:
    """A sound implementation or a planted fault, measured against the precise result."""

    name: str
    sound: bool
    max_abs: float
    #: The largest `|actual − true| / (atol + rtol·|true|)`. Over 1 fails `allclose`.
    ratio: float
    snr_db: float
    passes_allclose: bool
    passes_snr: bool

    @property
    def label(self) -> str:
        """The name as it is shown beside `snr_db`, which counts the result's roundings too."""
        if self.name == planted.OUTLIER and not abs(self.snr_db - planted.OUTLIER_DB) < 0.5:
            return f"one outlier: {planted.OUTLIER_DB} dB alone, {self.snr_db:.0f} with rounding"
        return self.name


@dataclass(frozen=True, repr=False)
class Tolerance(Shown):
    """Limits for `assert_close` and for an SNR, against the precise or a sound result."""

    atol: float
    rtol: float
    snr_db: float
    trials: tuple[Attempt, ...] = ()
    #: How far one element can be off before the SNR floor alone notices.
    hidden_outlier: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def rejects(self) -> tuple[str, ...]:
        """The planted faults that fail `allclose` or the SNR floor."""
        faults = (trial.name for trial in self.trials if not trial.sound)
        return tuple(name for name in faults if name not in self.misses)

    @property
    def misses(self) -> tuple[str, ...]:
        """The planted faults that pass both."""
        passing = (trial for trial in self.trials if trial.passes_allclose and trial.passes_snr)
        return tuple(trial.name for trial in passing if not trial.sound)

    def to_frame(self) -> pd.DataFrame:
        """A row for each sound implementation and planted fault."""
        import pandas as pd

        return pd.DataFrame([asdict(trial) for trial in self.trials])

    def _title(self) -> str:
        return f"atol={self.atol:g}, rtol={self.rtol:g}, SNR of at least {self.snr_db:g} dB"

    def _rows(self) -> list[tuple[object, ...]]:
        words = ("fails", "passes")
        return [
            (
                f"{'sound' if trial.sound else 'fault'}: {trial.label}",
                trial.max_abs,
                trial.snr_db,
                words[trial.passes_allclose],
                words[trial.passes_snr],
            )
            for trial in self.trials
        ]

    def _remarks(self) -> list[str]:
        alone = f"The SNR floor alone lets one element be off by {self.hidden_outlier:.2g}."
        return [alone, *map(printable, self.notes)]

    def _blocks(self) -> Iterable[str | Table]:
        return Table(_HEADER, self._rows(), self._title()), *self._remarks()


_HEADER = ("implementation", "max_abs", "snr_db", "allclose", "SNR floor")


@gradual_underflow()
@takes_arrays
def tolerance(
    fn: Callable[..., Any],
    *inputs: Any,
    backend: Any = "eager",
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Tolerance:
    """The tightest `atol`, `rtol` and SNR floor that sound kernels pass on inputs like these.

    They come from the budget, not from one kernel's luck, and are then tried on planted faults.
    Name an autocast or int8 `backend` to budget its own steps. One set of limits covers all the
    float outputs.

    >>> x = torch.linspace(-3, 3, 1000, dtype=torch.float16)
    >>> limits = tolerance(torch.exp, x)
    >>> limits.rtol, limits.misses[0]
    (0.0015, 'a last cast that truncates')
    """
    label = backend if isinstance(backend, str) else "backend"
    trial = run_trial(fn, inputs, kwargs, {label: backend}, oracle, casts, numerics)
    measured, run = trial.comparison[label], trial.runs[label]
    if not measured.ran:
        raise AccuracyError(f"{label} did not run, so it has no tolerance: {measured.reason}")
    summarised = [name for name, x in trial.comparison.items() if x.summary is not None]
    outputs = list(gather(trial, trial.budget(label), summarised))
    if not outputs:
        raise AccuracyError(
            "fn returns no finite float for a tolerance to apply to; compare its results exactly"
        )
    sound = {
        "correctly rounded": [x.rounded(x.true) for x in outputs],
        "rounded at every step": [x.rounded(x.true + x.drift) for x in outputs],
    }
    floor, notes = min(map(_snr_floor, outputs)), _gaps(outputs)
    for name in summarised:
        measurement, values = trial.comparison[name], [x.results[name] for x in outputs]
        # Tests compare with eager, so its small faults must pass too.
        if measurement.ok or (name == "eager" and _snr(outputs, values) >= floor):
            sound[name] = values
        if not measurement.ok:
            fate = "cover it" if name in sound else "are not fitted to it"
            notes.append(f"{name} is {measurement.verdict} here; these limits {fate}.")
    atol, rtol = _fitted(outputs, list(sound.values()))
    floor = min(floor, *(_snr(outputs, values) - 3 for values in sound.values()))
    floor = math.floor(floor) if math.isfinite(floor) else floor
    # A quantized kernel has its own errors beside any fault.
    lossy = run.numerics.intermediates is not None
    start = sound.get(label) if lossy else None
    attempts = [
        _attempt(name, True, outputs, values, (atol, rtol, floor)) for name, values in sound.items()
    ]
    attempts += [
        _attempt(name, False, where, values, (atol, rtol, floor))
        for name, where, values in _faults(outputs, start or [x.true for x in outputs])
    ]
    hidden = max(x.norm(sizes(x.true)) for x in outputs) * 10 ** (-floor / 20)
    return Tolerance(atol, rtol, floor, tuple(attempts), hidden, tuple(notes))


def limits_covering(trial: Trial, label: str) -> tuple[float, float] | None:
    """The `atol` and `rtol` of one backend's budget, wide enough for all the trial's results."""
    outputs = list(gather(trial, trial.budget(label), list(trial.outputs)))
    results = [[x.results[name] for x in outputs] for name in trial.outputs]
    return _fitted(outputs, results) if outputs else None


def _snr_floor(x: Gathered) -> float:
    """Two sound kernels, with room for chance where a few elements carry the noise."""
    deviations = x.bounded_deviations()
    if not deviations.any():
        return math.inf
    squares = (deviations / deviations.max()).square()
    carriers = float((squares @ x.weights).square() / (squares.square() @ x.weights))
    noise = x.norm(deviations) * math.sqrt(2) * (1 + 4 / math.sqrt(carriers))
    return _decibels(x.norm(sizes(x.true)), noise)


def _gaps(outputs: Sequence[Gathered]) -> list[str]:
    count = sum(int(x.weights[~sizes(x.deviation).isfinite()].sum()) for x in outputs)
    return [f"{count} elements have no finite budget, and other kernels may fail there."] * (
        count > 0
    )


def _fitted(outputs: Sequence[Gathered], sound: Sequence[Sequence[Tensor]]) -> tuple[float, float]:
    """Split each deviation into a part that grows with the value and a part that does not."""
    values = torch.cat([sizes(x.true) for x in outputs])
    deviations = torch.cat([x.bounded_deviations() for x in outputs])
    least = max(x.format.epsilon for x in outputs) * UNIFORM
    margin = _WIDE_MARGIN if all(x.format.bits > 16 for x in outputs) else _HALF_MARGIN

    def rest(relative: float) -> float:
        share = (relative * values / deviations).nan_to_num(1).clamp(max=1)
        return float((deviations * (1 - share.square()).sqrt()).max())

    ratios = (deviations / values)[values > 0].sort().values
    shares = (0.0, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0) if len(ratios) else ()
    candidates = {least, *(float(ratios[int(share * (len(ratios) - 1))]) for share in shares)}
    relative = min(
        (x for x in sorted(candidates) if x == least or least < x < 1 / margin),
        key=lambda x: float((rest(x) + x * values[values > 0]).log().sum()),
    )
    absolute = rest(least if len(values) < _FEW else relative)
    rtol = _rounded_up(margin * relative)
    errors = [torch.cat(list(map(Gathered.errors, outputs, results))) for results in sound]
    seen = max(float((2 * x.nan_to_num(0, 0) - rtol * values).max()) for x in errors)
    atol = max(margin * absolute, seen)
    fmt = max((x.format for x in outputs), key=lambda each: each.smallest_subnormal)
    # Steps of the subnormals matter only where other inputs of the kind could give such results.
    clear = (values[values > 0] > fmt.smallest_normal * _FAR_FROM_UNDERFLOW).all()
    if clear and seen <= 0 and atol < fmt.smallest_normal < 1 / _FAR_FROM_UNDERFLOW:
        return 0.0, rtol
    return _rounded_up(max(atol, fmt.smallest_subnormal)), rtol


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    digits, exponent = f"{value:.6e}".split("e")
    return float(f"{math.ceil(float(digits) * 10 - 1e-9) / 10}e{exponent}")


def _faults(
    outputs: Sequence[Gathered], start: Sequence[Tensor]
) -> Iterator[tuple[str, list[Gathered], list[Tensor]]]:
    """Each is planted in the largest output. Those that change nothing are left out."""
    slot = max(range(len(outputs)), key=lambda slot: float(outputs[slot].weights.sum()))
    target, block = outputs[slot], outputs[slot].block
    assert block is not None
    last = slice(len(target.true) - int(block.used.sum()), None)
    found = [
        (name, target, start[slot], values)
        for name, values in planted.in_the_result(start[slot], target.weights, target.format)
    ]
    found += [
        (name, target[last], start[slot][last], start[slot][last] + real_parts(change)[block.used])
        for name, change in planted.in_the_steps(block.program, block.place)
    ]
    others = [(x, x.rounded(y)) for x, y in zip(outputs, start, strict=True) if x is not target]
    for name, where, clean, values in found:
        if ((result := where.rounded(values)) != where.rounded(clean)).any():
            yield name, [where, *(x for x, _ in others)], [result, *(y for _, y in others)]


def _attempt(
    name: str,
    sound: bool,
    outputs: Sequence[Gathered],
    values: Sequence[Tensor],
    limits: tuple[float, float, float],
) -> Attempt:
    atol, rtol, floor = limits
    errors = torch.cat(list(map(Gathered.errors, outputs, values)))
    allowed = atol + rtol * torch.cat([sizes(x.true) for x in outputs])
    ratio = float((errors / allowed).where(errors > 0, 0).max())
    snr = _snr(outputs, values)
    return Attempt(name, sound, float(errors.max()), ratio, snr, ratio <= 1, snr >= floor)


def _snr(outputs: Sequence[Gathered], values: Sequence[Tensor]) -> float:
    """That of the worst output."""
    pairs = zip(outputs, values, strict=True)
    return min(_decibels(x.norm(sizes(x.true)), x.norm(x.errors(y))) for x, y in pairs)


def _decibels(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -math.inf if noise else math.inf
    return 20 * (math.log10(signal) - math.log10(noise))
