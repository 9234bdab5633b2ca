"""What must hold for every kernel of the benchmark."""

import itertools
import warnings

import pytest
import torch

from accuracy import assert_accurate, precise
from accuracy.analysis import assertion
from accuracy.oracle.program import substitute, tensors_of
from benchmarks.specimens import KERNELS
from benchmarks.specimens.parts import F32, F64

SOUND = [kernel for kernel in KERNELS if not kernel.cause]
#: A quantizer's casts are its meaning, so an upcast makes it another function.
UNQUANTIZED = [kernel for kernel in KERNELS if kernel.kind != "quantized"]


@pytest.fixture(autouse=True)
def without_explanations(monkeypatch):
    """The search for causes takes most of the time, and changes no outcome."""
    monkeypatch.setattr(assertion, "describe_failure", lambda trial, label: "")


def is_accepted(fn, inputs, backend, numerics=None):
    try:
        with warnings.catch_warnings(action="ignore"):
            assert_accurate(fn, *inputs, backend=backend, numerics=numerics)
    except AssertionError:
        return False
    return True


def with_a_fault(output, generator):
    """Up to eight elements in a row, the first of them large, are lost, negated or doubled."""
    flat = (output.float() if output.dtype == torch.float8_e4m3fn else output).flatten().clone()
    sizes = flat.to(torch.complex128).abs().nan_to_num(0, 0)
    if not sizes.any():
        return None
    large = (sizes >= sizes[sizes > 0].median()).nonzero()[:, 0]
    start, length, kind = (
        int(torch.randint(count, (), generator=generator)) for count in (len(large), 8, 3)
    )
    run = flat[large[start] :][: length + 1]
    run.copy_(run * (0 if flat.dtype == torch.bool else (0, -1, 2)[kind]))
    return flat.view(output.shape).to(output.dtype)


@pytest.mark.parametrize("seed", range(len(SOUND)), ids=[kernel.name for kernel in SOUND])
def test_a_gross_local_fault_never_passes(seed):
    kernel = SOUND[seed]
    inputs = kernel.inputs(seed)
    true = precise(kernel.fn, *inputs)
    first, *others = (x.rounded() for x in (true if isinstance(true, tuple) else [true]))
    output = with_a_fault(first, torch.Generator().manual_seed(seed))
    if output is None:
        pytest.skip("the true values are all zero or infinite")
    assert not is_accepted(kernel.fn, inputs, (output, *others) if others else output)


def passes(kernel, upcast=None):
    inputs = kernel.inputs(0)
    dtypes = [x.dtype for x in tensors_of(kernel.fn(*inputs))]

    def widened(x):
        return x.to(upcast) if x.is_floating_point() and x.itemsize < upcast.itemsize else x

    def reference(*inputs):
        result, back = kernel.fn(*substitute(inputs, torch.Tensor, widened)), iter(dtypes)
        return substitute(result, torch.Tensor, lambda x: x.to(next(back)))

    return is_accepted(reference if upcast else kernel.fn, inputs, kernel.kernel, kernel.numerics)


def test_an_upcast_to_float64_rejects_no_sound_kernel():
    sound = [kernel for kernel in UNQUANTIZED if not kernel.cause and kernel.dtype != F64]
    assert [kernel.name for kernel in sound if not passes(kernel, F64)] == []


def test_an_upcast_to_float32_rejects_only_sound_kernels_that_work_in_half_precision():
    halves = [kernel for kernel in UNQUANTIZED if not kernel.cause and kernel.dtype.itemsize == 2]
    assert {kernel.name.partition(" [")[0] for kernel in halves if not passes(kernel, F32)} == {
        "a rounded third",
        "argmax of a product",
        "centred values, summed",
        "round of a product",
        "sigmoid's gradient, unfused",
        "unfused chain, reordered",
    }


def test_an_upcast_lets_hardly_a_faulty_kernel_through():
    faulty = [kernel for kernel in UNQUANTIZED if kernel.cause and kernel.dtype != F64]
    lost = {
        kernel
        for kernel, upcast in itertools.product(faulty, (F32, F64))
        if upcast != kernel.dtype and passes(kernel, upcast) and not passes(kernel)
    }
    assert len(lost) <= 0.02 * len(faulty), [kernel.name for kernel in lost]
