"""The options by which `compare` and `check` get a function's inputs."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.inputs.loading import LoadedCall

Dtype = Annotated[
    str | None,
    typer.Option(help="Of generated inputs (float32); a file's floats are rounded to it."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="Such as 64x128 (1024). Give one for all inputs, or one each."),
]
Low = Annotated[
    float | None, typer.Option(help="With --high, draw uniformly. The default is normal.")
]
High = Annotated[float | None, typer.Option(help="The other end of that range.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of generated inputs.")]
Keywords = Annotated[
    list[str] | None,
    typer.Option("--kwarg", "-k", help="A keyword argument, such as dim=-1. May be repeated."),
]
Oracle = Annotated[str, typer.Option(help="auto, mpmath or float64.")]
Casts = Annotated[str, typer.Option(help="auto, ignore or keep.")]
Grad = Annotated[bool, typer.Option("--grad", help="Judge the gradients too.")]


def read_or_drawn(
    fn: Callable[..., Any],
    kwargs: dict[str, Any],
    files: Sequence[Path] | None,
    dtype: str | None,
    shapes: Sequence[str] | None,
    ends: tuple[float | None, float | None],
    seed: int,
) -> LoadedCall:
    """The inputs in the files, or else random ones."""
    from accuracy.inputs.arguments import generated_inputs
    from accuracy.inputs.loading import LoadedCall, inputs_from_files

    if not files:
        drawn = generated_inputs(fn, kwargs, shapes or (), dtype, *ends, seed)
        return LoadedCall(list(drawn.items()), {}, [])
    if shapes or ends != (None, None):
        raise AccuracyError(
            "--shape, --low and --high are for generated inputs; drop them or the files"
        )
    return inputs_from_files(fn, files, dtype, kwargs)


def assignments(
    options: Sequence[str] | None, example: str = "dim=-1", *, or_numbers: bool = False
) -> dict[str, Any]:
    """Options of the form NAME=VALUE. A value that is no Python literal is text."""
    return dict(_assignment(option, example, or_numbers) for option in options or ())


def _assignment(option: str, example: str, or_numbers: bool) -> tuple[str, Any]:
    name, equals, text = option.partition("=")
    if not equals or not (name.strip().isidentifier() or (or_numbers and name.strip().isdecimal())):
        raise AccuracyError(f"{option!r} is not a name with a value; write it as {example}")
    try:
        return name.strip(), ast.literal_eval(text.strip())
    except (TypeError, RecursionError, MemoryError):
        raise AccuracyError(f"the value of {name} is malformed or nested too deeply") from None
    except (ValueError, SyntaxError):
        return name.strip(), text.strip()  # such as approximate=tanh
