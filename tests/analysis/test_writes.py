"""What fn writes to its arguments is judged like what it returns."""

import subprocess
import sys

import mpmath
import pytest
import torch

import accuracy
from accuracy import assert_accurate, compare

X, R = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))


def norm(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def add_and_norm(x, residual):
    return norm(residual.add_(x))


def verdict(fn, *inputs, backend, **options):
    found = compare(fn, *inputs, backends={"k": backend}, **options)["k"].verdict
    return "wrong" if found == "inaccurate" else found


def test_a_missing_write_is_named():
    before = R.clone()
    assert_accurate(add_and_norm, X, R, backend=lambda x, r: norm(r.copy_(x + r)))
    with pytest.raises(AssertionError, match=": output written to input 1"):
        assert_accurate(add_and_norm, X, R, backend=lambda x, r: norm(x + r))
    assert torch.equal(R, before)


def test_the_results_keep_the_structure_that_fn_returns(tmp_path):
    result = compare(add_and_norm, X, kwargs={"residual": R}, backends=[])
    eager = result["eager"]
    assert (result.precise.shape, eager.output.shape) == (X.shape, X.shape)
    assert [part.path for part in eager.outputs] == ["returned", "written to input residual"]
    assert torch.equal(eager.outputs[1].precise.value, X.double() + R.double())
    accuracy.save(result, tmp_path / "result.accuracy")
    assert torch.equal(accuracy.load(tmp_path / "result.accuracy")["eager"].parts[1].output, X + R)


def append(cache, x):
    cache[:, 2:6] = x / 3


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (append, "accurate"),
        (lambda cache, x: cache[:, 2:6].copy_(x / 3), "accurate"),
        (lambda cache, x: cache.numpy()[:, 2:6].__setitem__(..., x.numpy() / 3), "accurate"),
        (lambda cache, x: append(cache[:, 1:], x), "wrong"),
        (lambda cache, x: append(cache.zero_(), x), "wrong"),
        (lambda cache, x: cache.slice_scatter(x / 3, 1, 2, 6), "wrong"),
        (R.slice_scatter(X[:, :4] / 3, 1, 2, 6), "accurate"),
        (R, "wrong"),
    ],
)
def test_a_function_may_only_write(kernel, expected):
    assert verdict(append, R, X[:, :4], backend=kernel) == expected


def test_the_true_value_of_a_function_that_only_writes_is_its_write():
    assert torch.equal(accuracy.precise(append, R, X[:, :4]).value[:, 6:], R[:, 6:].double())


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (lambda x: x.add_(x), "accurate"),
        (lambda x: [x.add_(x), None][1], "accurate"),
        (lambda x: x * 2, "wrong"),
        (lambda x: x.mul_(2).neg(), "wrong"),
        (X * 2, "accurate"),
    ],
)
def test_what_is_written_and_returned_need_only_be_written(kernel, expected):
    assert verdict(lambda x: x.mul_(2), X, backend=kernel) == expected


def test_a_finished_output_passes_only_with_the_writes():
    out = norm(X + R)
    assert verdict(add_and_norm, X, R, backend=out) == "undecided"
    assert verdict(add_and_norm, X, R, backend=-out) == "wrong"
    assert verdict(add_and_norm, X, R, backend=(out, R)) == "wrong"
    assert_accurate(add_and_norm, X, R, backend=(out, X + R))


class Cache:
    def __init__(self):
        self.keys, self.past = R.clone(), [R.clone()]


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, x: cache.keys.add_(x),
        lambda cache, x: setattr(cache, "keys", cache.keys + x),
        lambda cache, x: cache.past.append(x * 3),
    ],
)
def test_a_write_inside_an_object_is_judged_and_undone(write):
    def step(x, cache, scale=1):
        write(cache, x * scale)
        return x.exp()

    cache = Cache()
    assert_accurate(step, X, cache, backend=step)
    assert verdict(step, X, cache, backend=lambda x, cache: step(x, cache, 2)) == "wrong"
    assert verdict(step, X, cache, backend=lambda x, cache: x.exp()) == "wrong"
    assert (torch.equal(cache.keys, R), len(cache.past)) == (True, 1)


def test_of_two_inputs_in_one_tensor_only_the_written_one_is_an_output():
    eager = compare(lambda q, k: q.mul_(k).sum(), *X.T.unbind(1)[:2], backends=[])["eager"]
    assert [part.path for part in eager.parts] == ["returned", "written to input 0"]


@pytest.mark.parametrize("backend", ["refs", "decomp", "jit", "export"])
def test_a_named_backend_writes_too(backend):
    result = compare(add_and_norm, X, kwargs={"residual": R}, backends=[backend])[backend]
    assert result.ok
    assert torch.equal(result.parts[1].output, X + R)


def test_every_oracle_and_study_takes_a_function_that_writes():
    for oracle in ("float64", mpmath.exp):
        assert compare(torch.exp_, X[0], oracle=oracle, backends=[]).ok
    assert accuracy.stress(add_and_norm, X, R, cases="as given", backends=[]).ok
    assert accuracy.explain(add_and_norm, X, R, backend=add_and_norm).steps


def forgetful(x, residual):
    return x + residual


def test_a_script_shows_the_missing_write():
    script = accuracy.shrink(lambda x, r: r.add_(x) * 1, X, R, backend=forgetful).script
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the fault is still there" in ran.stderr
