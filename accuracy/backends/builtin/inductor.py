"""`torch.compile` with Inductor, under whatever Inductor configuration the caller has set."""

import types
from collections.abc import Callable
from typing import Any

import torch

from accuracy.backends.builtin.export import refuse_if_uncapturable
from accuracy.backends.flat import specialize
from accuracy.backends.prepared import Prepared, Skipped
from accuracy.backends.watching import watch
from accuracy.errors import describe

_WANTED = {
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "trace_autograd_ops": True,
    "suppress_errors": False,
    # Each new layout or shape compiles again, and a stress run brings more than the default 8.
    "recompile_limit": 256,
}


def _compile(fn: Callable[..., Any]) -> Callable[..., Any]:
    from accuracy.internals.compiler import BackendCompilerFailed, dynamo_config, lookup_backend

    settings = {name: value for name, value in _WANTED.items() if hasattr(dynamo_config, name)}
    graph_runs = 0

    def counting_inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        kernel = lookup_backend("inductor")(graph, examples)

        def run(*arguments: Any) -> Any:
            nonlocal graph_runs
            graph_runs += 1
            return kernel(*arguments)

        return run

    def entry(*inputs: Any) -> Any:
        return fn(*inputs)

    # Dynamo's cache and its count of recompilations hang on the code object. A fresh one starts
    # clean, where torch.compiler.reset() would throw away the caller's own compiled functions.
    fresh = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    compiled = torch.compile(fresh, backend=counting_inductor, fullgraph=True, dynamic=False)

    def call(*inputs: Any) -> Any:
        before = graph_runs
        try:
            with dynamo_config.patch(settings):
                output = compiled(*inputs)
        except BackendCompilerFailed as error:
            cause = error.inner_exception
            if type(cause).__name__ == "InvalidCxxCompiler":
                raise Skipped("Inductor needs a C++ compiler; install g++ or clang") from error
            if isinstance(cause, NotImplementedError):
                raise Skipped(f"not supported: {describe(cause)}") from error
            raise
        except Exception as error:
            if graph_runs == before:
                refuse_if_uncapturable(error)
            raise
        if graph_runs == before:
            raise Skipped("torch.compile ran no compiled graph: it is disabled, or found no work")
        return output

    return call


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    direct = _compile(fn)
    recorded: Prepared | None = None

    def call(*inputs: Any) -> Any:
        nonlocal recorded
        if recorded is None:
            try:
                return direct(*inputs)
            except Skipped:
                if not watch(fn, inputs).differentiates:
                    raise
            # Dynamo follows only some uses of autograd. Else it gets the operators that ran.
            recorded = specialize(lambda module, _: _compile(module), fn, inputs)
        return recorded(*inputs)

    return call
