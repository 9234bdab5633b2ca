import itertools
import math

import pytest
import torch

from accuracy.floats import FORMATS
from accuracy.floats.dtypes import is_finite, is_wider, narrows

SMALL = [fmt.dtype for fmt in FORMATS if fmt.bits <= 16]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]


def finite_values(dtype):
    codes = torch.arange(256**dtype.itemsize).to(getattr(torch, f"int{8 * dtype.itemsize}"))
    return set(filter(math.isfinite, codes.view(dtype).double().tolist()))


def test_wider_and_narrower_agree_with_the_sets_of_values():
    values = {dtype: finite_values(dtype) for dtype in SMALL}
    for a, b in itertools.product(SMALL, repeat=2):
        assert is_wider(a, b) == (values[a] > values[b]), (a, b)
        assert narrows(a, b) == (not values[a] <= values[b]), (a, b)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [*(fmt.dtype for fmt in FORMATS), *COMPLEX], ids=str)
def test_a_nan_is_found_in_every_dtype(dtype):
    x = torch.ones(100)
    assert is_finite(x.to(dtype))
    assert is_finite(x[:0].to(dtype))
    x[37] = math.nan
    assert not is_finite(x.to(dtype))


def test_an_infinity_is_found_in_either_part_and_in_any_layout():
    assert not is_finite(torch.tensor([1, complex(0, math.inf)]).conj())
    assert not is_finite(torch.tensor([0, -math.inf]).to_sparse())
    assert not is_finite(torch.tensor([1, math.inf]).to(torch.float8_e5m2))
    assert is_finite(torch.tensor([True]))
