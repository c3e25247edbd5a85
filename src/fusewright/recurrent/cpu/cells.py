"""What each cell does to a vector of hidden units, forward and backward. The rest of the kernels know no cell.

Rows are padded, so a vector may run past the last unit. Those lanes hold garbage that nothing reads.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusewright.core.language import (
    Array,
    Const,
    Vector,
    fma,
    inline,
    lanes_in,
    load,
    maximum,
    store,
    store_clipped,
    where,
)
from fusewright.linalg.functions import sigmoid, tanh

# Of units at a time. One alone is a long chain with nothing to fill its latencies, but two must not spill.
REGISTERS = 2


class Step(NamedTuple):
    """One sequence at one time. In the backward pass, all but `previous` and `saved` hold gradients."""

    from_input: Array  # (gates, units): the input's share of each gate, with its bias
    from_hidden: Array  # (gates, units): the hidden state's share
    previous: Array  # the hidden state before this step
    h: Array  # the hidden state after it, before any projection
    c: Array  # the LSTM's cell state, updated in place
    saved: Array  # (activations, padded units): what the backward pass needs; empty if there will be none


class Cell(NamedTuple):
    gates: int
    activations: int  # that it saves
    mixes_hidden: int  # whether h also acts outside `from_hidden`, which then has a gradient of its own
    forward: Callable[[Step, int], None]
    finish: Callable[[Array, Array, int], None]  # in a later loop, since one long chain would stall the processor
    backward: Callable[[Step, int], None]


@inline
def _at(row: Array, unit: int) -> Vector:
    return load(row, unit, lanes_in(REGISTERS, row))


@inline
def _gate(step: Step, gate: int, unit: int) -> Vector:
    return _at(step.from_input[gate], unit) + _at(step.from_hidden[gate], unit)


@inline
def _save(step: Step, unit: int, activations: tuple[Vector, ...]) -> None:
    if step.saved.shape[1] > 0:
        for number in range(len(activations)):
            store(step.saved[number], unit, activations[number])


@inline
def _lstm_forward(step: Step, unit: int) -> None:
    input_gate, forget_gate = sigmoid(_gate(step, 0, unit)), sigmoid(_gate(step, 1, unit))
    candidate, output_gate = tanh(_gate(step, 2, unit)), sigmoid(_gate(step, 3, unit))
    old_c = _at(step.c, unit)
    c = fma(forget_gate, old_c, input_gate * candidate)
    store(step.c, unit, c)
    store(step.h, unit, output_gate)
    _save(step, unit, (input_gate, forget_gate, candidate, output_gate, old_c))


@inline
def _lstm_finish(h: Array, c: Array, unit: int) -> None:
    store(h, unit, _at(h, unit) * tanh(_at(c, unit)))


@inline
def _finished(h: Array, c: Array, unit: int) -> None:
    pass


@inline
def _lstm_backward(step: Step, unit: int) -> None:
    input_gate, forget_gate = _at(step.saved[0], unit), _at(step.saved[1], unit)
    candidate, output_gate, old_c = _at(step.saved[2], unit), _at(step.saved[3], unit), _at(step.saved[4], unit)
    tanh_c, d_h = tanh(fma(forget_gate, old_c, input_gate * candidate)), _at(step.h, unit)
    d_c = fma(d_h * output_gate, fma(-tanh_c, tanh_c, 1), _at(step.c, unit))
    store(step.c, unit, d_c * forget_gate)
    store_clipped(step.from_input[0], unit, d_c * candidate * (input_gate * (1 - input_gate)))
    store_clipped(step.from_input[1], unit, d_c * old_c * (forget_gate * (1 - forget_gate)))
    store_clipped(step.from_input[2], unit, d_c * input_gate * fma(-candidate, candidate, 1))
    store_clipped(step.from_input[3], unit, d_h * tanh_c * (output_gate * (1 - output_gate)))


@inline
def _gru_forward(step: Step, unit: int) -> None:
    reset_gate, update_gate = sigmoid(_gate(step, 0, unit)), sigmoid(_gate(step, 1, unit))
    hidden_share = _at(step.from_hidden[2], unit)
    candidate = tanh(fma(reset_gate, hidden_share, _at(step.from_input[2], unit)))
    store(step.h, unit, fma(update_gate, _at(step.previous, unit) - candidate, candidate))
    _save(step, unit, (reset_gate, update_gate, hidden_share, candidate))


@inline
def _gru_backward(step: Step, unit: int) -> None:
    reset_gate, update_gate = _at(step.saved[0], unit), _at(step.saved[1], unit)
    hidden_share, candidate, d_h = _at(step.saved[2], unit), _at(step.saved[3], unit), _at(step.h, unit)
    d_candidate = d_h * (1 - update_gate) * fma(-candidate, candidate, 1)
    d_reset = d_candidate * hidden_share * (reset_gate * (1 - reset_gate))
    d_update = d_h * (_at(step.previous, unit) - candidate) * (update_gate * (1 - update_gate))
    store(step.h, unit, d_h * update_gate)
    store_clipped(step.from_input[0], unit, d_reset)
    store_clipped(step.from_input[1], unit, d_update)
    store_clipped(step.from_input[2], unit, d_candidate)
    store_clipped(step.from_hidden[0], unit, d_reset)
    store_clipped(step.from_hidden[1], unit, d_update)
    store_clipped(step.from_hidden[2], unit, d_candidate * reset_gate)


@inline
def _tanh_forward(step: Step, unit: int) -> None:
    h = tanh(_gate(step, 0, unit))
    store(step.h, unit, h)
    _save(step, unit, (h,))


@inline
def _tanh_backward(step: Step, unit: int) -> None:
    h = _at(step.saved[0], unit)
    store_clipped(step.from_input[0], unit, _at(step.h, unit) * fma(-h, h, 1))


@inline
def _relu_forward(step: Step, unit: int) -> None:
    h = maximum(0, _gate(step, 0, unit))
    store(step.h, unit, h)
    _save(step, unit, (h,))


@inline
def _relu_backward(step: Step, unit: int) -> None:
    store_clipped(step.from_input[0], unit, where(_at(step.saved[0], unit) <= 0, 0, _at(step.h, unit)))


CELLS = {
    "LSTM": Cell(Const(4), Const(5), Const(False), _lstm_forward, _lstm_finish, _lstm_backward),
    "GRU": Cell(Const(3), Const(4), Const(True), _gru_forward, _finished, _gru_backward),
    "RNN_TANH": Cell(Const(1), Const(1), Const(False), _tanh_forward, _finished, _tanh_backward),
    "RNN_RELU": Cell(Const(1), Const(1), Const(False), _relu_forward, _finished, _relu_backward),
}
