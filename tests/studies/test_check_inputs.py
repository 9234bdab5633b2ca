"""Which values `check` gives to integers, masks and matrices, and what a pass needs."""

import functools
import math
import time

import pytest
import torch

from accuracy import assert_accurate, check


def rand(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def integers(low, high, *shape, dtype=torch.int64):
    return (low + rand(*shape) * (high - low)).floor().to(dtype)


def truncated(a, b):
    return torch.div(a, b, rounding_mode="trunc")


HIDDEN = {
    "fmod": (lambda a: a % 7, lambda a: a.fmod(7), [integers(0, 100, 64)]),
    "sorted": (lambda a: a % 2 == 1, lambda a: a.fmod(2) == 1, [torch.arange(0, 90, 3)]),
    "division": (torch.floor_divide, truncated, [integers(0, 99, 64), integers(1, 9, 64)]),
    "shift": (lambda a: a >> 3, lambda a: truncated(a, 8), [integers(0, 999, 64)]),
    "maximum": (torch.amax, lambda a: a.amax().clamp(min=0), [integers(0, 100, 64)]),
    "int8 read as uint8": (
        lambda w, scale: w * scale,
        lambda w, scale: w.view(torch.uint8) * scale,
        [integers(0, 127, 64, dtype=torch.int8), rand(64)],
    ),
    "uint8 that wraps": (
        lambda q: q.int() - 128,
        lambda q: (q - 128).int(),
        [integers(128, 256, 64, dtype=torch.uint8)],
    ),
    "saturation": (
        lambda a: (2 * a.int()).clamp(-128, 127).to(a.dtype),
        lambda a: a + a,
        [integers(0, 50, 64, dtype=torch.int8)],
    ),
    "padding": (
        lambda x, ids: x * (ids != 0),
        lambda x, _: x.clone(),
        [rand(64), integers(1, 99, 64)],
    ),
    "an index of -1": (
        lambda x, i: x[i.clamp(min=0)] * (i >= 0),
        lambda x, i: x[i],
        [rand(8), integers(0, 8, 12)],
    ),
    "two indices": (
        lambda x, i, j: x[i, j],
        lambda x, i, j: x.flatten()[i * len(x) + j],
        [rand(16, 16), integers(0, 16, 10), integers(0, 16, 10).flip(0)],
    ),
    "a table of codes": (
        lambda table, codes: table[codes >> 4 & 15],
        lambda table, codes: table[codes >> 4 & 15] * (torch.arange(len(codes)) < 64),
        [rand(16), integers(0, 256, 64)],
    ),
    "a mask of rows": (torch.mul, lambda x, _: x.clone(), [rand(8, 4), torch.ones(8, 1).bool()]),
    "a zero point of 0": (torch.sub, lambda x, _: x.clone(), [rand(8, 4), integers(0, 1, 8, 1)]),
}


@pytest.mark.parametrize(("fn", "kernel", "inputs"), HIDDEN.values(), ids=HIDDEN)
def test_it_finds_a_fault_that_the_examples_integers_hide(fn, kernel, inputs):
    assert_accurate(fn, *inputs, backend=kernel)
    (found,) = check(fn, *inputs, backend=kernel, seconds=120).failures
    expected, actual = fn(*found.inputs), kernel(*found.inputs)
    assert not torch.allclose(actual.double(), expected.double(), atol=0)


def lowest_seen(fn, *inputs, **options):
    """Of the last input, in a short check of `fn` against itself."""
    seen = []

    def kernel(*tensors):
        seen.append(int(tensors[-1].min()))
        return fn(*tensors)

    result = check(fn, *inputs, backend=kernel, seconds=1e-3, **options)
    assert result, result
    return min(seen)


NO_NUMBERS = {
    "index": lambda x, k: x[k],
    "length": lambda x, k: x * (torch.arange(x.shape[1]) < k[:, None]),
    "label": lambda x, k: x * (torch.arange(x.shape[1]) == k[:, None]),
    "count": lambda x, k: x / k[:, None].float(),
    "repeats": lambda x, k: x.repeat_interleave(k, 0),
    "slice": lambda x, k: x[: int(k[0])].sum() * k,
    "divisor": lambda x, k: 100 // k,
    "shift": lambda x, k: 1 << k,
    "exponent": lambda x, k: 0.9**k,
    "codes": lambda x, k: (k >> 1) & 3,
    "position": lambda x, k: (k[:, None] * x).cos(),
    "logarithm": lambda x, k: k.log(),
}


@pytest.mark.parametrize("fn", NO_NUMBERS.values(), ids=NO_NUMBERS)
def test_an_integer_that_is_no_plain_number_is_not_made_negative(fn):
    assert lowest_seen(fn, rand(9, 8), torch.tensor([3, 1, 7, 2, 2, 5, 1, 6, 4])) >= 0


def test_the_result_gives_an_integers_range_and_bounds_change_it():
    a, fn = torch.tensor([5, 0, 20, 9] * 8), lambda a: a % 7
    assert (lowest_seen(fn, a), lowest_seen(fn, a, bounds={0: (0, None)})) == (-20, 0)
    text = repr(check(fn, a, backend=lambda a: a.fmod(7)))
    assert "negative integers in input 0" in text
    assert "input 0 had integers from -20 to 20" in text


def stored_backwards(cache, new, places):
    for place, row in zip(places.flip(0), new.flip(0), strict=True):
        cache[place] = row
    return cache


SOUND = {
    "divisors of both signs": (
        torch.floor_divide,
        lambda a, b: truncated(a - a % b, b),
        [integers(0, 99, 64), torch.tensor([-2, 1, 2, -1] * 16)],
    ),
    "the ends of int64": (
        lambda a: a >> 3,
        lambda a: a // 8,
        [torch.tensor([2**63 - 1, -(2**63)])],
    ),
    "uint16": (
        lambda a: a.int() + 1,
        lambda a: 1 + a.int(),
        [integers(0, 999, 16).to(torch.uint16)],
    ),
    "a store": (
        lambda cache, new, places: cache.index_copy_(0, places, new),
        stored_backwards,
        [rand(32), rand(24), rand(32).argsort()[:24]],
    ),
    "a definite matrix": (
        torch.linalg.cholesky,
        lambda a: torch.linalg.cholesky(a.double(), upper=True).mT.float(),
        [rand(4, 4) @ rand(4, 4).T + torch.eye(4)],
    ),
}


@pytest.mark.parametrize(("fn", "kernel", "inputs"), SOUND.values(), ids=SOUND)
def test_an_input_keeps_what_makes_it_valid(fn, kernel, inputs):
    result = check(fn, *inputs, backend=kernel, seconds=1e-3)
    assert result, result
    assert result.passed > result.tried / 2


def relu_if(takes):
    def kernel(x):
        if not takes(x):
            raise ValueError("not for me")
        return x.clamp(min=0)

    return kernel


@pytest.mark.parametrize(
    "takes", [lambda x: torch.equal(x, rand(16)), lambda x: len(x) == 16 and x.min() >= 0]
)
def test_a_kernel_that_refuses_nearly_everything_does_not_pass(takes):
    result = check(torch.relu, rand(16), backend=relu_if(takes), seconds=600)
    assert not result.failures
    (objection,) = result.objections()
    assert objection.startswith("too little was judged")
    assert objection.endswith("not for me")


@pytest.mark.parametrize("takes", [lambda x: len(x) == 16, lambda x: x.min() >= 0])
def test_a_pass_counts_only_the_cases_that_it_judged(takes):
    result = check(torch.relu, rand(16), backend=relu_if(takes), seconds=1e-3)
    passed = sum(row.verdict == "ok" for row in result.rows)
    assert 0 < passed <= result.tried - len(result.unsupported) < result.tried
    assert repr(result).startswith(f"the backend passes {passed} cases of {result.tried} tried")


@pytest.mark.parametrize("seconds", [2, 20])
def test_a_case_that_would_not_fit_in_the_time_is_not_started(monkeypatch, seconds):
    """On a clock that only the kernel moves, with the square of its length."""
    costs = []

    def kernel(x):
        costs.append(0.01 + (len(x) / 100) ** 2)
        return x.clamp(min=0)

    monkeypatch.setattr(time, "monotonic", lambda: math.fsum(costs))
    result = check(torch.relu, rand(16), backend=kernel, seconds=seconds)
    assert result, result
    assert seconds / 2 < sum(costs[1:]) <= seconds
    assert "the time ran out before the search was over" in result.notes


def test_an_online_softmax_that_cannot_start_on_a_masked_block_is_seen():
    def online(x, start):
        top, total = x.new_full((len(x),), start), x.new_zeros(len(x))
        for block in x.split(16, -1):
            new = top.maximum(block.amax(-1))
            total, top = total * (top - new).exp() + (block - new[:, None]).exp().sum(-1), new
        return (x - top[:, None]).exp() / total[:, None]

    x, options = rand(4, 64), {"pin": {"scores": "all"}, "seconds": 600}
    for start, is_faulty in ((-torch.inf, True), (torch.finfo().min, False)):
        kernel = functools.partial(online, start=start)
        found = check(lambda scores: scores.softmax(-1), x, backend=kernel, **options)
        assert any("start with -inf" in each.case for each in found.extremes) == is_faulty
        assert not any("dimension" in row.case for row in found.rows)


def test_a_kernel_that_keeps_a_square_gets_no_length_that_would_fill_the_memory(monkeypatch):
    """It builds the square only when the longest side grows, and at first quickly."""
    sides = [0]

    def kernel(x):
        sides.append(max(sides[-1], *x.shape))
        return x.clamp(min=0)

    monkeypatch.setattr(time, "monotonic", lambda: sides[-1] ** 2 * 2e-9)
    assert check(torch.relu, rand(4, 4), backend=kernel)
    assert 4000 < sides[-1] < 2**14
