"""`accuracy compare`: one function on one set of inputs, across backends."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy.cli._output import (
    Check,
    Json,
    check_targets,
    exit_if_not_ok,
    print_json,
    print_text,
    split_commas,
)
from accuracy.errors import AccuracyError


def command(
    function: Annotated[
        str,
        typer.Argument(
            help="An operator (gelu), an expression ('(1 - cos(x)) / x**2') or module:function."
        ),
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Inputs, in .pt, .npy, .npz or .safetensors files; FILE:a,b picks tensors. "
            "Without any they are generated."
        ),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            "--backends",
            "-b",
            help="A backend's name, or LABEL=FUNCTION for a kernel of your own. May be repeated. "
            "By default eager and refs.",
        ),
    ] = None,
    outputs: Annotated[
        Path | None,
        typer.Option(help="A file of outputs that were computed elsewhere from the same inputs."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="Of generated inputs (float32); a file's floats are rounded to it."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", help="Such as 64x128 (1024). Give one for all inputs, or one each."
        ),
    ] = None,
    low: Annotated[
        float | None, typer.Option(help="With --high, draw uniformly. The default is normal.")
    ] = None,
    high: Annotated[float | None, typer.Option(help="The other end of that range.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of generated inputs.")] = 0,
    keywords: Annotated[
        list[str] | None,
        typer.Option("--kwarg", "-k", help="A keyword argument, such as dim=-1. May be repeated."),
    ] = None,
    oracle: Annotated[str, typer.Option(help="auto, mpmath or float64.")] = "auto",
    casts: Annotated[str, typer.Option(help="ignore, or keep for fake quantization.")] = "ignore",
    out: Annotated[Path | None, typer.Option(help="Save the result here, for diff.")] = None,
    json: Json = False,
    check: Check = False,
) -> None:
    """Measure a function against its true values on each backend, and say why it is wrong."""
    from accuracy.analysis.compare import compare
    from accuracy.floats import dtype_name
    from accuracy.inputs.arguments import generated_inputs, inputs_from_files
    from accuracy.inputs.expressions import parse_function
    from accuracy.inputs.files import Unordered, order_is_unknown, read_tensors, split_names
    from accuracy.verdict.matching import field_names

    if files and (shapes or low is not None or high is not None):
        raise AccuracyError(
            "--shape, --low and --high are for generated inputs; drop them or the files"
        )
    if outputs and not files:
        raise AccuracyError(
            "--outputs needs the inputs that they were computed from; give their file"
        )
    if out:
        check_targets([out], [split_names(x)[0] for x in (*(files or ()), outputs) if x])
    fn, kwargs = parse_function(function), dict(map(_keyword, keywords or ()))
    chosen = _backends(backends or ([] if outputs else ["eager", "refs"]))
    finished = read_tensors(outputs) if outputs else None
    if finished is not None:
        chosen["outputs"] = dict(finished) if isinstance(finished, Unordered) else finished
    if files:
        named, passed = inputs_from_files(fn, files, dtype)
    else:
        named, passed = generated_inputs(fn, kwargs, shapes or (), dtype, low, high, seed), {}
    result = compare(
        fn, *named.values(), backends=chosen, kwargs=passed | kwargs, oracle=oracle, casts=casts
    )
    by_place = isinstance(result.precise, list | tuple) and isinstance(finished, Unordered)
    if outputs and finished and by_place and set(field_names(result.precise)) != set(finished):
        raise order_is_unknown(outputs, finished)
    described = [
        {"name": name, "dtype": dtype_name(x.dtype), "shape": tuple(x.shape)}
        for name, x in (named | passed).items()
        if hasattr(x, "shape")
    ]
    if json:
        rows = [
            m.to_dict() | {"causes": m.causes, "worst_index": m.worst_index}
            for m in result.values()
        ]
        print_json(
            {
                "function": function,
                "inputs": described,
                "ok": result.ok,
                "torch_distance": result.torch_distance,
                "ref_distance": result.ref_distance,
                "backends": rows,
            }
        )
    else:
        print_text(result)
        print_text("inputs: " + "; ".join("{name} {dtype} {shape}".format(**x) for x in described))
    if out:
        from accuracy.studies.store import save

        save(result, out)
    exit_if_not_ok(result.ok, check)


def _backends(options: list[str]) -> dict[str, Any]:
    from accuracy.inputs.expressions import parse_function

    chosen: dict[str, Any] = {}
    for option in options:
        label, equals, function = option.partition("=")
        if not equals:
            chosen |= {name: name for name in split_commas([option])}
        elif label.strip() in ("", "outputs", *chosen):
            raise AccuracyError(f"{option!r} needs a label of its own before the '='")
        else:
            chosen[label.strip()] = parse_function(function)
    return chosen


def _keyword(option: str) -> tuple[str, Any]:
    name, equals, text = option.partition("=")
    if not equals or not name.strip().isidentifier():
        raise AccuracyError(f"{option!r} is not a keyword argument; write it as dim=-1")
    try:
        return name.strip(), ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return name.strip(), text.strip()  # such as approximate=tanh
