"""No elementwise operator is granted more than a stable way of computing it needs."""

import pytest
import torch
import torch.nn.functional as F

from accuracy import compare, internals, precise
from accuracy.budget import Budget
from accuracy.floats import ulp
from accuracy.floats.operator import ROUND
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.rules import all_rules
from accuracy.oracle.rules.table import RULES, aten
from benchmarks.specimens.parts import BF16, F32, F64

#: Every known way of computing these rounds a value whose error the function then magnifies, as
#: erfc does that of x/√2. They are granted what a rounding of their operands would do.
BACKWARD_STABLE = """
    addcmul addcdiv lerp logaddexp logaddexp2 gelu gelu_backward silu_backward mish mish_backward
    elu_backward softplus_backward special_ndtr special_log_ndtr special_erfcx lgamma digamma
    polygamma mvlgamma special_zeta igamma igammac special_airy_ai special_bessel_j0
    special_bessel_j1 special_bessel_y0 special_bessel_y1
""".split()
#: These need operands of another kind: conditions, degrees, shapes or complex results.
OTHERS = (
    "where masked_fill full complex polar frexp fake_quantize polynomial _prelu rrelu conj".split()
)
#: The deviation of a special function: four roundings, and a last one, at the top of a binade.
FEW_ULP = 4.0


def elementwise_functions():
    all_rules()
    found = {}
    for op, rule in RULES.items():
        name = op.__name__
        if op is ROUND or not rule.pointwise or any(word in name for word in OTHERS):
            continue
        if not isinstance(op, internals.OpOverloadPacket):
            found[name] = op, 1
            continue
        op = getattr(op, "Tensor" if "Tensor" in op.overloads() else "default", None)
        found[name] = on_tensors(op or getattr(aten, name).Tensor_Tensor)
    found["gelu_tanh"] = (lambda x: F.gelu(x, approximate="tanh")), 1
    found["mvlgamma"] = (lambda x: torch.mvlgamma(x.abs().clamp(min=1), 2)), 1
    found["clamp"] = torch.clamp, 3
    return found


def on_tensors(op):
    """The operator as a function of its tensors, with 1 for each number that it requires."""
    required = [p for p in internals.schema(op).arguments if not p.has_default_value()]
    is_tensor = [str(p.type) == "Tensor" for p in required]

    def fn(*tensors):
        remaining = iter(tensors)
        result = op(*(next(remaining) if wanted else 1 for wanted in is_tensor))
        return result[0] if isinstance(result, tuple) else result

    return fn, sum(is_tensor)


FUNCTIONS = elementwise_functions()


def operands(count, dtype):
    """Ordinary values, tiny ones, and those beside the points where formulas cancel."""
    generator = torch.Generator().manual_seed(0)
    small = torch.logspace(-15, -1, 15, dtype=F64)
    sizes = [small, *(point + side * small for point in (0.5, 1, 1.5) for side in (-1, 1))]
    sizes = torch.cat([*sizes, 12 * torch.rand(60, generator=generator, dtype=F64)])
    values = torch.cat([sizes, -sizes]).to(dtype)
    return [values[torch.randperm(len(values), generator=generator)] for _ in range(count)]


def sensitivity(fn, inputs):
    """The sum of |x·∂f/∂x| over the operands."""
    wide, total = [x.double() for x in inputs], 0
    true = precise(fn, *wide)
    for place in range(len(wide)):
        moved = precise(fn, *wide[:place], wide[place] * (1 - 2.0**-52), *wide[place + 1 :])
        total += ((moved.value - true.value) + (moved.residual - true.residual)).abs() * 2.0**53
    return total


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_budget_of_one_operator_is_that_of_a_stable_formula(name):
    fn, count = FUNCTIONS[name]
    for dtype in (F32, F64, BF16):
        inputs = operands(count, dtype)
        if dtype == BF16 and not runs(fn, inputs):
            continue
        deviation = Budget(record(fn, inputs, None)).deviation(0)
        if deviation is None:
            return
        true = precise(fn, *inputs).value
        unit = ulp(true, dtype)
        if name in BACKWARD_STABLE or name == "gelu_tanh":
            unit = unit + sensitivity(fn, inputs) * torch.finfo(F64 if dtype == F64 else F32).eps
        loose = (deviation > FEW_ULP * unit) & (true.abs() < torch.finfo(dtype).max)
        assert not loose.any(), (
            dtype,
            [x[loose][:3] for x in inputs],
            (deviation / unit)[loose][:3],
        )


def runs(fn, inputs):
    try:
        fn(*inputs)
    except RuntimeError:
        return False
    return True


NEAR = torch.linspace(1e-4, 1e-3, 50)


@pytest.mark.parametrize(
    ("fn", "naive", "inputs"),
    [
        (torch.logit, lambda p: (p / (1 - p)).log(), [0.5 + NEAR]),
        (F.tanhshrink, lambda x: x - x.tanh(), [100 * NEAR]),
        (torch.fmod, lambda a, b: a - b * (a / b).trunc(), [NEAR.exp(), NEAR]),
        (torch.remainder, lambda a, b: a - b * (a / b).floor(), [NEAR.exp(), NEAR]),
        (torch.lerp, lambda a, b, w: a + w * (b - a), [NEAR.exp(), NEAR, 1 - NEAR]),
        (aten.tanh_backward, lambda g, y: g * (1 - y * y), [NEAR, 1 - NEAR]),
        (aten.hardswish_backward, lambda g, x: g * (x / 3 + 0.5), [NEAR, NEAR - 1.5]),
    ],
)
def test_the_textbook_formula_fails_where_it_cancels(fn, naive, inputs):
    wide = naive(*(x.double() for x in inputs)).float()
    result = compare(fn, *inputs, backends={"naive": naive, "wide": wide})
    assert (result["naive"].verdict, result["wide"].verdict) == ("inaccurate", "accurate")
