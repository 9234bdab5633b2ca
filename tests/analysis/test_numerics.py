"""Declared numerics: what each field allows, what it does not, and what a failure needs."""

import contextlib
import json
import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import accuracy
from accuracy import AccuracyError, Numerics, assert_accurate, compare, floats
from accuracy.cli import main
from accuracy.floats.tensor_cores import HOPPER
from benchmarks.specimens.parts import opaque, stepwise_product

E4M3 = torch.float8_e4m3fn


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


A, B = normal(48, 256), normal(256, 40, seed=1)


def judged(fn, kernel, *inputs, **options):
    return compare(fn, *inputs, backends={"it": opaque(kernel)}, **options)["it"]


def tf32(x, mode="toward_zero"):
    return floats.round(x, "tf32", mode).float()


def tf32_product(a, b):
    return tf32(a) @ tf32(b)


def tf32_attention(q, k, v):
    return tf32_product((tf32_product(q, k.mT) / math.sqrt(q.shape[-1])).softmax(-1), v)


def fast_exp(x):
    return torch.exp2(x * math.log2(math.e))


def flushing(x):
    y = x * 2.0**-120
    return y * (y.abs() >= 2.0**-126)


def half_sums(a, b):
    return stepwise_product(a, b, 16, lambda total: total.half().float())


def on_hopper(unit):
    return lambda a, b: HOPPER[unit].product(a, b)


def widened(a, b):
    return a.float() @ b.float()


TF32 = Numerics(operands="tf32")
SHORTCUTS = {
    "tf32 truncated": (torch.mm, tf32_product, (A, B), TF32),
    "tf32 positive": (torch.mm, tf32_product, (A.abs(), B.abs()), TF32),
    "tf32 rounded": (torch.mm, lambda a, b: tf32(a, "nearest") @ tf32(b, "nearest"), (A, B), TF32),
    "tf32 convolution": (
        F.conv2d,
        lambda x, w: F.conv2d(tf32(x), tf32(w)),
        (normal(2, 8, 12, 12), normal(6, 8, 3, 3, seed=1)),
        TF32,
    ),
    "tf32 attention": (
        F.scaled_dot_product_attention,
        tf32_attention,
        tuple(normal(2, 2, 64, 32, seed=seed) for seed in range(3)),
        TF32,
    ),
    "bfloat16 operands": (
        torch.mm,
        lambda a, b: widened(a.bfloat16(), b.bfloat16()),
        (A, B),
        Numerics(operands="bfloat16"),
    ),
    "exp by exp2": (torch.exp, fast_exp, (20 * A,), Numerics(functions="fast")),
    "flushing": (lambda x: x * 2.0**-120, flushing, (A,), Numerics(subnormals="flush")),
    "float16 sums": (torch.mm, half_sums, (A, B), Numerics(accumulator="float16")),
    "a run in float16": (
        lambda a, b: F.gelu(a @ b),
        lambda a, b: F.gelu(a.half() @ b.half()),
        (A, B),
        Numerics(intermediates="float16"),
    ),
    "float8 tensor cores": (
        widened,
        on_hopper("float8"),
        (normal(16, 1024).to(E4M3), normal(1024, 16, seed=1).to(E4M3)),
        Numerics(accumulator="hopper"),
    ),
    "fast accumulation": (
        widened,
        on_hopper("float8-fast"),
        (normal(16, 8192).to(E4M3), normal(8192, 16, seed=1).to(E4M3)),
        Numerics(accumulator="hopper-fast"),
    ),
}


@pytest.mark.parametrize(("fn", "kernel", "inputs", "needed"), SHORTCUTS.values(), ids=SHORTCUTS)
def test_a_shortcut_fails_until_it_is_declared(fn, kernel, inputs, needed):
    plain = judged(fn, kernel, *inputs)
    assert (plain.ok, plain.numerics, plain.needs) == (False, Numerics(), needed)
    declared = judged(fn, kernel, *inputs, numerics=needed)
    assert (declared.ok, declared.numerics, declared.needs) == (True, needed, None)
    assert torch.equal(declared.precise.value, plain.precise.value)


@pytest.mark.parametrize(("fn", "kernel", "inputs", "needed"), SHORTCUTS.values(), ids=SHORTCUTS)
def test_a_declaration_still_rejects_a_fault(fn, kernel, inputs, needed):
    faulty = judged(fn, lambda *xs: kernel(*xs) * 1.1, *inputs, numerics=needed)
    assert (faulty.ok, faulty.needs) == (False, None)


def test_tf32_does_not_allow_bfloat16():
    fn, kernel, inputs, _ = SHORTCUTS["bfloat16 operands"]
    assert not judged(fn, kernel, *inputs, numerics="tf32").ok


@pytest.mark.parametrize("name", ["mxfp8", "int8_row"])
def test_a_product_may_round_its_operands_to_a_block_format(name):
    def kernel(a, b, name=name):
        return floats.quantize(a, name).dequantize() @ floats.quantize(b, name, 0).dequantize()

    assert not judged(torch.mm, kernel, A, B).ok
    assert judged(torch.mm, kernel, A, B, numerics=Numerics(operands=name)).ok
    coarser = partial(kernel, name="mxfp4")
    assert not judged(torch.mm, coarser, A, B, numerics=Numerics(operands=name)).ok


def test_the_message_names_tf32_and_what_to_pass():
    with pytest.raises(AssertionError) as failure:
        assert_accurate(torch.mm, A, B, backend=tf32_product)
    assert 'it is sound with numerics="tf32"' in str(failure.value)
    assert "TF32" in str(failure.value)
    assert "float16" not in str(failure.value)
    assert_accurate(torch.mm, A, B, backend=tf32_product, numerics="tf32")


