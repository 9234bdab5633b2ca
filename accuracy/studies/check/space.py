"""What may be varied in a call, learnt from `fn`: which sizes go together, and what is valid."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from accuracy import internals
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.floats.dtypes import is_finite
from accuracy.inputs import layouts
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.result import Recording
from accuracy.studies.check.roles import TensorRole, role_of

#: A dimension of an input: the place of its slot, and its own.
Axis = tuple[int, int]
Bounds = tuple[float, float]

EVERYWHERE: Bounds = -math.inf, math.inf
#: Ranges outside which functions give NaN, the widest first.
_DOMAINS: tuple[Bounds, ...] = (EVERYWHERE, (0, math.inf), (-1, 1), (1, math.inf), (0, 1))
#: Among the dimensions of one size, groups of up to this many are sought, and then all the rest.
_LARGEST_GROUP, _MOST_TRIES = 4, 120


@dataclass(frozen=True, eq=False)
class TensorSlot:
    """A tensor of the call, or a parameter or buffer of `fn`."""

    name: str
    given: Tensor
    role: TensorRole
    #: The position or keyword of the argument that holds it. None for a parameter or buffer.
    key: int | str | None = None
    bounds: Bounds = EVERYWHERE


@dataclass(frozen=True)
class Dimension:
    """Axes that must have one size."""

    axes: tuple[Axis, ...]
    size: int
    name: str


class Space:
    """`state` has the tensors of `fn` that the kernel can follow, and `hold` sets their values."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        program: Recording,
        state: Mapping[str, Tensor],
        hold: Callable[[Mapping[str, Tensor]], Any],
        pin: Mapping[Any, Any],
        bounds: Mapping[Any, Any],
    ) -> None:
        self.fn, self.arguments, self.program, self.hold = fn, arguments, program, hold
        self.slots = [
            *self._inputs(),
            *(TensorSlot(k, x.detach().clone(), role_of(x)) for k, x in state.items()),
        ]
        self.inputs = [slot for slot in self.slots if slot.key is not None]
        self._pinned = self._pins(pin)
        self._is_finite = all(map(is_finite, tensors_of(program.result)))
        limited = self._by_key(bounds, "bounds")
        #: The names of the slots that the user has bounded, which get no extreme values either.
        self.limited = {slot.name for slot in limited}
        self.slots = [self._bounded(slot, limited.get(slot)) for slot in self.slots]
        self.inputs = self.slots[: len(self.inputs)]
        self.dimensions = list(self._dimensions())

    def _inputs(self) -> Iterator[TensorSlot]:
        args, kwargs = self.arguments
        refs, seen = iter(self.program.inputs), set()
        named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for key, argument in named.items():
            tensors = tensors_of(argument)
            for count, (tensor, ref) in enumerate(zip(tensors, refs, strict=False)):
                name = f"input {key}" + f"[{count}]" * (not isinstance(argument, Tensor))
                if id(tensor) not in seen:
                    yield TensorSlot(name, tensor, role_of(tensor, self.program, ref), key)
                seen.add(id(tensor))

    def call_with(self, tensors: Sequence[Tensor]) -> Arguments:
        """The arguments, with a tensor for each input slot."""
        made = {
            id(slot.given): x.detach().requires_grad_(slot.given.requires_grad)
            for slot, x in zip(self.inputs, tensors, strict=True)
        }
        return internals.tree_map_only(Tensor, lambda x: made[id(x)], self.arguments)

    def tensors_in(self, arguments: Arguments) -> list[Tensor]:
        """The inverse of `call_with`."""
        pairs = zip(tensors_of(self.arguments), tensors_of(arguments), strict=True)
        found = {id(old): new for old, new in pairs}
        return [found[id(slot.given)] for slot in self.inputs]

    def result(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """What `fn` returns, or else what it leaves in its arguments. None if it raises."""
        arguments = copy_inputs(self.call_with(tensors))
        try:
            with isolated(self.fn, self.program.mutated, inputs=arguments):
                return tensors_of(self.fn(*arguments[0], **arguments[1])) or tensors_of(arguments)
        except Exception:  # whatever fn raises, it does not take these
            return None

    # What the user says

    def _by_key(self, given: Mapping[Any, Any], option: str) -> dict[TensorSlot, Any]:
        if not isinstance(given, Mapping):
            raise AccuracyError(f"{option} must map inputs' positions or keywords to values")
        found: dict[TensorSlot, Any] = {}
        for key, value in given.items():
            names = {key, self._position_of(key)} - {None}
            if not (slots := [x for x in self.slots if names & {x.key, x.name}]):
                known = dict.fromkeys(x.name if x.key is None else x.key for x in self.slots)
                raise AccuracyError(
                    f"{option} names {key!r}, which is no tensor of the call; they are "
                    f"{', '.join(map(repr, known))}"
                )
            found |= dict.fromkeys(slots, value)
        return found

    def _position_of(self, name: Any) -> int | None:
        """Of the argument that `fn` takes under this name, if it was given by position."""
        with suppress(TypeError, ValueError):  # a builtin has no signature
            signature = inspect.signature(getattr(self.fn, "forward", self.fn))
            place = signature.bind_partial(*range(len(self.arguments[0]))).arguments.get(name)
            return place if isinstance(place, int) else None
        return None

    def _pins(self, pin: Mapping[Any, Any]) -> set[Axis]:
        found = set()
        for slot, dims in self._by_key(pin, "pin").items():
            count = slot.given.ndim
            dims = range(count) if dims == "all" else dims
            for dim in dims if isinstance(dims, Iterable) else [dims]:
                if not (isinstance(dim, int) and -count <= dim < count):
                    raise AccuracyError(
                        f"pin names dimension {dim!r} of {slot.name}, which has {count}; give "
                        'dimensions, or "all"'
                    )
                found.add((self.slots.index(slot), dim % count))
        return found

    # Values

    def keep(self, names: Sequence[str]) -> None:
        """These parameters and buffers stay as they are."""
        self.slots = [self._bounded(x, "given") if x.name in names else x for x in self.slots]

    def _bounded(self, slot: TensorSlot, asked: Any) -> TensorSlot:
        if isinstance(asked, str) and asked == "given":
            return replace(slot, role=replace(slot.role, kind="fixed"))
        if asked is not None:
            kind = "real" if slot.given.is_floating_point() else slot.role.kind
            return replace(slot, bounds=_checked(asked, slot), role=replace(slot.role, kind=kind))
        if slot.role.kind != "real" or not self._is_finite:
            return slot
        values = slot.given.detach()
        low, high = (0.0, 0.0) if values.is_complex() else map(float, values.double().aminmax())
        # A lone positive number is a temperature or a scale, and a kernel may rely on its sign.
        for bounds in _DOMAINS[values.numel() == 1 and low > 0 :]:
            if bounds[0] <= low and high <= bounds[1] and self._accepts(slot, bounds):
                return replace(slot, bounds=bounds)
        return replace(slot, bounds=(low, high))

    def _accepts(self, slot: TensorSlot, bounds: Bounds) -> bool:
        """Whether values across this range, though none of them large, give a finite result."""
        low, high = max(bounds[0], -3.0), min(bounds[1], 3.0)
        generator, given = torch.Generator().manual_seed(0), slot.given
        draw = torch.rand(given.shape, generator=generator, device="cpu") * 0.9 + 0.05
        draw.view(-1)[0] = 0.05
        values = (low + draw * (high - low)).to(given)
        with self.hold({slot.name: values} if slot.key is None else {}):
            result = self.result([values if x is slot else x.given for x in self.inputs])
        return result is not None and all(map(is_finite, result))

    # Sizes

    def shapes(self, sizes: Sequence[int]) -> list[list[int]]:
        """Of the inputs, for a size of each of `dimensions`."""
        return self._shapes(
            {a: n for d, n in zip(self.dimensions, sizes, strict=True) for a in d.axes}
        )

    def _shapes(self, sizes: Mapping[Axis, int]) -> list[list[int]]:
        return [
            [sizes.get((place, dim), size) for dim, size in enumerate(slot.given.shape)]
            for place, slot in enumerate(self.inputs)
        ]

    def limit_of(self, slot: TensorSlot, shapes: Sequence[Sequence[int]]) -> int | None:
        """What an integer input stays under, where that is or may be the size of a dimension."""
        sizes = [
            new
            for other, shape in zip(self.inputs, shapes, strict=True)
            for old, new in zip(other.given.shape, shape, strict=True)
            if old == slot.role.limit and new != old
        ]
        return min(sizes, default=slot.role.limit)

    def resized(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """The given values, cut or repeated, with every index in range."""
        found = []
        for slot, shape in zip(self.inputs, shapes, strict=True):
            x, limit = slot.given, self.limit_of(slot, shapes)
            x = x if list(x.shape) == list(shape) else layouts.like(layouts.resized(x, shape), x)
            if limit is not None and limit < (before := slot.role.limit or 0):
                x = _under(x, limit, before) if slot.role.is_index else x.clamp(max=limit)
            found.append(x)
        return found

    def _dimensions(self) -> Iterator[Dimension]:
        by_size: dict[int, list[Axis]] = {}
        for place, slot in enumerate(self.inputs):
            for dim, size in enumerate(slot.given.shape if layouts.can_lay_out(slot.given) else ()):
                by_size.setdefault(size, []).append((place, dim))
        if any(slot.role.is_opaque for slot in self.inputs):
            return  # an index could leave its range, which on a GPU ends the process
        held = {size for slot in self.inputs for size in slot.role.holds}
        for size, axes in by_size.items():
            for group in self._of_ones(axes) if size == 1 else self._groups(axes, size):
                if self._pinned.isdisjoint(group) and size not in held:
                    place, dim = group[0]
                    yield Dimension(group, size, f"dimension {dim} of {self.inputs[place].name}")

    def _runs_with(self, axes: Sequence[Axis], size: int) -> bool:
        # The fused kernels check too few sizes, and read past keys that outnumber the values.
        with sdpa_kernel(SDPBackend.MATH):
            return self.result(self.resized(self._shapes(dict.fromkeys(axes, size)))) is not None

    def _groups(self, axes: list[Axis], size: int) -> Iterator[tuple[Axis, ...]]:
        """The smallest sets that can change alone. Halving keeps what must divide a size."""
        others = [size // 2] * (size % 2 == 0 and size > 2) + [2 * size]
        counts, tries = range(1, min(len(axes), _LARGEST_GROUP + 1)), itertools.count()
        left = set(axes)
        for group in itertools.chain.from_iterable(itertools.combinations(axes, n) for n in counts):
            if (
                left.issuperset(group)
                and next(tries) < _MOST_TRIES
                and self._runs_with(group, others[0])
            ):
                left -= set(group)
                yield group
        rest = tuple(axis for axis in axes if axis in left)
        if rest and any(self._runs_with(rest, other) for other in others):
            yield rest

    def _of_ones(self, axes: list[Axis]) -> Iterator[tuple[Axis, ...]]:
        """Anything broadcasts from 1, which a kernel need not. So only a plain batch may grow."""
        first = self.inputs[0].given
        peers = [k for k, slot in enumerate(self.inputs) if slot.given.ndim == first.ndim > 1]
        batch = tuple((place, 0) for place in peers)
        alike = first.ndim > 2 or all(self.inputs[k].given.shape == first.shape for k in peers)
        for group in [batch] * alike + [((0, 0),)] * (set(axes) & set(batch) == {(0, 0)}):
            if group and set(group) <= set(axes) and self._runs_with(group, 2):
                yield group
                return

    def sizes_of(self, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """The size of each dimension, or None if the tensors have shapes outside this space."""
        sizes = tuple(tensors[d.axes[0][0]].shape[d.axes[0][1]] for d in self.dimensions)
        return sizes if self.shapes(sizes) == [list(x.shape) for x in tensors] else None


def _under(x: Tensor, limit: int, before: int) -> Tensor:
    """What was out of range before is a special value, and stays."""
    return torch.where((x >= limit) & (x < before), x % limit, x)


def _checked(asked: Any, slot: TensorSlot) -> Bounds:
    try:
        low, high = (
            default if end is None else float(end)
            for end, default in zip(asked, EVERYWHERE, strict=True)
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise AccuracyError(
            f'the bounds of {slot.name} must be (low, high), or "given" to keep its values, '
            f"not {asked!r}"
        )
    return low, high
