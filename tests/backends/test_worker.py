"""A crash or a hang in a runtime costs one row."""

import os
import signal
import time

import psutil
import pytest
import torch

import accuracy
from accuracy.backends.prepared import Failed
from accuracy.backends.worker import Remote, own_worker


def measure(kernel, **options):
    accuracy.register_backend("isolated", lambda fn, inputs: kernel, isolate=True, **options)
    return accuracy.compare(torch.exp, torch.ones(3).bfloat16(), backends=["isolated"])["isolated"]


def test_a_segfault_is_an_error_and_earlier_backends_are_loaded_again():
    earlier = Remote(lambda: lambda x: x + 1)

    def crash(x):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("entering the kernel", flush=True)
        signal.raise_signal(signal.SIGSEGV)

    found = measure(crash)
    assert found.verdict == "error"
    assert found.reason.endswith("crashed with SIGSEGV; it last wrote: entering the kernel")
    assert earlier(1) == 2


def test_a_hang_is_an_error_and_the_next_backend_runs():
    found = measure(lambda x: time.sleep(600), timeout=3)
    assert (found.verdict, found.reason) == ("error", "timed out after 3 s")
    assert measure(lambda x: x.exp()).ok


def test_a_failure_carries_only_what_its_own_call_wrote():
    def chatty(text):
        print(text, flush=True)
        raise ValueError("bad tile")

    remote = Remote(lambda: chatty)
    for text in ("a long first message", "second"):
        with pytest.raises(Failed, match="ValueError: bad tile") as caught:
            remote(text)
        assert caught.value.log == text


def test_a_layout_reaches_the_worker_as_it_is():
    assert Remote(lambda: lambda x: x.stride())(torch.ones(4, 6)[:, ::2]) == (6, 2)


def test_a_worker_of_its_own_leaves_the_usual_one_as_it_was():
    def patch():
        torch.exp = None
        return os.getpid

    usual = Remote(lambda: lambda: torch.exp is not None)
    with own_worker():
        pid = Remote(patch)()
    assert usual()
    assert not psutil.pid_exists(pid)


def test_endless_printing_does_not_fill_the_disk():
    def chatter():
        for _ in range(16):
            os.write(2, bytes(2**20))
            time.sleep(0.05)
        return os.fstat(2).st_size

    assert Remote(lambda: chatter)() < 12 * 2**20


def test_a_spoilt_gpu_ends_the_worker():
    def stray_access():
        def fail():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
        fail()

    with pytest.raises(Failed, match=r"the worker process lost its GPU: .* illegal memory"):
        Remote(lambda: stray_access)()
    assert not Remote(lambda: lambda: torch.cuda.is_initialized())()
