import copy
import inspect
import math
import pickle

import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accuracy
from accuracy import AccuracyError

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.act = nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, 50)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def transformer(depth=12, dtype=torch.float32):
    torch.manual_seed(0)
    return Transformer(depth).to(dtype), torch.randint(50, (2, 6))


class ThroughBfloat16(nn.Module):
    def forward(self, x):
        return F.silu(x).bfloat16().to(x.dtype)


class AroundAnOffset(nn.Module):
    def forward(self, x):
        return F.silu((x + 100) - 100)


class Overflowing(nn.Module):
    def forward(self, x):
        return x * (20 * x).exp() / (1 + (20 * x).exp())


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def relative(actual, true):
    return ((actual.double() - true).norm() / true.norm()).item()


@pytest.mark.parametrize(
    ("layer", "dtype", "block", "op"),
    [
        (ThroughBfloat16, torch.float32, 7, "aten._to_copy"),
        (AroundAnOffset, torch.bfloat16, 2, "aten.add"),
        (Overflowing, torch.float16, 10, "aten.exp"),
    ],
)
def test_the_planted_step_in_12_blocks_is_named_with_its_line(layer, dtype, block, op):
    model, tokens = transformer(dtype=dtype)
    model.blocks[block].act = layer()
    result = accuracy.explain(model, tokens)
    line = inspect.getsourcelines(layer.forward)[1] + 1
    culprit = result.culprit
    assert (culprit.module, culprit.op) == (f"blocks.{block}.act", op), result
    assert culprit.source == f"{__file__}:{line}"


@pytest.mark.parametrize("registered", [False, True], ids=["callable", "registered"])
@pytest.mark.parametrize("layer", [nn.GELU, ThroughBfloat16])
def test_a_fault_in_a_modified_copy_of_the_model_is_found(layer, registered):
    def modified(model, inputs=()):
        model = copy.deepcopy(model)
        model.blocks[2].act = layer()
        return model

    model, tokens = transformer(depth=6)
    accuracy.register_backend("modified", modified)
    result = accuracy.explain(model, tokens, backend="modified" if registered else modified(model))
    assert (result.culprit.module, result.culprit.op) == ("blocks.2.act", "aten.silu"), result
    assert "sound kernel" in result.reason


def test_the_figures_of_each_step_agree_with_mpmath():
    x = torch.linspace(0.01, 0.1, 20, dtype=torch.float16)
    with mpmath.workdps(40):
        cosine = torch.tensor([float(mpmath.cos(v)) for v in x.tolist()], dtype=torch.float64)
    first, second = accuracy.explain(lambda x: 1 - x.cos(), x)
    assert (first.inherited, first.added) == pytest.approx((0, relative(x.cos(), cosine)), rel=0.02)
    assert second.added == 0  # by Sterbenz's lemma
    assert second.inherited == pytest.approx(relative(1 - x.cos(), 1 - cosine), rel=0.02)
    assert (first.share, second.share) == pytest.approx((1, 0), abs=0.02)


def test_a_large_error_that_hardly_reaches_the_output_is_not_the_culprit():
    def fn(x):
        return x.bfloat16().float() * 1e-6 + x.half().float()

    result = accuracy.explain(fn, normal(100))
    assert result.culprit.dtype == "float16"
    assert max(result, key=lambda step: step.added).dtype == "bfloat16"


def test_an_error_below_float64s_own_rounding_is_traced():
    result = accuracy.explain(lambda x: (x + 1e20).sub(1e20).sin(), normal(9, dtype=torch.float64))
    assert (result.culprit.op, result.amplifier.op) == ("aten.add", "aten.sub")


def test_a_share_and_a_magnification_say_what_they_are_of():
    def fn(x):
        return 1 - x.cos()

    x = torch.linspace(0.02, 0.2, 200).half()
    result = accuracy.explain(fn, x)
    assert "% of the squared error enters at aten.cos" in result.reason
    true = x.double().cos()
    gain = (true.norm() / (1 - true).norm()).item()  # the subtraction keeps the absolute error
    assert f"the error {gain:.3g} times, in RMS over all elements" in result.reason
    (cause,) = accuracy.compare(fn, x, backends=[])["eager"].causes
    assert cause.evidence.endswith("times where the error is large")


