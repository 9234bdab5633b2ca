"""Which module of a backend stands for which of `fn`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from accuracy.errors import AccuracyError


@dataclass(frozen=True)
class Paths:
    """From paths of `fn` to the backend's. An entry holds for all that lies in that module."""

    renamed: Mapping[str, str]

    @classmethod
    def of(cls, given: Any, model: Any) -> Paths:
        if given is None:
            return cls({})
        if not isinstance(given, Mapping) or not all(
            isinstance(path, str) for pair in given.items() for path in pair
        ):
            raise AccuracyError(
                "paths must map paths of fn's modules to the backend's, as in "
                f"{{'layers': 'blocks'}}, not {given!r}"
            )
        if not isinstance(model, nn.Module):
            raise AccuracyError(f"paths needs fn to be a module, not a {type(model).__name__}")
        own = [path for path, _ in model.named_modules(remove_duplicate=False)]
        for path in given:
            if not any(_filled(path, name) is not None for name in own):
                raise AccuracyError(
                    f"paths names {path!r}, which is no module of fn; its keys are fn's paths, "
                    "and its values the backend's"
                )
        return cls(dict(given))

    def __call__(self, path: str) -> str:
        """The longest entry that fits counts. Each "*" stands for one name, on both sides."""
        names = path.split(".") if path else []
        for count in reversed(range(len(names) + 1)):
            for old, new in sorted(self.renamed.items(), key=lambda pair: pair[0].count("*")):
                if (stars := _filled(old, ".".join(names[:count]))) is not None:
                    parts = [stars.pop(0) if x == "*" and stars else x for x in new.split(".")]
                    return ".".join(filter(None, [*parts, *names[count:]]))
        return path

    def check_against(self, theirs: Collection[str]) -> None:
        for new in self.renamed.values():
            prefixes = {".".join(x.split(".")[: new.count(".") + 1]) for x in theirs} | {""}
            if not any(_filled(new, path) is not None for path in prefixes):
                raise AccuracyError(f"paths leads to {new!r}, which is no module of the backend")


def _filled(pattern: str, path: str) -> list[str] | None:
    """What the stars of a pattern stand for, if it fits the path."""
    wanted, names = pattern.split("."), path.split(".")
    pairs = list(zip(wanted, names, strict=False))
    fits = len(wanted) == len(names) and all(a == b or (a == "*" and b) for a, b in pairs)
    return [b for a, b in pairs if a == "*"] if fits else None
