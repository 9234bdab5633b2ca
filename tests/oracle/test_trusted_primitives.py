"""The error bounds that float64 intervals assume of torch, checked against Arb."""

import pytest
import torch
from flint import arb

from accuracy.floats import ulp
from accuracy.oracle.enclosures import functions, numbers
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.interval import TINY

TRUSTED = [
    x for x in vars(functions).values() if isinstance(x, Function) and x.ulps and not x.rational
]


def arguments(count):
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(6, count, dtype=torch.float64, generator=generator) * 2 - 1
    near_one = 1 + uniform[3].sign() * 2 ** (-52 * uniform[3].abs())
    return torch.cat(
        [
            uniform[0],
            uniform[1] * 30,
            uniform[2] * 750,
            near_one,
            -near_one,
            uniform[4] * 2 ** (1023 * uniform[5]),
        ]
    )


def worst_error(function, columns, results):
    gaps, worst = ulp(results, torch.float64).tolist(), 0.0
    with numbers.working_precision(160):
        for *row, result, gap in zip(
            *(x.tolist() for x in columns), results.tolist(), gaps, strict=True
        ):
            if TINY < abs(result) < 1e308 and abs(row[0]) <= function.reach:
                worst = max(worst, float(abs(function.arb(*map(arb, row)) - result).upper()) / gap)
    return worst


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("function", TRUSTED, ids=lambda function: function.name)
def test_torch_stays_within_the_assumed_bound(function, device):
    x = arguments(1000)
    columns = [x.abs(), x.flip(0).clamp(-300, 300)] if function is functions.POW else [x]
    vectorised = function.float64(*(column.to(device) for column in columns))
    # Strided inputs take the scalar loops, which use another library.
    strided = function.float64(*(column.to(device).repeat_interleave(2)[::2] for column in columns))
    for results in (vectorised, strided):
        assert 0 < worst_error(function, columns, results.cpu()) <= function.ulps


def test_the_check_catches_a_kernel_that_is_off_by_a_few_ulp():
    x = arguments(10)
    assert worst_error(functions.EXP, [x], x.exp() * (1 + 2**-49)) > functions.EXP.ulps
