"""The fused LSTM layer and its gradient. Other recurrent layers arrive as their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Value


class _State(NamedTuple):
    hidden: Value
    cell: Value


class _Moment(NamedTuple):
    time: int
    before: _State
    #: After their activations: write, keep, new and show.
    gates: tuple[Value, Value, Value, Value]
    after: _State


def _unrolled(
    math: Math, x: Value, given: Sequence[Value], reverse: bool, has_biases: bool
) -> list[_Moment]:
    input_weight, state_weight, input_bias, state_bias, hidden, cell = given
    driven = math.stored(x @ input_weight.mT)
    if has_biases:
        driven = driven + math.stored(input_bias + state_bias)
    moments, state, times = [], _State(hidden, cell), range(x.shape[0])
    for time in reversed(times) if reverse else times:
        raw = math.stored(driven[time] + math.stored(state.hidden @ state_weight.mT))
        raw = raw.reshape(x.shape[1], 4, -1)
        write, keep, show = (math.sigmoid(raw[:, gate]) for gate in (0, 1, 3))
        new = math.tanh(raw[:, 2])
        cell = math.stored(keep * state.cell + write * new)
        before, state = state, _State(math.stored(show * math.tanh(cell)), cell)
        moments.append(_Moment(time, before, (write, keep, new, show), state))
    return moments


@rule(aten.mkldnn_rnn_layer, switched_by="rnn")
def lstm_layer(math: Math, x: Value, *, reverse: bool, has_biases: bool, **given: Any) -> list[Any]:
    names = ("weight0", "weight1", "weight2", "weight3", "hx_", "cx_")
    moments = _unrolled(math, x, [given[name] for name in names], reverse, has_biases)
    outputs = [moment.after.hidden for moment in sorted(moments, key=lambda moment: moment.time)]
    # The workspace is scratch memory for the gradient, whose rule does not read it.
    return [math.stack(outputs), *moments[-1].after, 0]


@rule(aten.mkldnn_rnn_layer_backward, traits=Trait.RESUMES, switched_by="rnn")
def lstm_layer_backward(
    math: Math, x: Value, *, reverse: bool, has_biases: bool, **given: Any
) -> list[Any]:
    names = ("weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")
    moments = _unrolled(math, x, [given[name] for name in names], reverse, has_biases)
    input_weight, state_weight, to_outputs = (
        given["weight1"],
        given["weight2"],
        given["grad_output"],
    )
    zero = math.full(moments[0].after.cell.shape, 0.0)
    to_hidden, to_cell = (
        zero if g is None else g.reshape(*zero.shape) for g in (given["grad_hy"], given["grad_cy"])
    )
    to_raw, hiddens = {}, {}
    for time, before, (write, keep, new, show), after in reversed(moments):
        to_hidden = to_hidden if to_outputs is None else to_hidden + to_outputs[time]
        shown = math.tanh(after.cell)
        to_cell = math.stored(to_cell + to_hidden * show * (1 - shown * shown))
        by_gate = [
            to_cell * new * write * (1 - write),
            to_cell * before.cell * keep * (1 - keep),
            to_cell * write * (1 - new * new),
            to_hidden * shown * show * (1 - show),
        ]
        to_raw[time], hiddens[time] = math.stored(math.cat(by_gate, -1)), before.hidden
        to_hidden, to_cell = math.stored(to_raw[time] @ state_weight), to_cell * keep
    raw, hidden = (math.cat([y[time] for time in sorted(y)]) for y in (to_raw, hiddens))
    to_bias = math.sum(raw, 0) if has_biases else 0.0
    return [
        (raw @ input_weight).reshape(*x.shape),
        raw.mT @ x.reshape(-1, x.shape[-1]),
        raw.mT @ hidden,
        to_bias,
        to_bias,
        to_hidden,
        to_cell,
    ]
