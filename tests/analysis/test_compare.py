import math
import pickle
import random

import flint
import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from accuracy import AccuracyError, compare


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def measured(fn, *inputs, backend, **options):
    return compare(fn, *inputs, backends={"it": backend}, **options)["it"]


def test_abs_through_float32_shows_the_figures_that_nvfusers_test_logged():
    sizes = (501, 1001.2, 13437.7, 4988429.2, 1e20)
    x = torch.tensor([sign * size for size in sizes for sign in (-1, 1)], dtype=torch.float64)
    leaky = measured(torch.abs, x, backend=lambda x: x.float().abs().double())
    assert (leaky.max_abs, leaky.max_rel) == (2004087734272.0, 4.0092781147673603e-08)
    assert not leaky.ok
    assert leaky.rules["assert_close"]
    assert not leaky.rules["nvfuser"]
    assert [str(cause) for cause in leaky.causes] == [
        "precision_leak: all 10 outputs equal the precise result rounded to float32"
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fn", [lambda x: torch.var_mean(x, 1), torch.linalg.vector_norm, F.gelu])
def test_float64_distances_are_those_of_test_python_ref(fn, dtype):
    from torch._prims.context import TorchRefsMode
    from torch.utils._pytree import tree_leaves

    x = normal(5, 40, dtype=dtype) * 9
    with TorchRefsMode(strict=True):
        refs = fn(x)

    def distance(result):
        pairs = zip(tree_leaves(result), tree_leaves(fn(x.double())), strict=True)
        return sum((a.double() - b).abs().sum().item() for a, b in pairs)

    result = compare(fn, x, oracle="float64")
    assert result.torch_distance == pytest.approx(distance(fn(x)), rel=1e-13)
    assert result.ref_distance == pytest.approx(distance(refs), rel=1e-13)


@pytest.mark.parametrize(
    "x",
    [
        torch.empty(0, 3),
        torch.tensor(1.5),
        normal(6, 8).t()[::2],
        torch.arange(5),
        normal(4).requires_grad_(),
        torch.complex(normal(4), normal(4, seed=1)),
    ],
    ids=["empty", "scalar", "strided", "integer", "requires_grad", "complex"],
)
def test_odd_inputs_are_measured(x):
    result = compare(lambda x: torch.exp(x) * 2, x)
    assert all(each.ok for each in result.values())
    assert result.ok == bool(x.numel())  # a gate passes only what it judged
    assert result["refs"].count == x.numel()
    assert list(result.to_frame()["backend"]) == ["eager", "refs"]
    assert "eager" in result._repr_html_()


def test_outputs_keep_fns_structure_and_are_matched_by_key():
    def fn(x):
        return {"count": 3, "sum": x.sum(), "parts": (x.exp(), x > 0)}

    x = normal(50)
    it = measured(fn, x, backend=lambda x: {"parts": [x.exp() + 1, x > 0], "sum": x.sum()})
    assert list(it.output) == ["count", "sum", "parts"]
    assert it.outputs["sum"].ok
    assert it.outputs["parts"][1].verdict == "accurate"
    assert it.outputs["parts"][0].max_abs == pytest.approx(1, rel=1e-5)
    assert it.count == 101
    assert it.reason.startswith("output ['parts'][0]: ")


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_a_finished_output_may_be_a_tensor_an_array_or_a_list(convert):
    x = normal(3, 4)
    assert measured(torch.neg, x, backend=convert(-x)).max_ulp == 0


def test_a_float32_array_is_scored_in_fns_bfloat16():
    x = normal(100, dtype=torch.bfloat16)
    assert measured(torch.exp, x, backend=x.exp().float().numpy()).verdict == "accurate"


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (lambda x: x[1:], r"\(3,\).*\(4,\)"),
        (lambda x: x.half(), "float16.*float32"),
        (lambda x: (x, x), "2 tensors where fn returns 1 tensor"),
        (lambda x: None, "no tensor"),
    ],
)
def test_another_shape_dtype_or_count_is_wrong_and_says_so(backend, reason):
    result = compare(torch.clone, normal(4), backends={"it": backend})
    assert result["it"].verdict == "wrong"
    assert result.to_frame()["reason"].str.contains(reason)[1]
    assert not any(result["it"].rules.values())