def test_a_wrong_integer_is_traced_to_the_rounding_that_tipped_it():
    x = torch.tensor([0.4999, 1.2, 2.4999, 3.1])
    result = accuracy.explain(lambda x: (x.abs().bfloat16() * 2).long(), x)
    assert (result.culprit.dtype, result.error) == ("bfloat16", 0.5)


def test_a_gradient_and_several_outputs_are_explained():
    def fn(x):
        x = x.detach().requires_grad_()
        y = x.tanh()
        return {"y": y, "slope": torch.autograd.grad(y.sum(), x)[0]}

    result = accuracy.explain(fn, torch.linspace(3, 4, 30, dtype=torch.float16))
    assert (result.culprit.op, result.amplifier.op) == ("aten.tanh", "aten.tanh_backward")


def test_the_advice_holds_when_it_is_followed_by_hand():
    class InFloat32(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer.float()

        def forward(self, x):
            return self.layer(x.float()).to(x.dtype)

    model, tokens = transformer(depth=3, dtype=torch.bfloat16)
    model.blocks[1].act = AroundAnOffset()
    true = copy.deepcopy(model).double()(tokens)
    advice = accuracy.explain(model, tokens).advice
    assert advice.layers == ("blocks.1.act",)
    assert advice.error_before == pytest.approx(relative(model(tokens), true), rel=0.02)
    model.blocks[1].act = InFloat32(model.blocks[1].act)
    assert advice.error_after == pytest.approx(relative(model(tokens), true), rel=0.02)
    assert advice.error_after < advice.error_before / 2


def test_the_advice_covers_the_layer_that_reads_an_overflow():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)).half()
    model[0].weight.data *= 1000
    advice = accuracy.explain(model, normal(16, 8, dtype=torch.float16) * 100).advice
    assert (advice.layers, advice.error_before) == (("0", "1"), math.inf)
    assert advice.error_after < 0.01


def test_the_advice_is_never_the_whole_model_inside_its_wrapper():
    model, tokens = transformer(depth=2, dtype=torch.bfloat16)
    wrapped = nn.Sequential(nn.Sequential(model.embed, model.blocks))
    advice = accuracy.explain(wrapped, tokens).advice
    assert advice.layers
    assert not {"0", "0.1"}.intersection(advice.layers), advice


def test_autocast_is_explained_in_its_own_steps():
    model, tokens = transformer(depth=2)
    model.blocks[1].act = AroundAnOffset()
    result = accuracy.explain(model, tokens, backend="autocast-bfloat16")
    assert (result.culprit.module, result.culprit.dtype) == ("blocks.1.act", "bfloat16")
    assert "blocks.1.act" in result.advice.layers


