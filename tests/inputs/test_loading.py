"""Each tensor of a file reaches the right parameter, or the file is refused."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from accuracy.errors import AccuracyError
from accuracy.inputs.loading import inputs_from_files

A, B, C = (torch.arange(6.0).view(2, 3) + 10 * k for k in range(3))
ATTENTION = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(ending, named, stem="in", **options):
    path = f"{stem}.{ending}"
    if ending == "npz":
        np.savez(path, **named)
    else:
        (save_file if ending == "safetensors" else torch.save)(named, path, **options)
    return path


def passed(fn, *paths, dtype=None, given=()):
    call = inputs_from_files(fn, paths, dtype, given)
    return [x for _, x in call.inputs], call.keywords


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def norm(x, w, eps=1e-6, *, bias=None):
    pass


@pytest.mark.parametrize("ending", ["safetensors", "pt", "npz"])
@pytest.mark.parametrize(
    ("fn", "named", "inputs", "keywords"),
    [
        (lambda x, y: 0, {"w": B, "x": A}, [A, B], {}),
        (lambda x, y: 0, {"y": B, "z": A}, [A, B], {}),
        (norm, {"weight": B, "x": A}, [A, B], {}),
        (norm, {"bias": C, "w": B, "x": A}, [A, B], {"bias": C}),
        (norm, {"input_9": A, "input_10": B}, [A, B], {}),
        (torch.div, {"a": A, "b": B}, [A, B], {}),
        (torch.exp, {"anything": A}, [A], {}),
        (F.linear, {"weight": B, "bias": C, "x": A}, [A, B, C], {}),
    ],
)
def test_names_decide_before_order(ending, fn, named, inputs, keywords):
    same(passed(fn, saved(ending, named)), (inputs, keywords))


def test_what_has_no_name_fills_the_parameters_that_are_left():
    np.savez("first.npz", A, w=B)
    np.savez("second.npz", B, x=A)
    np.save("b.npy", B)
    for paths in (["first.npz"], ["second.npz"], ["b.npy", saved("pt", {"x": A})]):
        same(passed(norm, *paths), ([A, B], {}))
    same(passed(torch.div, "first.npz"), ([A, B], {}))
    alike = [saved("safetensors", {"w": x}, stem) for stem, x in (("a", A), ("b", B))]
    same(passed(norm, *alike), ([A, B], {}))
    same(passed(lambda x, k, y: 0, "first.npz", given=["k"]), ([A], {"y": B}))


@pytest.mark.parametrize("ending", ["pt", "npz"])
@pytest.mark.parametrize("remark", [1000, np.int64(7), np.float32(0.5), "run 3", None, ["a", "b"]])
def test_a_remark_beside_the_tensors_is_left_out(ending, remark):
    path = saved(ending, {"step": remark, "x": A, "w": B})
    same(passed(norm, path), ([A, B], {}))
    assert inputs_from_files(norm, [path]).unused == ["step"]


def test_a_setting_goes_to_the_parameter_of_its_name():
    same(passed(norm, saved("pt", {"eps": np.float32(0.5), "x": A, "w": B})), ([A, B, 0.5], {}))
    path = saved("npz", {"x": A, "approximate": "tanh"})
    assert passed(F.gelu, path)[0][1] == "tanh"


@pytest.mark.parametrize(
    ("ending", "fn", "named", "example"),
    [
        ("safetensors", ATTENTION, {"q": A, "k": B, "v": C}, "q,k,v"),
        ("pt", ATTENTION, {"k": B, "q": A, "v": C}, "q,k,v"),
        ("safetensors", torch.div, {"top": A, "bottom": B}, "FIRST,SECOND"),
        ("safetensors", torch.div, {"x": A, "w": B}, "FIRST,SECOND"),
        ("pt", torch.matmul, {"weight": B, "x": A}, "FIRST,SECOND"),
        ("pt", torch.div, {"b": B, "a": A}, "FIRST,SECOND"),
        ("pt", norm, {"x": A, "w": B, "step": torch.tensor(1000)}, "FIRST,SECOND"),
        ("npz", norm, {"x": A, "w": B, "expected": C}, "FIRST,SECOND"),
        ("pt", norm, {"x": A, "scale": 2.0}, "FIRST,SECOND"),
    ],
)
def test_a_doubt_is_refused_and_a_list_settles_it(ending, fn, named, example):
    path = saved(ending, named)
    with pytest.raises(AccuracyError, match=f"as {path}:{example}$"):
        passed(fn, path)
    same(passed(fn, f"{path}:{','.join(named)}")[0], list(named.values()))


def test_files_whose_names_are_at_odds_with_their_order_are_refused():
    for stem, x in {"x": A, "x2": C, "weight": B}.items():
        np.save(stem, x)
    same(passed(norm, "x.npy", "weight.npy")[0], [A, B])
    same(passed(norm, "x.npy", "x2.npy")[0], [A, C])
    with pytest.raises(AccuracyError, match=r"confirm this order with weight\.npy:0"):
        passed(norm, "weight.npy", "x.npy")
    same(passed(norm, "weight.npy:0", "x.npy")[0], [B, A])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_is_read_and_none_is_run(protocol, zipped, tmp_path):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    w = B.to(torch.float8_e4m3fn) if zipped else B.bfloat16()
    remarks = {"loss": np.float64(1), "torch": torch.__version__, "shape": A.shape, "t": A.dtype}
    path = saved("pt", {"x": torch.nn.Parameter(A.T), "w": w, **remarks}, **options)
    same(passed(norm, path), ([A.T, w], {}))

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(AccuracyError, match="objects other than tensors"):
        passed(norm, saved("pt", {"x": A, "w": Trap()}, **options))
    assert not (tmp_path / "ran").exists()


def test_a_safetensors_file_whose_header_length_spells_pk_is_read(tmp_path):
    save_file({"x": A}, "in.safetensors")
    content = (tmp_path / "in.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].ljust(int.from_bytes(b"PK", "little"))
    (tmp_path / "in.safetensors").write_bytes(b"PK".ljust(8, b"\0") + header + content[end:])
    same(passed(torch.exp, "in.safetensors"), ([A], {}))


@pytest.mark.parametrize(
    ("ending", "save"),
    [
        ("NPY", lambda file: np.save(file, np.asfortranarray(A))),
        ("npy", lambda file: np.save(file, A.numpy().astype(">f4"))),
        ("npy", lambda file: np.lib.format.write_array(file, A.numpy(), version=(3, 0))),
        ("npz", lambda file: np.savez_compressed(file, **{"résultat 1": A})),
        ("BIN", lambda file: torch.save(torch.nn.Parameter(A), file)),
        ("pth", lambda file: torch.save(torch.cat([B, A])[2:], file)),
        ("ckpt", lambda file: torch.save(torch.nn.ParameterDict({"w": A}).state_dict(), file)),
    ],
)
def test_a_tensor_is_the_same_however_it_was_saved(tmp_path, ending, save):
    with (path := tmp_path / f"My données (1).{ending}").open("wb") as file:
        save(file)
    same(passed(torch.exp, path), ([A], {}))


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [("bfloat16", "u2"), ("bfloat16", "i2"), ("bfloat16", "V2"), ("float8_e4m3fn", "u1")],
)
def test_dtype_says_what_saved_bits_mean(dtype, stored):
    x = A.to(getattr(torch, dtype))
    np.save("x.npy", x.view(torch.uint8).numpy().view(stored))
    same(passed(torch.exp, "x.npy", dtype=dtype), ([x], {}))
    with pytest.raises(AccuracyError, match="--dtype"):
        passed(torch.exp, "x.npy", dtype="float32")


def test_integers_beside_floats_are_never_taken_for_bits():
    same(
        passed(norm, saved("npz", {"x": A, "w": B.long()}), dtype="half"),
        ([A.half(), B.long()], {}),
    )
    with pytest.raises(AccuracyError, match="could be integers or the bits"):
        passed(norm, saved("npz", {"x": A, "w": B.to(torch.uint16)}), dtype="half")


@pytest.mark.parametrize("name", ["in.pt", "in.npz", "in.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"1,2,3\n", b"PK\3\4cut"])
def test_a_file_that_is_something_else_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AccuracyError, match=f"{name} is (empty|damaged)"):
        passed(torch.exp, name)


def test_a_tensor_or_list_that_is_too_deep_is_refused():
    endless = [A]
    endless.append(endless)
    for value, cause in ((torch.ones([1] * 70), "70 dimensions"), (endless, "RecursionError")):
        with pytest.raises(AccuracyError, match=cause):
            passed(torch.exp, saved("pt", {"x": value}))
