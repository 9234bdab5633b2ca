"""A call leaves the user's objects as they were, and measures the call that they would make."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from accuracy import AccuracyError, compare, precise

X = torch.linspace(-1, 1, 12).view(2, 6)


def test_a_training_step_leaves_the_model_and_its_optimizer_alone():
    model = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.weight.grad = gradient = torch.ones(3, 6)
    weight = model.weight.detach().clone()

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        schedule.step()
        return model.weight.detach().clone()

    result = compare(step, X, backends={"again": step})
    assert result.ok
    assert torch.equal(result["again"].output, result["eager"].output)
    assert torch.equal(model.weight, weight)
    assert (model.weight.grad is gradient, model.bias.grad) == (True, None)
    assert (len(optimizer.state), optimizer.param_groups[0]["lr"]) == (0, 0.1)


def test_a_modules_attributes_and_data_are_put_back():
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.calls, self.total = nn.Parameter(torch.ones(6)), 0, torch.zeros(6)

        def forward(self, x):
            self.calls += 1
            self.weight.data = self.weight.data * 2
            self.total = self.total + x[0]
            return self.total * self.weight * self.calls

    module = Drifting()
    for fn in (module, lambda x: module(x)):
        result = compare(fn, X, backends=["decomp"])
        assert result.ok
        assert torch.equal(result.precise.rounded(), X[0] * 2)
        assert result["decomp"].verdict == "accurate"
        assert torch.equal(result["decomp"].output, X[0] * 2)
        assert (module.calls, module.weight.sum(), module.total.any()) == (0, 6, False)


def test_objects_among_the_inputs_are_put_back():
    @dataclass
    class Cache:
        keys: torch.Tensor

    def fn(x, cache, layer):
        cache.keys = cache.keys + x
        return layer.half()(cache.keys.half())

    cache, layer = Cache(zeros := torch.zeros(2, 6)), nn.Linear(6, 3)
    assert compare(fn, X, cache, layer).to_frame().verdict[0] in ("accurate", "within_budget")
    assert (cache.keys is zeros, layer.weight.dtype) == (True, torch.float32)


def test_an_input_keeps_its_gradient_hooks_and_attributes():
    x = torch.ones(2, requires_grad=True)
    x.grad, x.scale = torch.ones(2), 3.0
    x.register_hook(lambda g: g * 2)

    def fn(x):
        (x * x.scale).sum().backward()
        return x.grad

    assert precise(fn, x).value.tolist() == [7, 7]
    assert x.grad.tolist() == [1, 1]


def test_an_input_that_is_also_captured_is_refused_only_where_its_copy_would_differ():
    w = torch.ones(2, requires_grad=True)
    assert precise(lambda a: a + w, w).value.tolist() == [2, 2]
    for fn in (lambda a: a.detach().mul_(2) + w, lambda a: torch.autograd.grad(a @ w, a)):
        with pytest.raises(AccuracyError, match="also its input"):
            precise(fn, w)
