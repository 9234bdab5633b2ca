"""Whole models in bfloat16, judged module by module.

python -m benchmarks.models ports         planted faults and sound ports in twelve layers
python -m benchmarks.models outputs       spoilt outputs of twelve layers, with no modules to see
python -m benchmarks.models pretrained    needs the `benchmarks` extra, and downloads four models
python -m benchmarks.models gpu           a 16-layer Llama; Liger's modules too, if it is installed
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import accuracy
from accuracy.tables import text_table
from benchmarks.specimens.models import FAULTS, SOUND, build, spoilt

DEPTH = 12
TEXT = (
    "A numerical test fails. Is the kernel wrong, or is the tolerance too tight? Nobody knows "
    "until somebody computes the true value and compares both sides with it, one module at a time."
)


def passes(model: nn.Module, *inputs: Any, **options: Any) -> bool:
    try:
        accuracy.assert_accurate(model, *inputs, **options)
    except AssertionError:
        return False
    return True


def rows_of(result: Any) -> list[tuple[Any, ...]]:
    return [(x.path, x.direction, x.verdict, x.reason, x.error) for x in result.modules]


def ports(seeds: int) -> bool:
    located = rejected = false_alarms = differing = 0
    for seed in range(seeds):
        for port in (*FAULTS, *SOUND):
            model, ids = build(port.family, DEPTH, seed)
            ported = port.of(model, DEPTH)
            result = accuracy.explain(model, ids, backend=ported, grad=port.grad)
            blamed = result.culprit and result.culprit.module
            fails = not all(row.ok for row in result.modules)
            rejected += port.is_faulty and fails
            located += port.is_faulty and blamed == port.place(DEPTH)
            false_alarms += fails and not port.is_faulty
            if not (seed or port.grad):
                with tempfile.TemporaryDirectory() as folder:
                    with accuracy.capture(ported, file := Path(folder, "run.safetensors")):
                        ported(ids)
                    differing += rows_of(accuracy.explain(model, ids, backend=file)) != rows_of(
                        result
                    )
            print(f"{port.name}: {result.reason[:150] if fails else 'passes'}", flush=True)
    faults, sound = seeds * len(FAULTS), seeds * len(SOUND)
    print(f"\nof {faults} faults, {rejected} are rejected and {located} located (at least 90%)")
    print(f"of {sound} sound ports, {false_alarms} are rejected (none may be)")
    print(f"{differing} captures give other rows than the live port (none may)")
    return located >= 0.9 * faults and not false_alarms and not differing


def outputs(seeds: int) -> bool:
    """Sound outputs are those of the sound ports, whose modules are not looked at here."""
    missed = false_alarms = faulty = sound = 0
    for seed in range(seeds):
        for family in ("decoder", "encoder"):
            model, ids = build(family, DEPTH, seed)
            with torch.no_grad():
                bad = spoilt(model(ids))
                good = {x.name: x.of(model, DEPTH)(ids) for x in SOUND if x.family == family}
            result = accuracy.compare(model, ids, backends=bad | good)
            missed += sum(result[x].verdict not in ("inaccurate", "wrong") for x in bad)
            false_alarms += sum(not result[x].ok for x in ("eager", *good))
            faulty, sound = faulty + len(bad), sound + len(good) + 1
    print(
        f"{faulty - missed} of {faulty} spoilt outputs are rejected, "
        f"and {false_alarms} of {sound} sound ones"
    )
    return not missed and not false_alarms


def published() -> Iterator[tuple[str, nn.Module, dict[str, Tensor], str]]:
    """Each model with its keyword arguments, and the module to plant a fault in."""
    import transformers as hf

    def tokens(name: str) -> dict[str, Tensor]:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        return dict(tokenizer(TEXT, return_tensors="pt", max_length=32, truncation=True))

    for name, place in (
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.17.mlp.up_proj"),
        ("distilbert/distilgpt2", "transformer.h.3.ln_1"),
    ):
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        yield name, model, tokens(name), place
    name = "google-t5/t5-small"
    model, kwargs = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.bfloat16),
        tokens(name),
    )
    kwargs["decoder_input_ids"] = kwargs["input_ids"][:, :8]
    yield name, model, kwargs, "decoder.block.2.layer.1.EncDecAttention.v"
    name = "timm/resnet18.a1_in1k"
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    yield name, resnet18(name).bfloat16(), {"input": image.bfloat16()}, "layer3.0.conv2"


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample, self.act = (
            nn.Sequential(*shortcut[: 2 * (stride > 1)]),
            nn.ReLU(inplace=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.act(y)


def resnet18(name: str) -> nn.Module:
    """With timm's names for the weights, and without timm's need for torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"act": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(
            Residual(max(width // 2, 64), width), Residual(width, width)
        )
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential()
    for path, layer in layers.items():
        model.add_module(path, layer)
    model.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return model


def a_percent_more(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output * 1.01


def pretrained(seeds: int) -> bool:
    """The seconds are CPU time, summed over the threads."""
    table, met = [], True
    for name, model, kwargs, place in published():
        port, row = copy.deepcopy(model.eval()), [name]
        for backend in ("eager", port):
            started = time.process_time()
            ok = passes(model, backend=backend, kwargs=kwargs)
            row += [ok, round(took := time.process_time() - started)]
            met &= ok and took <= 60
        port.get_submodule(place).register_forward_hook(a_percent_more)
        result = accuracy.explain(model, backend=port, kwargs=kwargs)
        located = result.culprit is not None and result.culprit.module == place
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        table.append([*row, len(result.modules), located, round(peak, 1)])
        met &= located and peak <= 4
    header = (
        "model",
        "eager passes",
        "s",
        "a copy passes",
        "s",
        "calls",
        "fault located",
        "GiB so far",
    )
    print(text_table(header, table))
    return met


def llama() -> tuple[nn.Module, Tensor]:
    import transformers as hf

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    counts = {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = hf.LlamaConfig(**sizes, **counts, tie_word_embeddings=True)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model.eval(), torch.randint(config.vocab_size, (1, 1024))


def with_liger(model: nn.Module) -> nn.Module:
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP

    port = copy.deepcopy(model)
    for path, module in list(port.named_modules()):
        if type(module).__name__ == "LlamaRMSNorm":
            new = LigerRMSNorm(len(module.weight), module.variance_epsilon)
        elif type(module).__name__ == "LlamaMLP":
            with torch.device("meta"):
                new = LigerSwiGLUMLP(model.config)
        else:
            continue
        new.load_state_dict(module.state_dict(), assign=True)
        port.set_submodule(path, new)
    return port


def gpu(seeds: int) -> bool:
    model, ids = llama()
    faulty, place = copy.deepcopy(model), "model.layers.9.self_attn.v_proj"
    faulty.get_submodule(place).register_forward_hook(a_percent_more)
    cases = {"a copy, first call": copy.deepcopy(model), "a planted fault": faulty}
    cases["a copy"] = cases["a copy, first call"]
    if importlib.util.find_spec("liger_kernel"):
        cases["Liger's modules"] = with_liger(model)
    met = True
    for name, port in cases.items():
        with torch.no_grad():
            port(ids)  # which compiles its kernels
        torch.cuda.reset_peak_memory_stats()
        before, started = torch.cuda.memory_allocated(), time.perf_counter()
        result = accuracy.explain(model, ids, backend=port)
        took, peak = (
            time.perf_counter() - started,
            (torch.cuda.max_memory_allocated() - before) / 2**30,
        )
        print(f"{name}: {took:.1f} s, {peak:.2f} GiB: {result.reason[:150]}", flush=True)
        failing = [row.path for row in result.modules if not row.ok]
        met &= failing == [place] * (port is faulty) and peak <= 8
        met &= took <= 10 or name.endswith("first call") or port is faulty
        del result
    return met


def main() -> int:
    parts = {part.__name__: part for part in (ports, outputs, pretrained, gpu)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=1, help="for ports and outputs")
    options = parser.parse_args()
    return 0 if parts[options.part](options.seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
