"""Which parameter each value of some files goes to. Where that is in doubt, it is asked."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from string import ascii_lowercase

from accuracy.errors import AccuracyError
from accuracy.inputs.files import Entry, TensorFile, key, listing

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_FIRST_OPERAND = {"x", "input", "self"}


@dataclass(frozen=True)
class Binding:
    """The arguments of a call, and the settings that no parameter is named after."""

    positional: list[Entry]
    keywords: dict[str, Entry]
    unused: list[Entry]


def bind(
    files: Sequence[TensorFile], parameters: Mapping[str, inspect.Parameter], given: Collection[str]
) -> Binding:
    """Values go to the parameters of their names, and the other tensors to those that are left.

    `given` are the parameters that have a value from elsewhere.
    """
    names = {name for name, p in parameters.items() if p.kind not in _VARIADIC}
    files = _without_idle_names(files, names)
    entries = [entry for file in files for entry in file.entries]
    named: dict[str, Entry] = {e.name: e for e in entries if e.name and e.name in names}
    unused = [e for e in entries if e.is_setting and e.name not in named]
    slots = [n for n, p in parameters.items() if p.kind in POSITIONAL]
    free = [name for name in slots if name not in named and name not in given]
    required = {name for name in free if parameters[name].default is inspect.Parameter.empty}

    rest: list[Entry] = []
    for file in files:
        own = [e for e in file.entries if not e.is_setting and e.name not in named]
        rest += [entry for entry in own if entry.name is None]
        strays = [entry for entry in own if entry.name is not None]
        ordered = _in_order(file, strays, free[len(rest) :], required, bool(slots))
        if ordered is None:
            raise _doubt(file, slots)
        rest += ordered
    if unused and len(rest) < len(required):  # one of them may be meant for it
        raise _doubt(next(f for f in files if any(e.is_setting for e in f.entries)), slots)

    filled = dict(zip(free, rest, strict=False))
    _check_file_names(files, filled)
    named |= filled
    positional = []
    for name in slots:
        if name not in named or name in given:
            break
        positional.append(named.pop(name))
    if rest[len(free) :] and len(positional) < len(slots):
        raise AccuracyError(
            f"the files hold more tensors than {listing(slots)}; pick with FILE:a,b"
        )
    return Binding([*positional, *rest[len(free) :]], named, unused)


def _check_file_names(files: Sequence[TensorFile], filled: Mapping[str, Entry]) -> None:
    """A shell's `*.npy` lists w.npy before x.npy, whatever the function takes first."""
    lone = (f for f in files if len(f.entries) == 1 and not f.is_listed)
    paths = {id(f.entries[0]): f.path for f in lone if f.entries[0].name is None}
    placed = {slot: paths[id(entry)] for slot, entry in filled.items() if id(entry) in paths}
    misfits = {slot: path for slot, path in placed.items() if not _resembles(path.stem, slot)}
    for (slot, path), other in product(misfits.items(), misfits):
        if _resembles(path.stem, other):
            raise AccuracyError(
                f"{path} would go to {slot}, though the function also takes {other}; give the "
                f"files in the order of the arguments, or confirm this order with {path}:0"
            )


def _without_idle_names(files: Sequence[TensorFile], parameters: set[str]) -> list[TensorFile]:
    """A name says nothing if it recurs, or is in a user's list that is not all of parameters."""
    counts = Counter(entry.name for file in files for entry in file.entries)
    stripped = []
    for file in files:
        by_place = file.is_listed and not all(e.name in parameters for e in file.entries)
        entries = list(file.entries)
        for place, entry in enumerate(entries):
            if by_place or (counts[entry.name] > 1 and (file.is_listed or len(entries) == 1)):
                entries[place] = replace(entry, name=None)
        stripped.append(replace(file, entries=tuple(entries)))
    left = Counter(entry.name for file in stripped for entry in file.entries)
    for name in (name for name in left if name in parameters and left[name] > 1):
        raise AccuracyError(f"several files hold {name!r}; pick what each gives with FILE:a,b")
    return stripped


def _in_order(
    file: TensorFile, strays: list[Entry], free: list[str], required: set[str], has_slots: bool
) -> list[Entry] | None:
    """The tensors that no parameter is named after, in the order of `free`; None if in doubt."""
    if not strays:
        return []
    counted = counting_order(strays)
    if len(strays) > 1 and not file.keeps_order and not counted:
        return None
    if counted and file.keeps_order and _names(counted) != _names(strays):
        return None
    ordered = counted or strays
    for place, name in enumerate(_names(ordered)):
        alike = [parameter for parameter in free if _resembles(name, parameter)]
        slot = free[place] if place < len(free) else None
        if alike and slot not in alike:
            return None
        # A leftover tensor, such as a step count, must not become an optional argument.
        whole = len(ordered) == len(file.entries) and (counted or len(ordered) == 1)
        if has_slots and slot not in required and not (alike or whole):
            return None
    return ordered


def counting_order(entries: Sequence[Entry]) -> list[Entry] | None:
    """Sorted, if names such as input_0 and input_1, a and b, or x and y give an order."""
    ordered = sorted(entries, key=lambda entry: (len(entry.label), entry.label))
    names = _names(ordered)
    numbered = len({re.sub(r"\d+$", "#", name) for name in names}) == 1
    letters = "".join(names).lower()
    lettered = len(letters) == len(names) and (
        ascii_lowercase.startswith(letters) or "xyz".startswith(letters)
    )
    return ordered if len(names) > 1 and (numbered or lettered) else None


def _names(entries: Sequence[Entry]) -> list[str]:
    return [entry.label for entry in entries]


def _resembles(name: str, parameter: str) -> bool:
    """As q does query, weight does w, and x does input."""
    short, long = sorted((name.lower(), parameter.lower()), key=len)
    return long.startswith(short) or {short, long} <= _FIRST_OPERAND


def _doubt(file: TensorFile, slots: Sequence[str]) -> AccuracyError:
    """It suggests an order only if the names bear it out."""
    held = [key(entry, place) for place, entry in enumerate(file.entries)]
    tensors = [name for name, e in zip(held, file.entries, strict=True) if not e.is_setting]
    alike = [[n for n in tensors if _resembles(n, slot)] for slot in slots]
    guess = [names[0] for names in alike[: len(tensors)] if len(names) == 1]
    fits = len(guess) > 1 and sorted(guess) == sorted(tensors)
    example = ",".join(guess) if fits else "FIRST,SECOND"
    takes = f", and the function takes {listing(slots)}" if slots else ""
    return AccuracyError(
        f"{file.path} holds {listing(held)}{takes}; list what to pass, in the order of the "
        f"arguments, as {file.path}:{example}"
    )
