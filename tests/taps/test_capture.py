import json
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import accuracy
from accuracy import AccuracyError
from accuracy.taps import shelf
from benchmarks.specimens.models import FAULTS, build


def rows(result):
    return [(x.path, x.direction, x.verdict, x.cause, x.reason, x.error) for x in result.modules]


def perceptron(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))


X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture
def file(tmp_path):
    with accuracy.capture(model := perceptron(), tmp_path / "run.safetensors"):
        model(X)
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("held", [2**26, 0], ids=["in memory", "through a temporary file"])
def test_a_capture_gives_the_rows_of_the_live_port(tmp_path, monkeypatch, held):
    model, ids = build("decoder", 2)
    port = next(x for x in FAULTS if x.name == "sums kept in bfloat16").of(model, 2)
    live = rows(accuracy.explain(model, ids, backend=port))
    monkeypatch.setitem(shelf._HELD, "cpu", held)
    with accuracy.capture(port, tmp_path / "a run.bin"), torch.inference_mode():
        result = port(ids)
    assert torch.equal(result, port(ids))
    assert rows(accuracy.explain(model, ids, backend=str(tmp_path / "a run.bin"))) == live
    assert [row[:4] for row in live if row[3]] == [
        ("blocks.1.mlp.down", "forward", "inaccurate", "narrow_accumulator")
    ]


def test_capturing_a_backward_pass_changes_no_gradient(tmp_path):
    model, plain, x = perceptron(), perceptron(), X.clone().requires_grad_()
    with accuracy.capture(model, tmp_path / "run.safetensors"):
        model(x).square().sum().backward()
    plain(X).square().sum().backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    result = accuracy.compare(plain, X, backends={"there": tmp_path / "run.safetensors"})
    assert result.ok
    assert torch.equal(result["there"].output["grad"]["input 0"], x.grad)


def test_of_several_calls_the_one_on_these_inputs_is_judged(tmp_path):
    model = perceptron()
    with accuracy.capture(model, tmp_path / "run.safetensors"):
        model(X)
        model[2].bias.data += 1
        model(-X)
    accuracy.assert_accurate(perceptron(), X, backend=tmp_path / "run.safetensors")
    with pytest.raises(AssertionError, match=r"in 2 \(Linear\)"):
        accuracy.assert_accurate(perceptron(), -X, backend=tmp_path / "run.safetensors")


def test_the_file_is_plain_safetensors_with_a_version(file):
    with safe_open(file, "np") as opened:
        metadata = opened.metadata()
    assert (metadata["format"], metadata["version"]) == ("accuracy-capture", "1")
    assert [call[0] for call in json.loads(metadata["index"])["calls"]] == ["", "0", "1", "2"]
    assert len(load_file(file)) == 4  # each result is stored once, though it is an operand too


def test_capturing_imports_none_of_the_oracles_packages(tmp_path):
    script = f"""
import sys, torch
for name in "flint numba pandas pyarrow matplotlib psutil".split(): sys.modules[name] = None
import accuracy
with accuracy.capture(model := torch.nn.Linear(2, 2), {str(tmp_path / "run.safetensors")!r}):
    model(torch.ones(2))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "run.safetensors").exists()


def with_metadata(file, **changes):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file({name: x.clone() for name, x in load_file(file).items()}, file, metadata | changes)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "damaged"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_text("version https://git-lfs\n"), "damaged"),
        (flip_a_bit, "damaged.*checksum"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"Tanh", b"Sinh")), "checksum"),
        (lambda file: with_metadata(file, version="2"), "format 2"),
        (
            lambda file: save_file(perceptron().state_dict(), file),
            "not written by accuracy.capture",
        ),
        (lambda file: file.unlink(), "no file"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(file, spoil, words):
    spoil(file)
    with pytest.raises(AccuracyError, match=words):
        accuracy.compare(perceptron(), X, backends=[file])


@pytest.mark.parametrize(
    ("model", "x", "options", "words"),
    [
        (perceptron(seed=1), X, {}, "another model.*other values"),
        (perceptron(width=9), X, {}, "another model.*other shapes"),
        (nn.Sequential(nn.Sequential()).append(nn.Linear(4, 3)), X, {}, "another model"),
        (nn.TransformerEncoderLayer(4, 1), X, {}, "another model.*paths="),
        (perceptron(), X + 1, {}, "other inputs"),
        (perceptron(), X, {"grad": True}, "no backward pass"),
        (torch.exp, X, {}, "must be the model itself"),
    ],
)
def test_a_capture_of_something_else_gets_a_clear_error(file, model, x, options, words):
    with pytest.raises(AccuracyError, match=words):
        accuracy.explain(model, x, backend=file, **options)


def test_mistakes_in_capturing_are_named_and_write_nothing(tmp_path):
    model, file = perceptron(), tmp_path / "run.safetensors"
    with pytest.raises(AccuracyError, match="nothing was captured"), accuracy.capture(model, file):
        model.forward(X)
    with pytest.raises(RuntimeError, match="shapes"), accuracy.capture(model, file):
        model(X.T)
    with pytest.raises(AccuracyError, match="folder"), accuracy.capture(model, file / "run"):
        model(X)
    assert not list(tmp_path.iterdir())
