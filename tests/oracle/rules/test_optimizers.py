"""Steps of torch's optimizers inside `fn`, against mpmath and against each other."""

import inspect

import mpmath
import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.adamw import adamw

import accuracy

_random = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(16, 32, generator=_random) * 0.02
GRADS = torch.randn(7, 16, 32, generator=_random) * 0.01
NAMES = "SGD Adam AdamW Adagrad Adadelta Adafactor Adamax ASGD NAdam RAdam RMSprop Rprop".split()


def stepping(kind, **options):
    """The weight and the optimizer's state after a step for each gradient."""

    def fn(weight, grads):
        parameter = nn.Parameter(weight.clone())
        optimizer = kind([parameter], **options)
        for grad in grads:
            parameter.grad = grad.clone()
            optimizer.step()
        state = sorted(optimizer.state[parameter].items())
        return parameter.detach(), [x for _, x in state if x is not None and x.ndim]

    return fn


def forms(kind, **options):
    offered = [name for name in ("foreach", "fused") if name in inspect.signature(kind).parameters]
    found = {name: stepping(kind, **options, **{name: True}) for name in offered}
    return {"plain": stepping(kind, **options), **found}


def passing(fn, *inputs, backends):
    result = accuracy.compare(fn, *inputs, backends=backends)
    assert "undecided" not in {m.verdict for m in result.values()}, result["eager"].reason
    return {label for label, m in result.items() if m.ok} - {"eager"}


@pytest.mark.parametrize("name", NAMES)
def test_the_forms_of_a_step_pass_against_each_other_and_another_rate_does_not(name):
    kind, grads = getattr(optim, name), GRADS if name == "RAdam" else GRADS[:2]
    sound = forms(kind, lr=0.01)
    for fn in sound.values():
        backends = sound | {"faster": stepping(kind, lr=0.0101)}
        assert passing(fn, WEIGHT, grads, backends=backends) == set(sound)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "betas": (0.8, 0.5)}),
        ("AdamW", {"lr": np.float64(0.003), "eps": 1e-3}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 1e-4}),
    ],
)
def test_a_fused_step_means_what_the_plain_one_does(name, options):
    both = forms(getattr(optim, name), **options)
    plain, fused = (accuracy.precise(both[x], WEIGHT, GRADS[:3])[0] for x in ("plain", "fused"))
    assert plain.status == fused.status == "bounded"
    torch.testing.assert_close(plain.value, fused.value, rtol=1e-11, atol=0)


@pytest.mark.parametrize("form", ["plain", "foreach", "fused"])
def test_adamw_is_the_published_algorithm(form):
    fn = forms(optim.AdamW, lr=0.01, weight_decay=0.1)[form]
    found = accuracy.precise(fn, WEIGHT, GRADS[:3])[0]
    with mpmath.workprec(200):
        lr, decay, b1, b2, eps = map(mpmath.mpf, (0.01, 0.1, 0.9, 0.999, 1e-8))
        w, m, v = mpmath.mpf(WEIGHT[0, 0].item()), 0, 0
        for t, g in enumerate(map(mpmath.mpf, GRADS[:3, 0, 0].tolist()), 1):
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            w -= lr * (decay * w + m / (1 - b1**t) / (mpmath.sqrt(v / (1 - b2**t)) + eps))
    assert found.value[0, 0].item() == pytest.approx(float(w), rel=1e-12)


def in_single_precision(weight, grads):
    """As CUDA's fused kernel does it, with each number a float32."""
    b1, b2, mean, square = torch.tensor(0.9), torch.tensor(0.999), 0, 0
    for t, grad in enumerate(grads, 1):
        mean, square = b1 * mean + (1 - b1) * grad, b2 * square + (1 - b2) * grad * grad
        size = square.sqrt() / (1 - b2**t).sqrt() + 1e-8
        weight = weight - 1e-5 * weight - 1e-3 / (1 - b1**t) * mean / size
    return weight, [mean, square]


@pytest.mark.parametrize("form", ["plain", "foreach", "fused"])
def test_coupled_decay_and_rounded_betas_are_rejected(form):
    sound = forms(optim.AdamW) | {"single": in_single_precision}
    faulty = {
        "coupled": stepping(optim.Adam, weight_decay=0.01),
        "beta1": stepping(optim.AdamW, betas=(0.8984375, 0.999)),
        "beta2": stepping(optim.AdamW, betas=(0.9, 0.99609375)),
    }
    assert passing(sound[form], WEIGHT, GRADS[:3], backends=sound | faulty) == set(sound)
    weights = {name: lambda *x, f=f: f(*x)[0] for name, f in (sound | faulty).items()}
    assert passing(weights[form], WEIGHT, GRADS[:3], backends=weights) == set(sound)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_whole_training_step_has_a_true_value_and_leaves_no_trace(options, scaled):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)
    optimizer = optim.AdamW(model.parameters(), **options)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def step(x, limit=0.1):
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=True)
        nn.utils.clip_grad_value_(model.parameters(), 0.02, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        return [p.detach() for p in model.parameters()]

    before = [p.clone() for p in step(x)]
    backends = {"same": step, "unclipped": lambda x: step(x, 100.0)}
    assert passing(step, x, backends=backends) == {"same"}
    assert all(map(torch.equal, before, model.parameters()))
    assert [type(beta) for beta in optimizer.param_groups[0]["betas"]] == [float, float]
    assert {state["step"].item() for state in optimizer.state.values()} == {1}


def test_a_scaler_skips_the_step_that_overflowed():
    def fn(weight, grad):
        parameter, scaler = nn.Parameter(weight.clone()), torch.amp.GradScaler("cpu", 8.0)
        scaler.scale((parameter * grad).sum()).backward()
        scaler.step(optim.AdamW([parameter], fused=True))
        scaler.update()
        return parameter.detach(), scaler.scale(torch.ones(()))

    weight, scale = accuracy.precise(fn, WEIGHT, GRADS[0] / 0)
    assert torch.equal(weight.rounded(), WEIGHT)
    assert scale.value == 4


def test_a_tensor_given_for_a_number_is_followed():
    def fn(x, y):
        factors = y[0, :1] / 3
        return x.add(y, alpha=factors[0]), *torch._foreach_addcmul([x], [y], [y], factors)

    x, y = WEIGHT.double(), GRADS[0].double()
    added, multiplied = accuracy.precise(fn, WEIGHT, GRADS[0])
    torch.testing.assert_close(added.value, x + y * y[0, 0] / 3, rtol=1e-12, atol=0)
    torch.testing.assert_close(multiplied.value, x + y * y * y[0, 0] / 3, rtol=1e-12, atol=0)


def test_the_functional_forms_are_judged_by_what_they_write():
    def in_place(beta1=0.9, **form):
        settings = {"beta1": beta1, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01, "eps": 1e-8}
        settings |= {"amsgrad": False, "maximize": False, **form}
        return lambda w, g, m, v, step: adamw([w], [g], [m], [v], [], [step], **settings)

    sound = {"plain": in_place(), "foreach": in_place(foreach=True), "fused": in_place(fused=True)}
    inputs = WEIGHT, GRADS[0], GRADS[1], GRADS[2] ** 2, torch.tensor(9.0)
    for fn in sound.values():
        assert passing(fn, *inputs, backends=sound | {"rounded": in_place(0.8984375)}) == set(sound)
