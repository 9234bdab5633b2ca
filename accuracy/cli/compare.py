"""`accuracy compare`: one function on one set of inputs, across backends."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from accuracy.backends.registry import DEFAULT_BACKENDS
from accuracy.cli._backends import Declared, chosen_backends, declared_numerics
from accuracy.cli._inputs import (
    Casts,
    Dtype,
    Grad,
    High,
    Keywords,
    Low,
    Oracle,
    Seed,
    Shapes,
    assignments,
    read_or_drawn,
)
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
    dtype: Dtype = None,
    shapes: Shapes = None,
    low: Low = None,
    high: High = None,
    seed: Seed = 0,
    keywords: Keywords = None,
    grad: Grad = False,
    oracle: Oracle = "auto",
    casts: Casts = "auto",
    numerics: Declared = None,
    out: Annotated[Path | None, typer.Option(help="Save the result here, for diff.")] = None,
    json: Json = False,
    check: Check = False,
) -> None:
    """Measure a function against its true values on each backend, and say why it is wrong."""
    chosen = chosen_backends(function, backends or [])

    from accuracy.analysis.compare import compare
    from accuracy.floats import dtype_name
    from accuracy.inputs.expressions import parse_function
    from accuracy.inputs.files import read_tensors
    from accuracy.inputs.loading import outputs_like
    from accuracy.oracle.recording.recorder import record

    if outputs and grad:
        raise AccuracyError("--grad must run a backend, and --outputs is finished; drop one")
    if outputs and not files:
        raise AccuracyError(
            "--outputs needs the inputs that they were computed from; give their file"
        )
    if out:
        from accuracy.studies.store import require_replaceable, save

        require_replaceable(out, "comparison")
    fn, kwargs = parse_function(function), assignments(keywords)
    call = read_or_drawn(fn, kwargs, files, dtype, shapes, (low, high), seed)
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
        grad=grad,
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