def test_numerics_can_be_declared_by_label():
    both = {"a": tf32_product, "b": tf32_product}
    result = compare(torch.mm, A, B, backends=both, numerics={"a": "tf32"})
    assert [result[label].ok for label in both] == [True, False]


def test_every_call_that_gives_a_verdict_takes_numerics():
    options = {"backend": tf32_product, "numerics": "tf32"}
    assert (
        accuracy.tolerance(torch.mm, A, B, **options).atol
        > 100 * accuracy.tolerance(torch.mm, A, B).atol
    )
    with pytest.raises(AccuracyError, match="nothing to shrink"):
        accuracy.shrink(torch.mm, A, B, **options)
    for numerics, ok in (("tf32", True), (None, False)):
        options = {"backends": {"it": tf32_product}, "numerics": numerics}
        assert accuracy.stress(torch.mm, A, B, cases="given", **options).ok is ok


def test_a_survey_keeps_its_numerics(tmp_path):
    options = {"cases": {"mm": (torch.mm, (A, B))}, "workers": 1, "out": tmp_path / "s.parquet"}
    options["backends"] = {"it": lambda a, b: a.half().float() @ b.half().float()}
    assert accuracy.survey(numerics="tf32", **options).ok
    with pytest.raises(AccuracyError, match="numerics"):
        accuracy.survey(**options)


def test_the_command_line_takes_numerics_and_says_what_is_needed(capsys):
    def run(*options):
        arguments = ["compare", "exp", "--low", "-80", "--high", "80", "--backend", "refs"]
        with contextlib.suppress(SystemExit):
            main([*arguments, "--json", *options])
        return {row["backend"]: row for row in json.loads(capsys.readouterr().out)["backends"]}

    rows = run("--numerics", "refs:fast-math", "--numerics", "refs:operands=bf16")
    assert rows["refs"]["numerics"] == "operands=bfloat16,functions=fast,subnormals=flush"
    assert (rows["eager"]["numerics"], rows["eager"]["needs"]) == ("", None)


@contextlib.contextmanager
def switched(owner, value):
    before, owner.fp32_precision = owner.fp32_precision, value
    try:
        yield
    finally:
        owner.fp32_precision = before


def test_a_switch_declares_for_its_own_operators_and_device():
    with switched(torch.backends.mkldnn.matmul, "tf32"):
        declared = judged(torch.mm, tf32_product, A, B)
        fn, kernel, inputs, _ = SHORTCUTS["tf32 convolution"]
        assert not judged(fn, kernel, *inputs).ok
    assert (declared.ok, declared.numerics) == (True, TF32)
    assert "mkldnn.matmul.fp32_precision = 'tf32'" in declared.reason
    with switched(torch.backends.cuda.matmul, "tf32"):
        assert not judged(torch.mm, tf32_product, A, B).ok


def test_tensor_cores_are_granted_to_a_result_that_may_be_from_a_gpu():
    a, b = normal(16, 4096).abs().half(), normal(4096, 16, seed=1).abs().half()
    result = on_hopper("float8")(a.to(E4M3), b.to(E4M3))
    backends = {"dump": result, "here": on_hopper("float8")}
    found = compare(widened, a.to(E4M3), b.to(E4M3), backends=backends)
    assert (found["dump"].ok, found["here"].ok) == (True, False)


def test_autocast_is_an_instance():
    it = compare(torch.mm, A, B, backends="autocast-bfloat16")["autocast-bfloat16"]
    assert (it.ok, it.numerics) == (True, Numerics(intermediates="bfloat16"))


def test_numerics_and_needs_are_stored(tmp_path):
    own = floats.Format("e8m12", precision=13, min_exponent=-126, largest=2.0**127)
    numerics = {"b": Numerics(operands=own)}
    result = compare(torch.mm, A, B, backends=dict.fromkeys("ab", tf32_product), numerics=numerics)
    accuracy.save(result, tmp_path / "c.parquet")
    loaded = accuracy.load(tmp_path / "c.parquet")
    assert (loaded["a"].needs, loaded["b"].numerics) == (TF32, numerics["b"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Numerics(operands="tf33"), "operands.*tf33"),
        (lambda: Numerics(accumulator="mxfp4"), "running sum"),
        (lambda: Numerics(accumulator=None), "accumulator"),
        (lambda: Numerics(functions="quick"), "'accurate' or 'fast'"),
        (lambda: compare(torch.exp, A, numerics="tf-32"), "fast-math"),
        (lambda: compare(torch.exp, A, numerics=True), "names no numerics"),
        (lambda: compare(torch.exp, A, numerics={"mine": "tf32"}), "no backend here"),
    ],
)
def test_a_wrong_declaration_is_refused(make, words):
    with pytest.raises(AccuracyError, match=words):
        make()


def test_a_kernel_on_bfloat16_data_is_not_told_to_declare_float16():
    def scan(gates, x):
        states = [torch.zeros(len(x))]
        for gate, term in zip(gates.T, x.T, strict=True):
            states.append(gate.exp() * states[-1] + term.float())
        return torch.stack(states[1:], 1).bfloat16()

    def in_one_product(gates, x):
        sums = gates.cumsum(1)
        weights = (sums[:, :, None] - sums[:, None, :]).exp().tril().bfloat16()
        return (weights.float() @ x[..., None].float())[..., 0].bfloat16()

    torch.manual_seed(0)
    gates, x = -torch.rand(16, 32) / 3, torch.randn(16, 32).bfloat16()
    found = accuracy.compare(scan, gates, x, backends={"it": in_one_product})["it"]
    assert found.needs == accuracy.Numerics(intermediates="bfloat16")
    assert eval(found.remedy.partition("numerics=")[2]) == found.needs
