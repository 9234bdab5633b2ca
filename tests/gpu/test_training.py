"""Optimizers, `watch` and `flex_attention` on a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import optim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import accuracy
from tests.oracle.rules.test_optimizers import GRADS, WEIGHT, forms, passing, stepping
from tests.studies.test_watch import bad_backward, found, network, planted, train, watched

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("form", ["plain", "foreach", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_forms_of_adamw_pass_against_each_other(form, dtype):
    sound = forms(optim.AdamW) | {
        "plain": stepping(optim.AdamW, foreach=False),
        "capturable": stepping(optim.AdamW, capturable=True),
    }
    faulty = {"coupled": stepping(optim.Adam, weight_decay=0.1, fused=True)}
    if dtype == torch.float32:
        faulty["beta"] = stepping(optim.AdamW, betas=(0.8984375, 0.999), fused=True)
    inputs = (x.to("cuda", dtype) for x in (WEIGHT, GRADS[:3]))
    assert passing(sound[form], *inputs, backends=sound | faulty) == set(sound)


def scaled(scale=2.0**16):
    return {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cuda", scale)}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [2.0**16, 2.0**24])
def test_a_healthy_scaled_run_has_no_hazard_and_keeps_every_bit(fused, scale):
    def run(watching):
        model = network().cuda()
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        with accuracy.watch(model, optimizer) if watching else contextlib.nullcontext() as w:
            train(model, optimizer, 12, **scaled(scale))
        return w, [*model.parameters(), torch.cuda.get_rng_state()]

    (w, seen), (_, unseen) = run(True), run(False)
    assert (w.hazards, w.ok, w.steps) == ([], True, 12)
    assert all(map(torch.equal, seen, unseen))


@pytest.mark.parametrize(
    ("fault", "name", "step"),
    [
        (torch.sqrt, "nonfinite", 2),
        (bad_backward, "nonfinite", 2),
        (lambda x: x + 4e4, "near_overflow", 2),
        (lambda x: x * 1e-6, "underflow", 2),
        (lambda x: x * 1e-12, "underflow", 3),  # zeros are looked into on the next call
    ],
)
def test_a_planted_hazard_is_found_under_autocast(fault, name, step):
    assert (name, "2.plant", step) in found(watched(planted(fault).cuda(), steps=8, **scaled()))


def test_lost_updates_are_found():
    assert ("lost_update", "1.norm.weight", 0) in found(watched(network().cuda().bfloat16()))


@pytest.mark.parametrize("gradients", [False, True])
def test_compiled_flex_attention_is_judged_against_its_mathematics(gradients):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device="cuda")

    def capped(score, b, h, i, j):
        return 2 * torch.tanh(score / 2)

    def with_kernel(kernel):
        def fn(q, k, v, upstream):
            leaves = [x.detach().requires_grad_(gradients) for x in (q, k, v)]
            out = kernel(*leaves)
            return (out, *torch.autograd.grad(out, leaves, upstream)) if gradients else out

        return fn

    compiled = torch.compile(flex_attention, dynamic=False)
    backends = {
        "compiled": with_kernel(lambda *x: compiled(*x, capped, mask)),
        "uncapped": with_kernel(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)),
    }
    torch.manual_seed(0)
    inputs = torch.randn(4, 1, 2, 256, 64, device="cuda", dtype=torch.bfloat16)
    fn = with_kernel(lambda *x: flex_attention(*x, capped, mask))
    assert passing(fn, *inputs, backends=backends) == {"compiled"}