def test_mistakes_in_the_call_name_their_cause():
    with pytest.raises(AccuracyError, match=r"unknown backend 'indutor'.*inductor"):
        compare(torch.exp, normal(3), backends=["indutor"])
    with pytest.raises(AccuracyError, match=r"fn raised.*size"):
        compare(torch.add, normal(3), normal(4))
    with pytest.raises(KeyError, match="it has eager, refs"):
        compare(torch.exp, normal(3))["jit"]


def test_a_skipped_backend_is_fine_and_one_that_raises_is_not():
    skipped = compare(torch.matmul, normal(3, 3), normal(3, 3))
    assert (skipped["refs"].verdict, skipped.ok, skipped.ref_distance) == ("skipped", True, None)
    failed = compare(torch.exp, normal(3), backends={"it": lambda x: 1 / 0})
    assert (failed["it"].verdict, failed.ok) == ("error", False)
    assert "ZeroDivisionError" in failed["it"].reason


def test_nothing_is_changed_not_even_by_the_search_for_causes():
    module, x = torch.nn.BatchNorm1d(4), normal(8, 4)

    def kernel(x):
        return module(x.mul_(1)) + torch.rand(8, 4) * random.random() * np.random.rand()

    def state():
        settings = mpmath.mp.prec, flint.ctx.prec, torch.is_grad_enabled(), torch.get_num_threads()
        tensors = x, torch.get_rng_state(), *module.state_dict().values()
        randoms = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return settings, [t.tolist() for t in tensors], randoms, x._version

    before = state()
    assert measured(module, x, backend=kernel).causes[0].name == "nondeterminism"
    assert state() == before


def test_causes_are_those_of_the_inputs_as_they_were():
    x = normal(20, 30).t()
    it = measured(torch.exp, x, backend=lambda x: x.as_strided((30, 20), (20, 1)).exp())
    x.zero_()
    assert it.causes[0].name == "layout"


def test_a_function_with_state_is_judged_on_its_first_call():
    calls = []

    def fn(x):
        calls.append(x)
        return x.sum() * len(calls)

    assert compare(fn, normal(9), backends=["eager"]).ok


def test_versus_eager_tells_noise_from_a_real_difference():
    def chain(x):
        return (x * 3 + 1).exp() * x.sin()

    half, single = normal(2000, dtype=torch.bfloat16), normal(300, 200)
    fused = measured(chain, half, backend=lambda x: chain(x.float()).bfloat16())
    reordered = measured(lambda x: x.sum(1), single, backend=lambda x: x.flip(1).sum(1))
    leaky = measured(torch.sum, single, backend=lambda x: x.half().float().sum())
    poisoned = measured(torch.exp, single, backend=lambda x: x.exp() * math.nan)
    words = [m.versus_eager for m in (fused, reordered, leaky, poisoned)]
    assert words == ["closer", "same", "farther", "farther"]


def test_one_worse_element_among_equal_errors_is_noise():
    x = normal(200, 300)
    eager = x.sum(1)
    luckiest = (eager - x.double().sum(1)).abs().argmin()
    changed = eager.clone()
    changed[luckiest] += 2e-5
    assert measured(lambda x: x.sum(1), x, backend=changed).versus_eager == "same"


def test_a_comparison_survives_pickling_with_its_deferred_fields():
    x = normal(50, dtype=torch.float64) / 3
    result = compare(torch.exp, x, backends={"it": lambda x: x.exp().float().double()})
    copy = pickle.loads(pickle.dumps(result["it"]))
    assert (copy.causes, copy.rules) == (result["it"].causes, result["it"].rules)
    assert copy.causes[0].name == "precision_leak"


def test_a_sparse_result_is_undecided_and_still_has_its_row():
    def sparse(x):
        return x.to_sparse()

    rows = compare(sparse, normal(3, 3), backends={"it": sparse}).to_frame()
    assert list(rows.verdict) == ["undecided", "undecided"]