def test_a_float32_model_gets_no_advice_and_is_left_unchanged():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), normal(8, 4)
    before = copy.deepcopy(model.state_dict())
    result = accuracy.explain(model, x)
    assert result.advice is None
    assert sum(step.share for step in result) == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_executorchs_narrow_accumulator_is_found_among_sound_steps():
    pytest.importorskip("executorch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sigmoid(), nn.Linear(2048, 8), nn.Softplus()).bfloat16()
    nn.init.constant_(model[1].weight, 0.01)
    result = accuracy.explain(model, normal(4, 2048, dtype=torch.bfloat16), backend="executorch")
    assert result.culprit.module == "1", result
    assert result.advice.layers == ("1",)


def test_the_layer_that_int8_harms_most_is_found_behind_arithmetic_on_indices():
    pytest.importorskip("executorch")

    class Reversed(nn.Module):
        def forward(self, x):
            return x[torch.arange(len(x)) * -1 + 7]

    torch.manual_seed(0)
    layers = Reversed(), nn.Linear(16, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    model = nn.Sequential(*layers)
    model[2].weight.data[3] *= 100  # one channel takes the whole range of the result's grid
    result = accuracy.explain(model, normal(8, 16), backend="xnnpack-int8")
    assert (result.culprit.module, result.culprit.share > 0.9) == ("2", True), result


def test_onnx_runtimes_infinity_is_found():
    pytest.importorskip("onnxruntime")

    def fn(x, y):
        return F.binary_cross_entropy_with_logits(x * 2, y).sqrt()

    result = accuracy.explain(fn, torch.tensor([-10.0]), torch.ones(1), backend="onnxruntime")
    assert "binary_cross_entropy_with_logits" in result.culprit.op, result


def test_a_rounding_that_inductor_fuses_away_is_not_blamed():
    def fn(x):
        return ((x + 64) - 64).exp()

    x = normal(256, dtype=torch.bfloat16)
    assert accuracy.explain(fn, x).culprit.op == "aten.add"
    assert accuracy.explain(fn, x, backend="inductor").culprit.op == "aten.exp"


def test_a_fault_that_needs_fusion_is_found_by_running_parts():
    def fuser(fn, inputs):
        """Turns log(exp(x)) into 1.01 x, unless the exponential is needed too."""
        graph = torch.fx.experimental.proxy_tensor.make_fx(fn)(*inputs)
        for log in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.log.default):
            if len(log.args[0].users) == 1:
                log.target, log.args = torch.ops.aten.mul.Tensor, (log.args[0].args[0], 1.01)
        graph.recompile()
        return lambda x: torch.tensor(graph(x).tolist()) if fn is chain else graph(x)

    def chain(x):
        return (x.sin() * 3).exp().log().cos() + 2

    accuracy.register_backend("fuser", fuser)
    result = accuracy.explain(chain, normal(50), backend="fuser")
    assert result.culprit.op == "aten.log", result


def test_an_opaque_kernel_gets_no_culprit_unless_there_is_one_step():
    def opaque(x):
        return torch.from_numpy(x.numpy() ** 2 * 1.01)

    result = accuracy.explain(lambda x: x.abs() * x.abs(), normal(5), backend=opaque)
    assert (result.culprit, "cannot be told" in result.reason) == (None, True)
    assert result.error == pytest.approx(0.01, rel=0.01)
    assert accuracy.explain(lambda x: x * x, normal(5), backend=opaque).culprit.op == "aten.mul"


@pytest.mark.parametrize(
    ("fn", "backend", "words"),
    [
        (lambda x: -x.flip(0) * 2, "eager", "exact"),
        (lambda x: x, "eager", "exact"),
        (lambda x: (x + torch.rand(4)).exp(), "eager", "random"),
        (lambda x: x @ x, "refs", "skipped"),
        (torch.exp, lambda x: x[:2], "shapes"),
    ],
)
def test_where_no_step_can_be_blamed_the_reason_says_why(fn, backend, words):
    result = accuracy.explain(fn, normal(4), backend=backend)
    assert result.culprit is None
    assert words in result.reason
    assert words in repr(result)


def test_a_result_has_a_frame_escapes_its_text_and_can_be_pickled():
    model = nn.Sequential()
    model.add_module("<b>", nn.Tanh())
    result = pickle.loads(pickle.dumps(accuracy.explain(model, normal(4))))
    assert result.to_frame()[["module", "op", "culprit"]].values.tolist() == [
        ["<b>", "aten.tanh", True]
    ]
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": ["jit", "export"]}, "one backend"),
        ({"backend": torch.ones(1)}, "one backend"),
        ({"backend": {"saved": torch.ones(1)}}, "finished output"),
        ({"oracle": mpmath.exp}, "formula"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(AccuracyError, match=words):
        accuracy.explain(torch.exp, torch.ones(1), **options)


def test_a_step_under_autocast_has_its_own_source():
    model = torch.nn.Sequential(torch.nn.Linear(20, 8))
    result = accuracy.explain(model, torch.ones(4, 20) / 3, backend="autocast-bfloat16")
    assert "linear.py" in result.culprit.source


def test_swapped_operands_are_not_blamed_on_the_steps_that_made_them():
    x = torch.linspace(0.5, 2, 40)
    result = accuracy.explain(
        lambda x, y: x.sin() - y.exp(), x, x.flip(0), backend=lambda x, y: y.exp() - x.sin()
    )
    assert result.culprit is None
    assert "its step cannot be told" in result.reason
    assert "aten.sub" in result.reason


def test_a_fault_in_what_a_backend_returns_is_not_blamed_on_an_inner_step():
    def prepare(fn, _):
        return lambda x: torch.utils._pytree.tree_map(lambda y: y.half().float(), fn(x))

    accuracy.register_backend("returns-half", prepare)
    x = torch.linspace(-2, 2, 50)
    result = accuracy.explain(lambda x: x.sin().exp().tanh() * 3, x, backend="returns-half")
    assert result.culprit.op == "aten.mul"
