"""A registered operator's writes, gradients and branches are those of its definition."""

import pytest
import torch

import accuracy

X, R = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def cube_with_backward(name, factor):
    @torch.library.custom_op(f"accuracy_tests::{name}", mutates_args=())
    def cube(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return torch.from_numpy(x.numpy() ** 3 * scale)

    cube.register_autograd(
        lambda ctx, g: (factor * g * ctx.saved_tensors[0] ** 2, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    accuracy.register_rule(cube, lambda y, by=1.0: y.double() ** 3 * by)
    return cube


SOUND, FAULTY = cube_with_backward("sound_cube", 3), cube_with_backward("faulty_cube", 2)


def by_grad(op, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(op(x=x).sum(), x)[0]


def by_backward(op, x):
    op(x := x.detach().requires_grad_()).sum().backward()
    return x.grad


@pytest.mark.parametrize("gradient", [by_grad, by_backward])
def test_a_backward_is_judged_against_the_definition(gradient):
    for op, ok in ((SOUND, True), (FAULTY, False), (torch.ops.accuracy_tests.faulty_cube, False)):
        result = accuracy.compare(lambda x, op=op: gradient(op, x), X, backends=[])
        torch.testing.assert_close(result.precise.value, 3 * X.double() ** 2, rtol=1e-14, atol=0)
        assert (result.precise.status, result.ok) == ("bounded", ok)


@pytest.mark.filterwarnings("ignore")
def test_a_backward_that_cannot_be_kept_out_proves_nothing():
    traced = torch.jit.trace(lambda x: FAULTY(x), X)
    assert accuracy.precise(lambda x: by_backward(traced, x), X).status == "unknown"


@torch.library.custom_op("accuracy_tests::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, total: torch.Tensor, times: int) -> None:
    total.numpy()[:] += times * x.numpy()


@pytest.mark.parametrize(
    "definition", [lambda x, total, times: total.add_(x), lambda x, total, times: total + x]
)
def test_an_operator_that_writes_has_a_rule(definition):
    def fn(x, total, times):
        accumulate(x, total[:16], times)
        return total * 2

    accuracy.register_rule(accumulate, definition)
    result = accuracy.compare(fn, X[:16], R, 1, backends=[])
    assert result.ok
    assert torch.equal(result.precise.value[:16], 2 * (X.double() + R.double())[:16])
    assert accuracy.compare(fn, X[:16], R, 2, backends=[])["eager"].verdict == "wrong"


def test_a_definitions_branch_is_checked():
    def definition(x):
        return x * 1 if x[0] + x[1] == x[0] else x * 2

    op = torch.library.custom_op(
        "accuracy_tests::choose", definition, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    accuracy.register_rule(op, definition)
    assert accuracy.precise(op, torch.tensor([1.0, 1e-30])).status == "unknown"
    assert accuracy.precise(op, torch.tensor([1.0, 0.5])).value.tolist() == [2, 1]
