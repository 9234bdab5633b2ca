"""The budget of a deep half-precision model, measured on emulations of sound implementations.

Carried by slopes through many layers, a deviation grows far beyond any real error, since the
slopes' signs are lost. Here the program runs several times in float32, and each rounding that a
sound kernel may make goes up or down at random. That has about the variance that the rounding
model grants, and the model's own layers then carry it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.budget.allowance import Allowance, Budget
from accuracy.budget.widths import Widths
from accuracy.floats import Format, format_of
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.oracle.evaluation.evaluate import Outcome
from accuracy.oracle.program import Program, Ref, Step, needed_steps, recast, substitute
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of
from accuracy.oracle.rules.values import Discrete
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.tiles.tiling import Tile, Tiling

#: Up to this many products in a row, which is two or three blocks, slopes give a tight budget.
_DEEP = 16
#: The runs. An output of few elements has nothing to pool its variance over, and takes more.
_RUNS, _RUNS_FOR_FEW, _FEW = 8, 24, 256
#: A row is as many of the last dimensions as hold this many elements.
_ROW = 16
#: The runs put an element's deviation this many times too low about once in 10⁴.
_OWN_AT_MOST = 4
#: A step in float32 gets this many bits less, for the roundings inside it.
_INNER_BITS = 2
#: These jump, and so seldom that a few runs may miss it.
_JUMPS = Trait.DECIDES | Trait.STEPPED | Trait.JUMPS
_INT8 = "int8_tensor"
#: A magnitude from here on is a mask's, which no quantizer would take for the tensor's range.
_MASK = 1e30


def budget_of(
    program: Program | Tiling, numerics: Numerics, runs_on: str, *, spelt_out: bool
) -> Budget:
    """Emulated for a deep model in half precision, and otherwise by the rounding model."""
    budget = Budget(program, numerics, runs_on, spelt_out=spelt_out)
    if _suits_emulation(budget):
        return Emulated(budget.tiling, numerics, runs_on, spelt_out=spelt_out)
    return budget


def _suits_emulation(budget: Budget) -> bool:
    """Whether half-precision roundings make all the error, and no late decision can flip."""
    program, in_int8 = budget.program, budget.numerics.operands == _INT8
    numerics = replace(budget.numerics, operands=None) if in_int8 else budget.numerics
    plain = replace(numerics, intermediates=None) == STANDARD and not budget.is_calibrated
    if len(program.steps) <= _DEEP or program.undefined or program.restated or not plain:
        return False
    widths = budget.widths(program)
    depths: dict[Ref, int] = {}
    #: For each inexact value, whether a half-precision rounding has touched it.
    rounded: dict[Ref, bool] = {}
    read = {*program.outputs, *(ref for step in program.steps for ref in step.operands)}
    for step in program.steps:
        outputs = read.intersection(step.outputs)
        depth = max((depths.get(ref, 0) for ref in step.operands), default=0)
        floats = [ref for ref in outputs if not ref.is_discrete]
        jumps = len(floats) < len(outputs) or has_trait(step, _JUMPS)
        if depth and (jumps or step.casts == "keep") and not has_trait(step, Trait.TESTS_RANGE):
            return False
        if any(ref.dtype.is_complex or widths.of(ref).bits not in (16, 32) for ref in floats):
            return False
        if any(x.device == budget.runs_on for x in step.declarations) and depth:
            return False
        depths.update(dict.fromkeys(floats, depth + has_trait(step, Trait.PRODUCT)))
        inherited = [rounded[ref] for ref in step.operands if ref in rounded]
        for ref in floats if inherited or not step.moves else ():
            rounded[ref] = any(inherited) or widths.of(ref).bits == 16 or in_int8
    floats_only = all(ref.dtype.is_floating_point for ref in program.outputs)
    halves = floats_only and all(rounded.get(ref, True) for ref in program.outputs)
    return halves and max(depths.get(ref, 0) for ref in program.outputs) > _DEEP


@dataclass(frozen=True, eq=False)
class _Spread:
    """Of one output, in float32."""

    deviation: Tensor
    #: The error of the run that rounds to nearest.
    drift: Tensor
    #: The share of the deviation by which a run's errors lean one way.
    lean: float

    def allowance(self, tile: Tile, device: torch.device) -> Allowance:
        deviation, drift = (
            tile.of(x).to(device).double().unsqueeze(-1) for x in (self.deviation, self.drift)
        )
        return Allowance(deviation, deviation * self.lean, drift)


class Emulated(Budget):
    _tile: Tile | None = None

    def of(self, tile: Tile) -> Budget:
        part = super().of(tile)
        if part is not self and isinstance(part, Emulated):
            part._tile = tile
        return part

    def allowance(self, place: int) -> Allowance:
        whole = self._parent if isinstance(self._parent, Emulated) else self
        if whole._spreads is None:
            return super().allowance(place)
        tile = self._tile or Tile(tuple(range(place + 1)))
        return whole._spreads[tile.places[place]].allowance(tile, self.device)

    def following(self, place: int, actual: Tensor, true: Tensor) -> tuple[Tensor, Allowance]:
        return true, self.allowance(place)

    @functools.cached_property
    def _kept(self) -> dict[Ref, Outcome]:
        """A search for causes in one tile takes the layers before it as exact."""
        program, kept = self.program, self.tiling.kept
        if self._spreads is None:
            return super()._kept
        steps = needed_steps(program.steps, program.outputs, kept)
        read = (*program.outputs, *(ref for step in steps for ref in step.operands))
        refs = [ref for ref in dict.fromkeys(read) if ref in kept]
        with plain_settings():
            values = program.part(refs).replay(run=_in_float32)
            return {
                ref: Outcome(Discrete(x.to(self.device)) if ref.is_discrete else self._math.lift(x))
                for ref, x in zip(refs, values, strict=True)
            }

    @functools.cached_property
    def _spreads(self) -> list[_Spread] | None:
        """None if a step has no float32 kernel."""
        program, widths = self.program, self.widths(self.program)
        few = min(ref.shape.numel() for ref in program.outputs) < _FEW
        try:
            with plain_settings():
                exact = program.replay(run=_in_float32)
                nearest = program.replay(run=_Rounder(program, widths, self.numerics, None))
                tallies = [_Tally(*pair) for pair in zip(exact, nearest, strict=True)]
                del exact, nearest
                for seed in range(_RUNS_FOR_FEW if few else _RUNS):
                    results = program.replay(run=_Rounder(program, widths, self.numerics, seed))
                    for tally, result in zip(tallies, results, strict=True):
                        tally.add(result)
                return [tally.spread() for tally in tallies]
        except (RuntimeError, TypeError) as error:
            raise_if_out_of_memory(error, "emulating fn")
            return None


def _in_float32(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if has_trait(step, Trait.READS_BITS):
        raise TypeError(step.name)
    if not _only_moves(step) or has_trait(step, Trait.CAST):
        args, kwargs = recast((args, kwargs), lambda x: torch.float32 if x.is_floating_point else x)
    return step.op(*args, **kwargs)


def _only_moves(step: Step) -> bool:
    """A table or a transposed weight stays in its dtype until something computes with it."""
    floats = [ref for ref in step.operands if not ref.is_discrete]
    return step.moves and len(floats) == 1 and floats[0].dtype == step.outputs[0].dtype


class _Rounder:
    """Runs steps as one sound implementation. Without a seed it rounds to nearest."""

    def __init__(
        self, program: Program, widths: Widths, numerics: Numerics, seed: int | None
    ) -> None:
        self.widths, self.numerics, self.seed = widths, numerics, seed
        self.generators: dict[torch.device, torch.Generator] = {}
        early = (x for x in program.steps if not has_trait(x, Trait.TESTS_RANGE))
        decided = {ref for step in early for ref in step.operands if ref.is_discrete}
        flags = {ref for x in program.steps if has_trait(x, Trait.TESTS_RANGE) for ref in x.outputs}
        #: What positions and masks are computed from, which is the same in every run.
        self.fixed = set(needed_steps(program.steps, decided - flags, flags))

    def __call__(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_int8 = self.numerics.operands == _INT8
        if in_int8 and has_trait(step, Trait.LOOKS_UP) and "weight" in arguments_of(step):
            return self._in_int8(_in_float32(step, args, kwargs), like=args[0])
        if step in self.fixed or _only_moves(step) or step.outputs[0].is_discrete:
            return _in_float32(step, args, kwargs)
        storage, refs = self.widths.storage(step), iter(enumerate(step.operands))
        is_product = has_trait(step, Trait.PRODUCT)
        attends = has_trait(step, Trait.ATTENTION | Trait.RESUMES)

        def operand(x: Tensor) -> Tensor:
            place, ref = next(refs)
            if ref.is_discrete:
                return x
            fmt = (is_product and self.widths.half(ref)) or self.widths.of(ref)
            if fmt.precision < format_of(ref.dtype).precision:
                x = self._rounded(x.float(), fmt)
            if is_product and in_int8 and x.ndim > 1 and place < 3:
                x = self._in_int8(x)
            # A factor for each key stands for the rounding of the scores, and one for each
            # value for that of the weights.
            return self._scaled(x, storage, x.shape[:-1]) if attends and place in (1, 2) else x

        args, kwargs = substitute((args, kwargs), Tensor, operand)
        if has_trait(step, Trait.ADDS | Trait.SCALES):
            args = substitute(args, float, lambda x: self._number(x, storage))
        results = _in_float32(step, args, kwargs)
        flat = list(results) if isinstance(results, list | tuple) else [results]
        # Before its bias, or its weight, a composite operator may round once more.
        twice = not (step.pointwise or step.moves or attends) and len(step.operands) > 2
        for slot, ref in zip(step.slots, step.outputs, strict=True):
            if not ref.is_discrete and flat[slot] is not None:
                x = self._scaled(flat[slot], storage, ref.shape) if twice else flat[slot]
                x = self._in_int8(x) if self.numerics.intermediates == _INT8 else x
                flat[slot] = self._rounded(x, self.widths.of(ref))
        return flat

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed or 0)
        return self.generators[device]

    def _scaled(self, x: Tensor, fmt: Format, shape: Sequence[int]) -> Tensor:
        """By factors of this shape that lie as far from 1 as a rounding does."""
        if self.seed is None:
            return x
        factors = x.new_empty((*shape, *[1] * (x.ndim - len(shape))), dtype=torch.float32)
        half = fmt.epsilon / 2
        return x * factors.uniform_(1 - half, 1 + half, generator=self._generator(x.device))

    def _in_int8(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """With one scale, from the largest magnitude of `like` or else its own."""
        sizes = (x if like is None else like).detach().abs().float()
        largest = sizes.where(sizes < _MASK, 0).max() if sizes.numel() else 0
        if not largest:
            return x
        codes = x.float() * (127 / largest)
        if self.seed is not None:  # which has the variance of rounding to nearest
            noise = torch.empty_like(codes).uniform_(-0.5, 0.5, generator=self._generator(x.device))
            codes = codes + noise * (2 * codes.abs()).clamp(max=1)
        rounded = (codes.round() if self.seed is None else codes) * (largest / 127)
        return rounded.where(x.abs() < _MASK, x)

    def _number(self, x: float, fmt: Format) -> float:
        if self.seed is None or not fmt.smallest_normal < abs(x) < fmt.largest / 2:
            return x
        return float(self._rounded(torch.tensor([x], dtype=torch.float32, device="cpu"), fmt))

    def _rounded(self, x: Tensor, fmt: Format) -> Tensor:
        """With no upper end to the range, since overflow is never budgeted."""
        dropped = max(24 - fmt.precision, _INNER_BITS)
        if self.seed is None and fmt.bits == 32:
            return x
        x = x.float()
        # Adding the smallest normal number gives a subnormal one its coarser grid.
        least = fmt.smallest_normal * (fmt.min_exponent > -126)
        shift = (x.abs() < least) * x.sign() * least if least else None
        bits = (x if shift is None else x + shift).view(torch.int32)
        if self.seed is None:
            bits = bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)
        else:
            bits = (
                torch.empty_like(bits)
                .random_(2**dropped, generator=self._generator(x.device))
                .add_(bits)
            )
        rounded = bits.bitwise_and_(-(2**dropped)).view(torch.float32)
        return rounded if shift is None else rounded.sub_(shift)


class _Tally:
    """The errors of the runs in one output."""

    def __init__(self, exact: Tensor, nearest: Tensor) -> None:
        self.shape = exact.shape
        longer = [dim for dim in range(exact.ndim) if self.shape[dim:].numel() >= _ROW]
        self.length = self.shape[max(longer, default=0) :].numel()
        self.exact = self._rows(exact)
        # Squares of large or small values would leave float32's range.
        sizes = self.exact.abs().nan_to_num_(0, 0)
        self.unit = sizes.amax(-1, keepdim=True).clamp_(min=2.0**-100) if sizes.numel() else sizes
        self.drift, self.squares = self._errors(nearest), torch.zeros_like(self.exact)
        self.leans: list[Tensor] = []

    def _rows(self, x: Tensor) -> Tensor:
        return x.float().reshape(-1, max(self.length, 1))

    def _errors(self, result: Tensor) -> Tensor:
        errors = self._rows(result) - self.exact
        return errors.div_(self.unit).masked_fill_(~self.exact.isfinite(), 0)

    def add(self, result: Tensor) -> None:
        errors = self._errors(result)
        self.squares.addcmul_(errors, errors)
        errors = errors.div_(errors.square().mean(-1, keepdim=True).sqrt_()).nan_to_num_(0, 0, 0)
        weights = (self.exact / self.unit).nan_to_num_(0, 0, 0)
        outward = (errors * weights).sum() / weights.abs_().sum()
        self.leans.append(
            torch.stack([errors.mean(), (errors * self.exact.sign().nan_to_num_()).mean(), outward])
        )

    def spread(self) -> _Spread:
        """A few runs say little of one element, so it gets at least what its row has on average,
        and more in a column that is noisier than others."""
        own = self.squares.div_(len(self.leans))
        rows = own.mean(-1, keepdim=True)
        columns = (own / rows).nan_to_num_(0, 0).mean(0).clamp_(min=1)
        pooled, own = own.maximum(rows * columns).sqrt_(), own.sqrt_().mul_(_OWN_AT_MOST)
        # A small probability is far clear of its own noise, which is nothing like its row's.
        is_clear = (own > 0) & (self.exact.abs() > 2 * own * self.unit)
        deviation = pooled.where(~is_clear, pooled.minimum(own)).mul_(self.unit)
        lean = torch.stack(self.leans).nan_to_num_(0, 0, 0).square().mean(0).sqrt().max()
        drift = self.drift.mul_(self.unit).nan_to_num_(0, 0, 0)
        return _Spread(deviation.view(self.shape), drift.view(self.shape), min(float(lean), 1.0))
