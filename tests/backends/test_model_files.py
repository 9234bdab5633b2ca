"""Models and outputs that were made elsewhere."""

import copy
from collections import namedtuple

import pytest
import torch
from torch import nn

import accuracy
from accuracy import AccuracyError
from accuracy.backends.quiet import quiet

pytestmark = pytest.mark.filterwarnings("ignore")
X, GATE = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, width)
        self.eval()

    def forward(self, x, gate):
        hidden = self.first(x).relu() + gate
        return {"hidden": hidden, "logits": self.second(hidden)}


class Logits(Net):
    def forward(self, gate, x):
        return super().forward(x, gate)["logits"]


def scaled(model, factor):
    model = copy.deepcopy(model)
    model.second.weight.data *= factor
    return model


def judge(backend, *inputs, **options):
    inputs = inputs or (X, GATE)
    return accuracy.compare(Net(), *inputs, backends={"it": backend}, **options)["it"]


def to_onnx(model, path, inputs=(X, GATE), names=("x", "gate"), outputs=None):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(model, inputs, path, input_names=names, output_names=outputs, dynamo=False)
    return path


def to_pte(model, path, quantize=None):
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as q
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    with quiet():
        if quantize is not None:
            config = q.get_symmetric_quantization_config(True, is_dynamic=quantize == "dynamic")
            graph = torch.export.export(model, (X, GATE)).module()
            observed = prepare_pt2e(graph, q.XNNPACKQuantizer().set_global(config))
            observed(X, GATE)
            model = convert_pt2e(observed)
        edge = exir.to_edge_transform_and_lower(
            torch.export.export(model, (X, GATE)), partitioner=[XnnpackPartitioner()]
        )
        path.write_bytes(edge.to_executorch().buffer)
    return path


@pytest.fixture(scope="module", params=["onnx", "pte"])
def export(request, tmp_path_factory):
    save = to_onnx if request.param == "onnx" else to_pte
    return lambda model: save(model, tmp_path_factory.mktemp("a:b") / f"model.{request.param}")


@pytest.fixture(scope="module")
def file(export):
    return export(Net())


def test_a_file_is_a_backend(file, export):
    assert accuracy.compare(Net(), X, GATE, backends=[str(file)])[str(file)].ok
    accuracy.assert_accurate(Net(), X, kwargs={"gate": GATE}, backend=file)
    faulty = export(scaled(Net(), 1.001))
    assert judge(faulty).verdict == "inaccurate"
    assert accuracy.explain(Net(), X, GATE, backend=faulty).culprit is None


def test_a_file_of_another_model_is_an_error(file, export):
    for other in (Net(seed=1), Net(width=4)):
        result = accuracy.compare(other, X * 9, GATE, backends=[file])[str(file)]
        assert (result.verdict, "belongs to another model" in result.reason) == ("error", True)
    result = judge(file, X[None], GATE)
    assert (result.verdict, "float32 (16, 32)" in result.reason) == ("error", True)
    assert "built for other inputs" in judge(file, X.repeat(2, 1), GATE.repeat(2, 1)).reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: data[:40], "damaged or cut short"),
        (lambda data: b"<html>Not found</html>", "damaged or cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_an_error(file, tmp_path, change, words):
    path = tmp_path / file.name
    with pytest.raises(AccuracyError, match="there is no model file"):
        judge(path)
    path.write_bytes(change(file.read_bytes()))
    result = judge(path)
    assert (result.verdict, words in result.reason, str(path) in result.reason) == (
        "error",
        True,
        True,
    )


def test_an_onnx_files_inputs_and_outputs_pair_by_name(tmp_path):
    path = to_onnx(Logits(), tmp_path / "m.onnx", (GATE, X), ("gate", "x"), ["logits"])
    result = judge(path)
    assert result.ok
    assert "holds 1 of fn's 2 outputs" in result.reason


def test_an_onnx_file_needs_its_weights_beside_it(tmp_path):
    onnx, path = pytest.importorskip("onnx"), to_onnx(Net(), tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    assert judge(path).ok
    (tmp_path / "m.data").unlink()
    assert "keeps its weights in m.data" in judge(path).reason


def quantized_onnx(model, path, how):
    from onnxruntime import quantization

    class Calibration:
        feeds = iter([{"x": X.numpy(), "gate": GATE.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    if how == "dynamic":
        quantization.quantize_dynamic(to_onnx(model, path), path)
    else:
        quantization.quantize_static(to_onnx(model, path), path, Calibration())
    return path


@pytest.mark.parametrize("how", ["dynamic", "static"])
@pytest.mark.parametrize(("ending", "save"), [("onnx", quantized_onnx), ("pte", to_pte)])
def test_a_quantized_file_is_judged_as_quantized(tmp_path, how, ending, save):
    pytest.importorskip("onnxruntime")
    result = judge(save(Net(), tmp_path / f"sound.{ending}", how))
    assert result.verdict == "within_budget", result.reason
    assert result.numerics.operands == "int8_tensor"
    assert bool(result.numerics.intermediates) == (how == "static")
    faulty = judge(save(scaled(Net(), 1.2), tmp_path / f"faulty.{ending}", how))
    assert faulty.verdict in ("inaccurate", "wrong")


def test_a_dump_may_hold_some_outputs_by_name():
    logits = Net()(X, GATE)["logits"].detach()
    result = judge({"logits": logits.numpy()})
    assert (result.ok, result.summary.count) == (True, logits.numel())
    assert (result.outputs["hidden"].verdict, result.output["hidden"]) == ("skipped", None)
    accuracy.assert_accurate(Net(), X, GATE, backend={"logits": logits})
    assert judge({"logits": logits * 1.01}).verdict == "inaccurate"
    assert judge({"scores": logits}).verdict == "wrong"
    assert judge(lambda *_: {"logits": logits}).verdict == "wrong"


def test_nested_outputs_have_dotted_names():
    def fn(x):
        return namedtuple("Result", "last states")(x.exp(), (x.sin(), x.cos()))

    dumps = {"right": {"states.1": X.cos()}, "swapped": {"states[0]": X.cos()}}
    assert [m.ok for m in accuracy.compare(fn, X, backends=dumps).values()] == [True, True, False]


def test_a_float16_dump_of_a_float32_model_needs_float16(tmp_path):
    half = Net().half()
    logits = half(X.half(), GATE.half())["logits"].detach()
    file = to_onnx(half, tmp_path / "half.onnx", (X.half(), GATE.half()))
    for backend in ({"logits": logits}, file):
        result = judge(backend)
        assert (result.verdict, result.needs.intermediates) == ("inaccurate", "float16")
        assert judge(backend, numerics={"it": result.needs}).ok
    result = judge({"logits": -logits})
    assert (result.verdict, result.needs) == ("wrong", None)
