"""Views and writes become ordinary moves, which can be cut into tiles."""

import random

import pytest
import torch

from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.views import View, are_apart, route


def some_view(x, rng):
    for _ in range(rng.randrange(4)):
        dim = rng.randrange(x.ndim)
        size, kind = x.shape[dim], rng.randrange(5)
        if kind == 0:
            x = x.movedim(dim, 0)
        elif kind == 1 and size % 2 == 0:
            x = x.unflatten(dim, (2, -1) if rng.random() < 0.5 else (-1, 2))
        elif kind == 2 and x.is_contiguous():
            x = x.view(-1)
        elif kind == 3 and x.ndim > 1:
            x = x.select(dim, rng.randrange(size))
        else:
            start = rng.randrange(size)
            x = torch.ops.aten.slice(x, dim, start, rng.randint(start + 1, size), rng.randint(1, 3))
    return x


def test_a_route_leads_to_its_view_and_views_that_are_apart_share_nothing():
    rng, labels = random.Random(0), torch.arange(4 * 6 * 8).view(4, 6, 8)
    routes = apart = 0
    for _ in range(2000):
        whole, other = some_view(labels, rng), some_view(labels, rng)
        for part in (some_view(whole, rng), other):
            if (moves := route(View.of(whole), View.of(part))) is not None:
                found, routes = whole, routes + 1
                for move in moves:
                    found = move.op(found, *move.args)
                assert torch.equal(found, part)
        if are_apart(View.of(whole), View.of(other)):
            apart += 1
            assert not torch.isin(whole.contiguous(), other.contiguous()).any()
    assert routes > 2500
    assert apart > 150


@pytest.mark.parametrize("seed", range(40))
def test_any_writes_and_reads_are_replayed(seed):
    def fn(x):
        rng, y = random.Random(seed), x * 2
        views = [some_view(y, rng) for _ in range(5)]
        for view in views[:3]:
            view.mul_(3).add_(view.sum())
        return [view + 1 for view in (y, *views)]

    x = torch.arange(4.0 * 6 * 8).view(4, 6, 8)
    program = record(fn, [x])
    assert not program.undefined
    assert all(map(torch.equal, program.replay([x + 1]), fn(x + 1)))


def rotate(x):
    even, odd = x[..., ::2], x[..., 1::2]
    first, second = even - odd, even + odd
    even.copy_(first)
    odd.copy_(second)
    return x


def fill_heads(x):
    out = torch.empty(4, 6, 8)
    for head in range(2):
        out.view(4, 6, 2, 4).transpose(1, 2)[:, head] = x[..., :4] * head
    return out


def differentiate_through_a_write(x):
    x = x.detach().requires_grad_()
    y = x * 2
    y[:, 2:4].mul_(x[:, :2])
    y.transpose(0, 1)[0].sin_()
    return torch.autograd.grad((y * y).sum(), x)[0]


CACHE = torch.ones(4, 10, 8)


def fill_a_captured_cache(x):
    CACHE[:, 2:8] = x
    return CACHE.sum(1)


@pytest.mark.parametrize(
    "fn", [rotate, fill_heads, differentiate_through_a_write, fill_a_captured_cache]
)
def test_ordinary_writes_need_no_index_table(fn):
    x = torch.linspace(0, 1, 4 * 6 * 8).view(4, 6, 8)
    program = record(fn, [x])
    assert "aten.slice_scatter" in {step.name for step in program.steps}
    assert not any(ref.is_discrete for ref in program.leaves)
    assert torch.equal(program.replay([x + 1])[0], record(fn, [x + 1]).replay()[0])


def test_inputs_packed_in_one_tensor_stay_apart():
    program = record(lambda q, k: q.mul_(2) + k, torch.ones(4, 2, 8).unbind(1))
    assert [step.name for step in program.steps] == ["aten.mul", "aten.add"]
