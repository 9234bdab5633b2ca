"""The options `--backend` and `--numerics`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any, NoReturn

import typer

from accuracy.backends.registry import is_advertised
from accuracy.cli._output import split_commas
from accuracy.cli._session import continue_in_child, current
from accuracy.errors import AccuracyError

Declared = Annotated[
    list[str] | None,
    typer.Option(
        "--numerics",
        help="What the backends are allowed: tf32, fast-math, fp8-fast-accum, or fields such as "
        "operands=bfloat16. With LABEL: in front, one backend alone. May be repeated.",
    ),
]


def declared_numerics(options: Sequence[str] | None) -> str | dict[str, str] | None:
    """As `compare` takes them. A label may hold a colon itself, as "eager:cuda" does."""
    by_label: dict[str, str] = {}
    for option in options or ():
        label, _, text = option.rpartition(":")
        by_label[label] = ",".join(filter(None, [by_label.get(label), text]))
    if "" in by_label and len(by_label) > 1:
        raise AccuracyError("give --numerics for all backends or by label, but not both ways")
    return by_label.get("", by_label or None)


def chosen_backends(function: str, options: Sequence[str]) -> dict[str, Any]:
    """Names and kernels by label. If the user's code is to run, the command moves to a child."""
    names: dict[str, str] = {}
    kernels: dict[str, str] = {}
    labels = []
    for option in options:
        label, equals, text = (part.strip() for part in option.partition("="))
        if not equals:
            listed = split_commas([option], "--backend")
            names |= {name: name for name in listed}
            labels += listed
        elif label in ("", "outputs", *kernels):
            raise AccuracyError(f"{option!r} needs a label of its own before the '='")
        else:
            kernels[label] = text
            labels.append(label)
    for label in names.keys() & kernels.keys():
        raise AccuracyError(f"{label!r} names a backend too; give your kernel a label of its own")
    # Of the forms of a function, only a lambda and a name in a file or module have a colon.
    if kernels or ":" in function or any_advertised(names):
        continue_in_child([label for label in dict.fromkeys(labels) if label != "eager"])

    from accuracy.inputs.expressions import parse_function

    fatal = {label: partial(_fail, reason) for label, reason in current().fatal.items()}
    return {
        label: fatal.get(label) or names.get(label) or parse_function(kernels[label])
        for label in dict.fromkeys(labels)
    }


def any_advertised(names: Iterable[str]) -> bool:
    return any(is_advertised(name.partition(":")[0]) for name in names)


def _fail(reason: str, /, *inputs: Any, **kwargs: Any) -> NoReturn:
    from accuracy.backends.prepared import Failed

    raise Failed(reason)
