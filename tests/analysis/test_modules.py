"""Ports of a model, judged module by module."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accuracy
from accuracy import AccuracyError
from benchmarks.specimens.models import FAULTS, SOUND, build, forward

DEPTH = 2
PORTS = {port.name: port for port in (*FAULTS, *SOUND)}


def case(name):
    port = PORTS[name]
    model, ids = build(port.family, DEPTH)
    return model, ids, port.of(model, DEPTH)


def failing(rows):
    return [row.path for row in rows if not row.ok]


def perceptron(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
    return nn.Sequential(*layers).to(dtype), torch.randn(12, 16).to(dtype)


def scaled(model, path, factor=1.02):
    port = copy.deepcopy(model)
    port.get_submodule(path).register_forward_hook(lambda module, args, result: result * factor)
    return port


@pytest.mark.parametrize(
    "name",
    [
        "rotary positions in bfloat16",
        "embedding scale rounded to bfloat16",
        "norm's weight after the cast",
        "interleaved rotary pairs",
        "parallel residual",
        "router's bias in bfloat16",
        "one expert's weights off by 2%",
        "gradients accumulated in bfloat16",
        "padding mask ignored",
    ],
)
def test_a_fault_is_blamed_on_its_own_module_and_no_other(name):
    model, ids, port = case(name)
    result = accuracy.explain(model, ids, backend=port, grad=PORTS[name].grad)
    place = PORTS[name].place(DEPTH)
    assert (result.culprit.module, failing(result.modules)) == (place, [place]), result


@pytest.mark.parametrize(
    "name",
    [
        "gate fused into up",
        "projections that are never called",
        "SDPA, with gradients",
        "sum fused into the norm",
        "residual kept in float32",
        "tokens in two chunks",
        "weights permuted for interleaved rotary pairs",
        "a scale moved between projections",
        "infinity in the mask",
        "SDPA before a mixture of experts",
    ],
)
def test_a_sound_port_passes_without_a_warning(name):
    model, ids, port = case(name)
    with warnings.catch_warnings(action="error"):
        accuracy.assert_accurate(model, ids, backend=port, grad=PORTS[name].grad)


def test_a_fault_that_the_output_hides_is_rejected_by_compare_and_by_the_assertion():
    model, ids, port = case("a cast that truncates")
    result = accuracy.compare(model, ids, backends={"port": port, "output": port(ids)})
    assert (result["output"].ok, result["port"].ok, result.ok) == (True, False, False)
    assert result["port"].causes[0].name == "biased_rounding"
    assert failing(result["port"].modules) == ["blocks.1.attention.o"]
    with pytest.raises(AssertionError, match=r"(?s)in blocks\.1\.attention\.o .*biased_rounding"):
        accuracy.assert_accurate(model, ids, backend=port)


def test_a_rows_figures_are_those_on_the_operands_that_the_module_got():
    model, x = perceptron(torch.bfloat16)
    port = scaled(model, "0", 3)
    rows = accuracy.explain(model, x, backend=port).modules
    assert [(row.path, row.ok) for row in rows] == [(path, path != "0") for path in [*"0123", ""]]
    operand = port[0](x)
    true = F.linear(operand.double(), model[1].weight.double(), model[1].bias.double())
    error = ((port[1](operand) - true).norm() / true.norm()).item()
    assert rows[1].error == pytest.approx(error, rel=0.01)
    assert rows[1].largest == port[1](operand).abs().max()
    assert rows[0].error == pytest.approx(2, rel=0.01)


def test_a_view_between_two_layers_does_not_pass_the_blame_on():
    model, x = perceptron()
    result = accuracy.explain(model, x.view(3, 4, 16), backend=scaled(model, "0"))
    assert failing(result.modules) == ["0"]


def test_two_faults_in_a_row_do_not_excuse_each_other():
    model, x = perceptron()
    result = accuracy.explain(model, x, backend=scaled(scaled(model, "0"), "1"))
    assert failing(result.modules) == ["0", "1"]


def test_a_fault_is_found_among_layers_that_divide_the_work_otherwise():
    model, ids, port = case("weights permuted for interleaved rotary pairs")
    port.blocks[1].attention.q.weight.data *= 1.1
    result = accuracy.explain(model, ids, backend=port)
    assert failing(result.modules) == ["blocks.1.attention"]


@pytest.mark.parametrize("keeps_its_place", [True, False])
def test_a_batch_norm_may_be_folded_into_its_convolution(keeps_its_place):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 4, 1)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 8, 8)
    model(3 * x + 1)
    folded = nn.utils.fuse_conv_bn_eval(*model.eval()[:2])
    port = nn.Sequential(folded, *[nn.Identity()] * keeps_its_place, *copy.deepcopy(model[2:]))
    accuracy.assert_accurate(model, x, backend=port)


def test_an_overflow_is_blamed_where_it_happens_though_it_is_correctly_rounded():
    model, x = perceptron(torch.float16)
    model[0].weight.data *= 1e5
    result = accuracy.explain(model, x, backend=copy.deepcopy(model))
    row = result.modules[0]
    assert (result.culprit.module, row.verdict, row.cause) == ("0", "wrong", "early_overflow")
    assert row.error == math.inf


def test_eagers_own_slight_weakness_fails_only_a_strict_assertion():
    model = nn.Sequential(nn.GELU(), nn.Flatten(0))
    x = torch.linspace(-7, 7, 400)
    assert not accuracy.compare(F.gelu, x)["eager"].ok
    (row, *_) = accuracy.explain(model, x, backend=copy.deepcopy(model)).modules
    assert (row.ok, row.shared) == (True, True)
    with pytest.raises(AssertionError, match="GELU"):
        accuracy.assert_accurate(model, x, backend=copy.deepcopy(model), strict=True)


def test_a_random_module_is_undecided_and_hides_no_fault_after_it():
    model, x = perceptron()
    model.insert(2, nn.Dropout())
    assert (
        accuracy.compare(model, x, backends={"p": copy.deepcopy(model)})["p"].verdict == "undecided"
    )
    assert accuracy.explain(model, x, backend=scaled(model, "4")).culprit.module == "4"


class Renamed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first, self.rest = model[0], nn.Sequential(*model[1:])

    def forward(self, x):
        return self.rest(self.first(x))


def test_paths_are_mapped_for_modules_and_for_parameters():
    model, x = perceptron()
    port = Renamed(scaled(model, "1"))
    paths = {"0": "first", "1": "rest.0", "2": "rest.1", "3": "rest.2"}
    assert not accuracy.explain(model, x, backend=port).modules
    result = accuracy.explain(model, x, backend=port, paths=paths, grad=True)
    assert [(x.path, x.direction) for x in result.modules if not x.ok] == [
        ("1", "forward"),
        ("1", "backward"),
    ]


def test_a_star_in_paths_stands_for_every_layer():
    model, ids, port = case("gelu for silu")
    for block in port.blocks:
        block.ffn = block.mlp
        del block.mlp
        vars(block)["mlp"] = block.ffn
    assert accuracy.explain(model, ids, backend=port).culprit.module == "blocks.1"
    result = accuracy.explain(model, ids, backend=port, paths={"blocks.*.mlp": "blocks.*.ffn"})
    assert result.culprit.module == "blocks.1.mlp.act"


@pytest.mark.parametrize(
    ("paths", "words"),
    [({"first": "0"}, "no module of fn"), ({"0": "frist"}, "frist"), (["0"], "must map")],
)
def test_bad_paths_are_refused(paths, words):
    model, x = perceptron()
    with pytest.raises(AccuracyError, match=words):
        accuracy.compare(model, x, backends={"port": Renamed(model)}, paths=paths)


def test_a_gradient_that_a_port_cuts_off_is_rejected_only_with_grad():
    model, x = perceptron()
    port = copy.deepcopy(model)
    forward(lambda module, x: x.detach().tanh() + (x - x.detach()))(port[2])
    accuracy.assert_accurate(model, x, backend=port)
    with pytest.raises(AssertionError, match=r"backward pass of 2 \(Tanh\)"):
        accuracy.assert_accurate(model, x, backend=port, grad=True)
    assert all(weight.grad is None for weight in (*model.parameters(), *port.parameters()))


def test_grad_judges_a_plain_function_too():
    def flat(x):
        return x.exp().detach() + (x - x.detach())

    result = accuracy.compare(torch.exp, torch.linspace(1, 2, 9), backends=[flat], grad=True)
    assert (result["eager"].ok, result["flat"].ok) == (True, False)
    assert "input 0" in result["flat"].reason
    with pytest.raises(AccuracyError, match="no gradient"):
        accuracy.compare(torch.neg, torch.arange(3), grad=True)


def test_a_model_may_take_a_gradient_of_its_own():
    class Forces(nn.Module):
        def __init__(self, energy):
            super().__init__()
            self.energy = energy

        def forward(self, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.energy(x).sum(), x)[0]

    energy, x = perceptron()
    accuracy.assert_accurate(Forces(energy), x, backend=Forces(copy.deepcopy(energy)))
    with pytest.raises(AssertionError, match="inaccurate"):
        accuracy.assert_accurate(Forces(energy), x, backend=Forces(scaled(energy, "1")))


def test_numerics_reach_every_module():
    model, x = perceptron()
    port = copy.deepcopy(model)
    for layer in (port[0], port[3]):
        forward(lambda m, x: F.linear(x.half().float(), m.weight.half().float(), m.bias))(layer)
    measured = accuracy.compare(model, x, backends={"port": port})["port"]
    assert failing(measured.modules) == ["0", "3"]
    accuracy.assert_accurate(model, x, backend=port, numerics=measured.needs)


def test_a_limit_of_the_callers_own_is_held_against_the_output_alone():
    model, x = perceptron()
    accuracy.assert_accurate(model, x, backend=scaled(model, "0"), atol=0.1)


def test_the_modules_of_a_compiled_part_are_left_alone():
    model, x = perceptron()
    model, graphs = Renamed(model), []
    port = scaled(model, "rest.2")
    port.rest = torch.compile(port.rest, backend=lambda graph, _: graphs.append(graph) or graph)
    result = accuracy.explain(model, x, backend=port)
    assert ([row.path for row in result.modules], len(graphs)) == (["first", "rest", ""], 1)
    assert result.culprit.module == "rest"


def test_a_port_that_raises_is_an_error_and_keeps_no_hook():
    model, x = perceptron()
    port = copy.deepcopy(model)
    port[3] = nn.Linear(5, 8)
    assert accuracy.compare(model, x, backends={"port": port})["port"].verdict == "error"
    modules = (*model.modules(), *port.modules())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in modules)


def test_the_rows_can_be_printed_framed_and_pickled():
    model, x = perceptron()
    model.add_module("<b>", nn.Tanh())
    result = pickle.loads(pickle.dumps(accuracy.explain(model, x, backend=scaled(model, "<b>"))))
    frame = result.modules.to_frame()
    assert frame[~frame.ok].path.tolist() == ["<b>"]
    assert "<b>" in repr(result)
    assert "<b>" not in result._repr_html_()
    assert result.error == pytest.approx(0.02, rel=0.01)


def test_eagers_modules_are_judged_too():
    model, x = perceptron(torch.bfloat16)
    rows = accuracy.explain(model, x).modules
    assert [row.path for row in rows if row.ok and row.error > 0] == [*"0123"]
