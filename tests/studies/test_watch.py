import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import accuracy
from accuracy import AccuracyError


class Plant(nn.Module):
    """Does nothing until it is given a fault, and the step from which to show it."""

    fault, start, step = None, 0, 0

    def forward(self, x):
        return self.fault(x) if self.fault and self.step >= self.start else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.plant = nn.LayerNorm(16), nn.Linear(16, 32), Plant()
        self.act, self.drop, self.down = nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(32, 16)
        self.glue = lambda x: x

    def forward(self, x):
        hidden = self.plant(self.up(self.norm(input=x)))
        return self.glue(x) + self.down(self.drop(self.act(hidden.clone())))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), Block(), Block(), nn.Linear(16, 4))


def train(model, optimizer, steps=5, autocast=None, scaler=None, weight=1.0, parts=1):
    torch.manual_seed(1)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        for module in model.modules():
            module.step = step
        optimizer.zero_grad()
        for _ in range(parts):
            x, labels = torch.randn(32, 8).to(next(model.parameters())), torch.randint(4, (32,))
            with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
                loss = F.cross_entropy(model(x).float(), labels.to(x.device)) * weight
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def watched(model, optimizer=None, every=1, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    with accuracy.watch(model, optimizer, every) as w:
        train(model, optimizer, **options)
    return w


def found(w):
    return [(hazard.name, hazard.where, hazard.step) for hazard in w.hazards]


def planted(fault, start=2):
    model = network()
    model[2].plant.fault, model[2].plant.start = fault, start
    return model


def bad_backward(x):
    return x + (x - x.detach()).abs().sqrt()


SETTINGS = {
    "float32": dict,
    "bfloat16": lambda: {"autocast": torch.bfloat16},
    "float16": lambda: {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu")},
    "overscaled": lambda: {
        "autocast": torch.float16,
        "scaler": torch.amp.GradScaler("cpu", 2.0**24, growth_interval=2),
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_run_has_no_hazard_and_keeps_every_bit(setting, fused):
    def run(watching):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        with accuracy.watch(model, optimizer) if watching else contextlib.nullcontext() as w:
            train(model, optimizer, 12, parts=2, **SETTINGS[setting]())
        return w, [*model.parameters(), torch.get_rng_state()]

    (w, seen), (_, unseen) = run(True), run(False)
    assert (w.hazards, w.ok, w.steps, w.watched) == ([], True, 12, 12)
    assert all(map(torch.equal, seen, unseen))


@pytest.mark.parametrize("setting", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (torch.sqrt, "forward pass"),
        (lambda x: x / 0, "an infinity"),
        (lambda x: x.relu().log(), "forward pass"),
        (bad_backward, "backward pass"),
    ],
)
def test_a_nonfinite_value_is_reported_once_where_it_is_born(setting, fault, words):
    model = planted(fault)
    model[2].act = nn.GELU()
    w = watched(model, steps=8, **SETTINGS[setting]())
    assert found(w) == [("nonfinite", "2.plant", 2)]
    assert words in w.hazards[0].evidence
    assert not w.ok


def test_a_modules_own_operators_are_told_from_its_childrens():
    model = network()
    model[1].glue = bad_backward
    assert found(watched(model)) == [("nonfinite", "1", 0)]


def test_a_broken_parameter_input_and_loss_are_named():
    model = network()
    model[1].up.bias.data[3] = torch.nan
    (hazard,) = watched(model).hazards
    assert (hazard.where, "1.up.bias is not finite" in hazard.evidence) == ("1.up", True)
    (hazard,) = watched(network(), weight=torch.nan).hazards
    assert (hazard.where, "the loss hands" in hazard.evidence) == ("", True)
    with accuracy.watch(model := network()) as w, torch.inference_mode():
        model(torch.full((2, 8), torch.inf))
    assert "input" in w.hazards[0].evidence


def test_adam_in_float16_breaks_a_parameter():
    model = network().half()
    first = watched(model, torch.optim.Adam(model.parameters())).hazards[0]
    assert (first.name, first.where, first.step) == ("nonfinite", "0.weight", 0)


def test_near_overflow_is_reported_where_it_begins():
    model = planted(lambda x: x.index_fill(1, torch.tensor(0), 4e4)).half()
    w = watched(model, torch.optim.SGD(model.parameters(), 0.0))
    assert [x for x in found(w) if x[1] in ("2.plant", "2.act", "2.drop")] == [
        ("near_overflow", "2.plant", 2)
    ]
    assert "61%" in w.hazards[0].evidence


@pytest.mark.parametrize("factor", [1e-6, 1e-12])
def test_values_that_underflow_are_found(factor):
    model = planted(lambda x: (x.float() * factor).half())
    assert ("underflow", "2.plant", 2) in found(watched(model, **SETTINGS["float16"]()))


@pytest.mark.parametrize("weight", [1e-4, 1e-9])
def test_gradients_underflow_without_a_scaler_and_not_with_one(weight):
    assert found(watched(network(), autocast=torch.float16, weight=weight)) == [
        ("underflow", "", 0)
    ]
    scaler = torch.amp.GradScaler("cpu", 1024 / weight)
    w = watched(network(), autocast=torch.float16, weight=weight, scaler=scaler)
    assert "underflow" not in [hazard.name for hazard in w]


@pytest.mark.parametrize("lowest", [-torch.inf, -65504.0, -1e4])
def test_masks_and_true_zeros_are_no_hazard(lowest):
    model = planted(lambda x: x.masked_fill(torch.arange(32) > 20, lowest), start=0)
    model[2].act = nn.Softmax(-1)
    nn.init.zeros_(model[1].down.weight), nn.init.zeros_(model[1].down.bias)
    model.append(Plant())
    model[-1].fault = lambda x: F.pad(x, (0, 1), value=lowest)
    assert found(watched(model, **SETTINGS["float16"]())) == []


def test_updates_are_lost_in_bfloat16_where_the_weights_are_large():
    model = network().bfloat16()
    w = watched(model, torch.optim.AdamW(model.parameters(), 1.8e-3, betas=(0.0, 0.0)))
    assert found(w) == [("lost_update", f"{k}.norm.weight", 0) for k in (1, 2)]
    assert w.hazards[0].count == 5
    assert "near 1 lie 0.00781 apart" in w.hazards[0].evidence


def test_float32_loses_an_update_only_if_no_step_moves_it():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-12)
    with accuracy.watch(model, optimizer) as w:
        train(model, optimizer, 2)
        assert ("lost_update", "0.weight", 0) in found(w)
        optimizer.param_groups[0]["lr"] = 1e-3
        train(model, optimizer, 2)
    assert w.ok


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize(("every", "step", "count"), [(1, 2, 7), (3, 3, 3)])
def test_only_every_nth_step_is_watched(with_optimizer, every, step, count):
    model = planted(bad_backward)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():  # which keeps the NaN from spreading
        parameter.register_hook(torch.nan_to_num)
    with accuracy.watch(model, optimizer if with_optimizer else None, every) as w:
        train(model, optimizer, 7)
        copy.deepcopy(model)(torch.full((1, 8), torch.nan))
    assert (found(w), w.steps, w.watched) == ([("nonfinite", "2.plant", step)], 7, count)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_seen_into(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[3](checkpoint(self[2], self[1](self[0](x)), use_reentrant=reentrant))

    assert watched(Checkpointed(*network())).ok
    assert found(watched(Checkpointed(*planted(bad_backward)))) == [("nonfinite", "2.plant", 2)]


def test_the_fast_path_of_a_transformer_keeps_its_bits():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 32)
    with torch.no_grad():
        before = model(x)
        with accuracy.watch(model, every=2) as w:
            assert torch.equal(model(x), before)
            torch.save(model, io.BytesIO())
    assert w.ok


def test_nothing_is_left_behind_even_after_an_error():
    model, scale = nn.Linear(2, 2), torch.amp.GradScaler.scale
    before = pickle.dumps(model.__dict__["_forward_pre_hooks"])
    with pytest.raises(RuntimeError, match="shapes"), accuracy.watch(model, every=2) as w:
        model(torch.ones(3))
    model(torch.full((2,), torch.nan))
    assert (w.hazards, w.steps, torch.amp.GradScaler.scale) == ([], 1, scale)
    assert pickle.dumps(model.__dict__["_forward_pre_hooks"]) == before
    assert not w.ok
    assert "Nothing was seen" in repr(w)


def test_it_shows_itself_with_users_text_as_text():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(2, 2).half())
    nn.init.constant_(model[0].weight, 2e4)
    with accuracy.watch(model) as w:
        model(torch.ones(2).half())
    assert "&lt;b&gt;" in w._repr_html_()
    assert w.to_frame().loc[0, ["name", "where"]].tolist() == ["near_overflow", "<b>"]
    assert [(x.where, x.largest) for x in w.ranges] == [("<b>", 40000), ("", 40000)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.exp,), "model must be"),
        ((nn.ReLU(), 10), "optimizer must be"),
        ((nn.ReLU(), None, 0), "every must be"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(AccuracyError, match=words), accuracy.watch(*arguments):
        pass
