"""Hugging Face models as their users call them, built small from a configuration."""

import copy
import inspect

import pytest
import torch

import accuracy

hf = pytest.importorskip("transformers")

IDS = torch.randint(3, 64, (2, 8), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])


@pytest.fixture
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **counts, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config).bfloat16().eval()


def spelt_out(model):
    port = copy.deepcopy(model)
    port.set_attn_implementation("eager")
    return port


@pytest.mark.parametrize("mask", [PADDED, PADDED.flip(1)], ids=["right", "left"])
def test_padding_passes_another_attention_and_hides_no_fault_in_it(llama, mask):
    batch, port = hf.BatchEncoding({"input_ids": IDS, "attention_mask": mask}), spelt_out(llama)
    accuracy.assert_accurate(llama, kwargs=batch, backend=port)
    port.model.layers[1].self_attn.scaling *= 30
    result = accuracy.explain(llama, kwargs=batch, backend=port)
    assert result.culprit.module == "model.layers.1.self_attn"


def test_a_step_with_a_cache_is_judged_with_what_it_writes_there(llama):
    name = min({"cache", "past_key_values"} & {*inspect.signature(llama.forward).parameters})
    cache = hf.DynamicCache(config=llama.config)
    with torch.no_grad():
        llama(IDS, **{name: cache})
    step, port = {"input_ids": IDS[:, :1], name: cache}, spelt_out(llama)
    accuracy.assert_accurate(llama, kwargs=step, backend=port)

    def spoil(module, args, kwargs, result):
        layer = kwargs[name].layers[0]
        layer.keys = layer.keys * 1.1

    port.model.layers[0].self_attn.register_forward_hook(spoil, with_kwargs=True)
    result = accuracy.explain(llama, kwargs=step, backend=port)
    assert result.culprit.module == "model.layers.0.self_attn"
    assert cache.get_seq_length() == IDS.shape[1]


def test_a_loss_with_tied_weights_is_judged_backward_from_a_capture(llama, tmp_path):
    port = spelt_out(llama)
    port.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient * 1.05)
    with accuracy.capture(port, tmp_path / "run.safetensors"):
        port(IDS, labels=IDS).loss.backward()
    result = accuracy.explain(
        llama, IDS, kwargs={"labels": IDS}, backend=tmp_path / "run.safetensors"
    )
    failing = [(row.path, row.direction) for row in result.modules if not row.ok]
    assert failing == [("model.layers.0.mlp.up_proj", "backward")]


def test_asking_for_hidden_states_leaves_no_hooks_that_would_double_them(llama):
    asked = {"output_hidden_states": True}
    assert accuracy.compare(llama, IDS, kwargs=asked, backends=[spelt_out(llama)]).ok
    assert len(llama(IDS, **asked).hidden_states) == 3


def test_t5_passes_and_its_overflow_in_float16_is_located():
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    model = hf.T5ForConditionalGeneration(config).half().eval()
    batch = {"input_ids": IDS, "attention_mask": PADDED, "decoder_input_ids": IDS[:, :3]}
    accuracy.assert_accurate(model, kwargs=batch, backend=copy.deepcopy(model))
    place = "encoder.block.1.layer.1.DenseReluDense.wo"
    model.get_submodule(place).weight.data *= 1e5
    assert (
        accuracy.explain(model, kwargs=batch, backend=copy.deepcopy(model)).culprit.module == place
    )
