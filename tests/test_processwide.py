"""Flushing subnormals changes no true value or measure, and threads leave no setting changed."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import mpmath
import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import accuracy
from accuracy import metrics


@pytest.fixture
def flushing():
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


def floats(*bits):
    return torch.tensor(bits, dtype=torch.int32).view(torch.float32)


@pytest.mark.usefixtures("flushing")
def test_flushing_reaches_the_kernel_and_nothing_else():
    x = torch.full([8], 2.0**-70)
    result = accuracy.compare(torch.square, x, backends={"k": torch.square})
    assert result.precise.rounded().view(torch.int32)[0] == 2**9
    assert (result["k"].output.view(torch.int32)[0], result["k"].max_ulp) == (0, 2**9)
    assert metrics.ulp_error(floats(7), floats(4)).item() == 3
    assert metrics.summarize(floats(7), floats(4)).max_ulp == 3
    assert not x.square().view(torch.int32).any()


def test_torchs_other_threads_stop_flushing_and_start_again():
    program = """
import math, torch
torch.set_flush_denormal(True)
torch.set_num_threads(2)
x = torch.full([2**17], 512, dtype=torch.int32).view(torch.float32)
flushed = lambda: int(((x * 1).view(torch.int32) == 0).sum())
assert flushed() == len(x)
import accuracy
for main_flushes in (True, False):
    torch.set_flush_denormal(main_flushes)
    before = flushed()
    found = accuracy.precise(lambda x: x.log2().flip(0), x)
    assert found.status == "bounded" and ((found.value + 140).abs() < 1e-9).all()
    assert flushed() == before > 0
assert accuracy.oracle.truth.draft._SMALLEST == math.ulp(0.0) > 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("backends", [[], ["decomp"]])
def test_calls_that_overlap_leave_the_compiler_working(backends):
    graphs, (first_in, second_in, first_out) = [], (threading.Event() for _ in range(3))
    compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    filters = list(warnings.filters)

    def call(arrived, awaited):
        def fn(x):
            arrived.set()
            assert awaited.wait(60)
            return x.sigmoid()

        return accuracy.compare(fn, torch.ones(2), backends=backends).ok

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, first_in, second_in)
        first_in.wait(60)
        second = pool.submit(call, second_in, first_out)
        assert first.result()
        compiled(torch.ones(2, dtype=torch.int8))  # while the second is recording
        during = len(graphs)
        first_out.set()
        assert second.result()
    compiled(torch.ones(2))
    assert (during, len(graphs), is_in_torch_dispatch_mode()) == (1, 2, False)
    assert warnings.filters[0] == filters[0]
    torch.compiler.reset()


def test_threads_share_mpmath_without_changing_its_precision():
    def formula(x):
        before = mpmath.mp.prec
        threading.Event().wait(0.001)  # lets the other thread run
        assert mpmath.mp.prec == before
        return mpmath.exp(x)

    def call(x):
        return accuracy.precise(torch.exp, torch.full([8], x), oracle=formula).status

    before = mpmath.mp.prec
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(call, [1.0, 1e-20])) == {"estimated"}
    assert mpmath.mp.prec == before
