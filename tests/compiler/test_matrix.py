"""Every arrangement of layer, from every kind of source, against torch."""

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.support import (
    assert_same,
    export,
    first_state,
    matrix,
    recurrent_nodes,
    trace,
)

SOURCES = {
    "module": lambda layer, *args: fw.compile(layer, args),
    "trace": lambda layer, *args: fw.compile(trace(layer, *args)),
    "onnx": lambda layer, *args: compile_export(layer, *args),
}


def compile_export(layer, x, state=None):
    if state is None:
        return fw.compile(export(layer, x))
    names = ("x", "h", "c")[: 2 + (layer.mode == "LSTM")]
    compiled = fw.compile(
        export(layer, x, state, names=names, dynamic={"x": [0, 1]} | {name: [1] for name in names[1:]})
    )
    assert recurrent_nodes(compiled)
    return lambda x, state: compiled(x, *(state if isinstance(state, tuple) else [state]))


def layers_for(source):
    """A share of them for each source, since each takes a capture. Five has no factor in common with the options."""
    share = list(matrix())[list(SOURCES).index(source) :: 5]
    return [layer for layer in share if not (source == "onnx" and layer.proj_size)]  # torch can't export those


@pytest.mark.parametrize("source", SOURCES)
def test_signed_weights_and_a_first_state_at_other_sizes(source):
    simple = [nn.RNN(5, 7, 2, nonlinearity=kind, bidirectional=True).eval() for kind in ("tanh", "relu")]
    for layer in layers_for(source) + simple:
        example = torch.randn(2, 2, layer.input_size), first_state(layer, 2)
        x, state = torch.randn(*((3, 5) if layer.batch_first else (5, 3)), layer.input_size), first_state(layer, 3)
        assert_same(SOURCES[source](layer, *example)(x, state), layer(x, state))


@pytest.mark.parametrize("source", ["module", "trace"])
def test_a_stack_is_one_operator(source):
    layer = nn.LSTM(4, 6, 3, bidirectional=True, batch_first=True).eval()
    assert len(recurrent_nodes(SOURCES[source](layer, torch.randn(3, 2, 4)))) == 1


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 17, 20])
def test_each_opset(opset):
    layer, x = nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True).eval(), torch.randn(3, 5, 4)
    assert_same(fw.compile(export(layer, x[:1, :2], opset=opset))(x), layer(x))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("shape", [(4, 0, 3), (1, 1, 3), (3000, 2, 3)])
def test_odd_sizes(source, shape):
    layer, x = nn.GRU(3, 7, bidirectional=True).eval(), torch.randn(shape)
    assert_same(SOURCES[source](layer, torch.randn(2, 2, 3))(x), layer(x))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16])
def test_half_size_weights_are_rounded_and_the_arithmetic_is_not(source, storage):
    layer, x = nn.LSTM(12, 20, bias=False).eval(), torch.randn(6, 2, 12)
    model = {"module": lambda: layer, "trace": lambda: trace(layer, x), "onnx": lambda: export(layer, x)}[source]()
    compiled, exact = fw.compile(model, weights=storage), layer(x)[0]
    assert_same(compiled(x), layer.to(storage).float()(x), 1e-6)
    assert (compiled(x)[0] - exact).abs().max() > 1e-5


@pytest.mark.kernels
def test_bfloat16_columns_keep_their_order_in_tiles_of_every_height():
    """Low tiles take the even and the odd columns apart."""
    layer, linear = nn.LSTM(12, 200).bfloat16().float().eval(), nn.Linear(40, 70).bfloat16()
    in_kernel = fw.compile(layer, weights=torch.bfloat16)
    generated = fw.compile(linear, torch.randn(2, 40).bfloat16())
    for rows in range(2, 9):
        x = torch.randn(3, rows - 1, 12)
        assert_same(in_kernel(x), layer(x), 1e-6)
        x = torch.randn(rows, 40).bfloat16()
        torch.testing.assert_close(
            generated(x), (x.double() @ linear.weight.double().T + linear.bias).bfloat16(), rtol=2**-7, atol=2**-7
        )
