"""`accuracy compare`: one function on one set of inputs, across backends."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy.backends.registry import DEFAULT_BACKENDS
from accuracy.cli._backends import Declared, chosen_backends, declared_numerics
from accuracy.cli._output import Check, Json, enforce, gate_fields, print_json, print_text
from accuracy.cli._session import current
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
    casts: Annotated[str, typer.Option(help="auto, ignore or keep.")] = "auto",
    numerics: Declared = None,
    out: Annotated[Path | None, typer.Option(help="Save the result here, for diff.")] = None,
    json: Json = False,
    check: Check = False,
) -> None:
    """Measure a function against its true values on each backend, and say why it is wrong."""
    chosen = chosen_backends(function, backends or [])

    from accuracy.analysis.compare import compare
    from accuracy.floats import dtype_name
    from accuracy.inputs.arguments import generated_inputs
    from accuracy.inputs.expressions import parse_function
    from accuracy.inputs.files import read_tensors
    from accuracy.inputs.loading import Call, inputs_from_files, outputs_like
    from accuracy.oracle.recording.recorder import record

    if files and (shapes or low is not None or high is not None):
        raise AccuracyError(
            "--shape, --low and --high are for generated inputs; drop them or the files"
        )
    if outputs and not files:
        raise AccuracyError(
            "--outputs needs the inputs that they were computed from; give their file"
        )
    if out:
        from accuracy.studies.store import require_replaceable, save

        require_replaceable(out, "comparison")
    fn, kwargs = parse_function(function), dict(map(_keyword, keywords or ()))
    if files:
        call = inputs_from_files(fn, files, dtype, kwargs)
    else:
        drawn = generated_inputs(fn, kwargs, shapes or (), dtype, low, high, seed)
        call = Call(list(drawn.items()), {}, [])
    inputs, kwargs = [x for _, x in call.inputs], call.keywords | kwargs
    if outputs:
        finished = read_tensors(outputs)
        chosen["outputs"] = outputs_like(record(fn, inputs, kwargs).result, finished, dtype)
    result = compare(
        fn,
        *inputs,
        backends=chosen or DEFAULT_BACKENDS,
        kwargs=kwargs,
        oracle=oracle,
        casts=casts,
        numerics=declared_numerics(numerics),
    )
    described = [
        {"name": name, "dtype": dtype_name(x.dtype), "shape": tuple(x.shape)}
        for name, x in (*call.inputs, *call.keywords.items())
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
                "unused": call.unused,
                **gate_fields(result.objections()),
                "torch_distance": result.torch_distance,
                "ref_distance": result.ref_distance,
                "backends": rows,
            }
        )
    else:
        print_text(result)
        print_text("inputs: " + "; ".join("{name} {dtype} {shape}".format(**x) for x in described))
        if call.unused:
            print_text(f"not used, as no parameter has the name: {', '.join(call.unused)}")
    if out and not current().is_probe:
        save(result, out)
    enforce(result.objections(), check)


def _keyword(option: str) -> tuple[str, Any]:
    name, equals, text = option.partition("=")
    if not equals or not name.strip().isidentifier():
        raise AccuracyError(f"{option!r} is not a keyword argument; write it as dim=-1")
    try:
        return name.strip(), ast.literal_eval(text.strip())
    except (TypeError, RecursionError, MemoryError):
        raise AccuracyError(f"the value of {name} is malformed or nested too deeply") from None
    except (ValueError, SyntaxError):
        return name.strip(), text.strip()  # such as approximate=tanh
