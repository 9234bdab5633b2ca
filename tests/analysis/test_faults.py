"""The benchmark's kernels on one seed. benchmarks/faults.py scores them all on five."""

import itertools

import pytest

from accuracy import compare
from benchmarks.faults import HIDDEN, first_causes
from benchmarks.specimens import KERNELS, by_cause
from benchmarks.specimens.parts import opaque

# The tests of the causes run `by_cause`.
MAIN = [kernel for kernel in KERNELS if kernel.kind == "main" and kernel not in by_cause.KERNELS]
GROUPS = [list(group) for _, group in itertools.groupby(MAIN, lambda kernel: kernel.kernel)]
# One dtype of each kernel, taken in turn, and the hard kernels that are sound.
CHOSEN = [group[place % len(group)] for place, group in enumerate(GROUPS)]
CHOSEN += [kernel for kernel in KERNELS if kernel.kind == "hard" and not kernel.cause]
QUANTIZED = [kernel for kernel in KERNELS if kernel.kind == "quantized"]
CHOSEN += [kernel for kernel in QUANTIZED if not kernel.cause]


def test_no_two_kernels_share_a_name():
    assert len({kernel.name for kernel in KERNELS}) == len(KERNELS)


@pytest.mark.parametrize("kernel", CHOSEN, ids=lambda kernel: kernel.name)
def test_a_kernel_is_ok_only_if_it_is_sound(kernel):
    it = compare(
        kernel.fn, *kernel.inputs(0), backends={"it": kernel.kernel}, numerics=kernel.numerics
    )["it"]
    assert it.verdict in (
        ("inaccurate", "wrong") if kernel.cause else ("accurate", "within_budget")
    )


def test_with_the_steps_hidden_the_first_cause_is_nearly_always_right():
    faulty = [kernel for kernel in KERNELS if kernel.cause and kernel.kind == "main"]
    once = {kernel.name.partition(" [")[0]: kernel for kernel in faulty}.values()
    found = {kernel: first_causes(kernel, 0, [HIDDEN])[HIDDEN] for kernel in once}
    assert [kernel.name for kernel, name in found.items() if name not in (None, kernel.cause)] == []
    assert sum(name == kernel.cause for kernel, name in found.items()) >= 0.92 * len(found)


@pytest.mark.parametrize("kernel", [k for k in QUANTIZED if k.cause], ids=lambda k: k.name)
def test_a_faulty_quantizer_is_rejected_and_its_fault_named(kernel):
    it = compare(kernel.fn, *kernel.inputs(0), backends={"it": opaque(kernel.kernel)})["it"]
    assert it.verdict in ("inaccurate", "wrong")
    assert [cause.name for cause in it.causes] == [kernel.cause]
