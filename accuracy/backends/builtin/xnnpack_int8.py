"""XNNPACK after static int8 quantization (PT2E), calibrated on the inputs themselves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from accuracy.backends.builtin.executorch import INSTALL, deploy, prepare_with
from accuracy.backends.builtin.export import capture
from accuracy.backends.builtin.xnnpack import delegate, operators_of
from accuracy.backends.flat import Tensors
from accuracy.backends.prepared import Prepared, Skipped, require
from accuracy.floats.calibrated import Quantization, QuantizedGrid
from accuracy.floats.numerics import Numerics
from accuracy.oracle.recording.isolation import copy_inputs

DEVICE = "cpu"


def _quantizer() -> Any:
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )
    from torchao.quantization.pt2e import MinMaxObserver

    class Quantizer(XNNPACKQuantizer):
        def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
            """It makes a float tensor of every number that is added, even to an index."""
            integers = {
                node: node.args
                for node in model.graph.nodes
                if isinstance(value := node.meta.get("val"), Tensor)
                and not value.is_floating_point()
            }
            model = super().transform_for_annotation(model)
            for node, args in integers.items():
                node.args = args
            model.graph.eliminate_dead_code()
            model.recompile()
            return model

    config = get_symmetric_quantization_config(is_per_channel=True)
    # The default observer clips outliers, which is a choice about the model and not a rounding.
    whole_range = MinMaxObserver.with_args(eps=2**-12)
    activation = replace(config.input_activation, observer_or_fake_quant_ctr=whole_range)
    config = replace(config, input_activation=activation, output_activation=activation)
    return Quantizer().set_global(config)


def _calibrate(observed: fx.GraphModule, tensors: Tensors) -> tuple[QuantizedGrid, ...]:
    from torchao.quantization.pt2e import ObserverBase

    seen: list[tuple[Any, Tensor]] = []

    def note(observer: nn.Module, inputs: tuple[Tensor]) -> None:
        if not inputs[0].isfinite().all():
            raise Skipped("int8 has no code for an infinity or a NaN")
        seen.append((observer, inputs[0].detach().clone()))

    observers = [module for module in observed.modules() if isinstance(module, ObserverBase)]
    hooks = [observer.register_forward_pre_hook(note) for observer in observers]
    observed(*copy_inputs(tensors))
    for hook in hooks:
        hook.remove()

    def grid(observer: Any, values: Tensor) -> QuantizedGrid:
        scale = observer.calculate_qparams()[0].double()
        if scale.numel() == 1:
            return QuantizedGrid(values, scale.reshape(()))
        shape = [-1 if axis == observer.ch_axis else 1 for axis in range(values.ndim)]
        return QuantizedGrid(values, scale.reshape(shape))

    return tuple(grid(*pair) for pair in seen if pair[0].dtype == torch.int8)


def _results(graph: fx.GraphModule, tensors: Tensors) -> dict[str, Tensor]:
    """Each operator's float result by its node's name, on its grid if it is put on one."""
    found: dict[str, Tensor] = {}

    class Noting(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result, source = super().run_node(node), node
            while "quantize_per" in str(source.target):
                source = source.all_input_nodes[0]
            if (
                source.op == "call_function"
                and isinstance(result, Tensor)
                and result.is_floating_point()
            ):
                found[source.name] = result.clone()
            return result

    with torch.no_grad():
        Noting(graph).run(*copy_inputs(tensors))
    return found


def _compile(module: nn.Module, tensors: Tensors) -> Prepared:
    require("torchao", install=INSTALL)
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    # The quantizer rewrites weights in place when it folds a batch norm, so it gets a copy.
    graph = capture(module, tensors).module()
    for name, weight in graph.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        copy = weight.detach().clone()
        parameter = isinstance(weight, nn.Parameter)
        setattr(graph.get_submodule(owner), attribute, nn.Parameter(copy) if parameter else copy)
    operators = ", ".join(operators_of(graph.graph))
    observed = prepare_pt2e(graph, _quantizer())
    if any(t.is_floating_point() and t.dtype != torch.float32 for t in tensors):
        raise Skipped("XNNPACK's int8 quantization starts from float32; cast the inputs to it")
    grids = _calibrate(observed, tensors)
    if not grids:
        raise Skipped(f"the quantizer quantized nothing of {operators}")
    floats = _results(observed, tensors)
    converted = convert_pt2e(observed)
    call = deploy(delegate(capture(converted, tensors)))

    def inner_tensors() -> list[tuple[Tensor, Tensor]]:
        held = _results(converted, tensors)
        return [(x, held[name]) for name, x in floats.items() if name in held]

    return Prepared(call, Numerics(intermediates=Quantization(grids)), inner_tensors=inner_tensors)


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return prepare_with(_compile, fn, inputs)
