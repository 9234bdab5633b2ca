import copy
import math
import pickle

import pytest
import torch
from torch import nn

import accuracy
from accuracy import AccuracyError


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(32), nn.Linear(32, 64)
        self.act, self.down = nn.ReLU(inplace=True), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.head.weight = self.embed.weight
        self.to(dtype)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x=x)
        return {"logits": self.head(x)}


TOKENS = torch.arange(24).view(2, 12)


def error(model, of):
    true = copy.deepcopy(of).double()(TOKENS)["logits"].detach()
    return float((model(TOKENS)["logits"].detach() - true).norm() / true.norm())


def overflowing():
    model = Model(torch.float16)
    for block in model.blocks[1], model.blocks[3]:
        block.up.weight.data *= 6e4
        block.down.weight.data /= 1000
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_advice_removes_each_overflow_and_keeps_nothing_else(wrap):
    model = overflowing()
    advice = accuracy.explain(wrap(model), TOKENS).advice
    needed = {f"blocks.{k}.{x}" for k in (1, 3) for x in ("up", "down")}
    assert needed <= set(advice.layers) <= needed | {"blocks.1.act", "blocks.3.act"}
    fixed = advice.apply(model)
    assert advice.error_before == math.inf
    assert advice.error_after == pytest.approx(error(fixed, model), rel=0.01)
    assert advice.error_after < 0.01
    assert "no wrong NaN" in str(advice)


def test_the_copy_stands_in_for_the_model():
    model = overflowing()
    advice = pickle.loads(pickle.dumps(accuracy.explain(model, TOKENS).advice))
    fixed = pickle.loads(pickle.dumps(advice.apply(model)))
    assert {x.dtype for x in model.parameters()} == {torch.float16}
    assert not model(TOKENS)["logits"].isfinite().all()
    assert fixed.state_dict().keys() == model.state_dict().keys()
    assert fixed.blocks[1].up.weight.dtype == torch.float32
    logits = fixed(TOKENS)["logits"]
    assert logits.dtype == torch.float16
    with torch.inference_mode():
        assert torch.equal(fixed(TOKENS)["logits"], logits)
    assert torch.equal(torch.export.export(fixed, (TOKENS,)).module()(TOKENS)["logits"], logits)
    logits.float().mean().backward()
    assert fixed.blocks[1].up.weight.grad.any()
    with pytest.raises(AccuracyError, match=r"no module 'blocks\.1\.up'"):
        advice.apply(nn.Linear(2, 2))


def test_a_stated_error_takes_the_more_layers_the_smaller_it_is():
    model = Model(torch.bfloat16)
    advice = accuracy.explain(model, TOKENS).advice
    sizes = []
    for share in (0.8, 0.5):
        found = advice.within(share * advice.error_before)
        fixed = found.apply(model)
        assert found.error_after == pytest.approx(error(fixed, model), rel=0.01)
        assert found.error_after < found.target
        sizes.append(sum(x.numel() for x in fixed.parameters() if x.dtype == torch.float32))
    assert 0 < sizes[0] < sizes[1]
    assert advice.within(1.0).layers == ()
    assert "No choice that was tried reaches 1e-06" in str(advice.within(1e-6))
    with pytest.raises(AccuracyError, match="above 0"):
        advice.within(0)


def test_the_copy_turns_autocast_off_in_its_layers():
    model = Model(torch.float32)
    model.blocks[2].up.weight.data *= 1e5
    model.blocks[2].down.weight.data /= 1000
    advice = accuracy.explain(model, TOKENS, backend="autocast-float16").advice
    assert advice.layers == ("blocks.2.up", "blocks.2.down")
    with torch.autocast("cpu", torch.float16):
        assert error(advice.apply(model), model) == pytest.approx(advice.error_after, rel=0.01)


def test_a_residual_stream_that_overflows_needs_only_its_source_and_its_readers():
    model = Model(torch.float16)
    model.head = nn.Sequential(nn.LayerNorm(32).half(), model.head)
    model.blocks[3].up.weight.data *= 1000
    model.blocks[3].down.weight.data *= 1000
    advice = accuracy.explain(model, TOKENS).advice
    assert advice.layers == ("blocks.3.down", "blocks.4.norm", "head.0")
    assert error(advice.apply(model), model) == pytest.approx(advice.error_after, rel=0.01)
    assert advice.error_after < 0.01
