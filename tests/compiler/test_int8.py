"""`weights=torch.int8`, against float32."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fusewright as fw
from fusewright.linalg.quantising import dequantise, quantise
from tests.compiler.support import assert_same, export, is_native, trace

SOURCES = {"module": lambda model, *args: model, "trace": trace, "onnx": export}
# A step is 1/255 of a range of about six deviations, and rounding errs by 0.29 steps: 0.7% on each side of a product.
ONE_PRODUCT = 0.012


def error(found, expected):
    found, expected = (x[0] if isinstance(x, tuple | list) else x for x in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def products_of_bytes(compiled):
    return [line for line in compiled.listing().splitlines() if "int32[" in line.partition(" = matmul(")[0] != line]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(-20, 4), st.integers(0, 99))
def test_no_weight_moves_by_more_than_half_a_step(outputs, inputs, exponent, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, inputs) * torch.randn(outputs, 1).exp() * torch.randn(inputs).exp() * 10.0**exponent
    weight[seed % outputs], weight[:, seed % inputs] = 0.0, 0.0
    stored = quantise(weight)
    bound = (0.501 * stored.scale + 1e-6 * stored.offset.abs()) * stored.balance
    assert ((dequantise(*stored) - weight).abs() <= bound).all()


def test_a_few_large_columns_do_not_coarsen_the_others():
    weight = torch.randn(64, 128)
    weight[:, :2] *= 100
    assert error(dequantise(*quantise(weight))[:, 2:], weight[:, 2:]) < ONE_PRODUCT


@pytest.mark.parametrize("source", SOURCES)
def test_a_linear_layer(source):
    layer, x = nn.Linear(133, 70), torch.randn(5, 3, 133)
    compiled = fw.compile(SOURCES[source](layer, x), x, weights=torch.int8)
    assert is_native(compiled)
    assert len(products_of_bytes(compiled)) == 1
    assert 1e-3 < error(compiled(x), layer(x)) < ONE_PRODUCT


def test_each_row_has_its_own_range():
    layer, x = nn.Linear(133, 70, bias=False), torch.randn(7, 1, 133)
    compiled = fw.compile(export(layer, x), weights=torch.int8)
    x *= torch.tensor([1, 1e-20, 1e20, 0, 1, 1, 1]).view(-1, 1, 1)
    x[4, 0, -1], x[5, 0, 0], x[6] = torch.nan, torch.inf, -3
    y, exact = compiled(x), layer(x)
    assert all(error(y[row].double(), exact[row].double()) < ONE_PRODUCT for row in (0, 1, 2, 6))
    assert y[3].abs().max() < 1e-30
    assert y[4].isnan().all()
    assert not y[5].isfinite().any()
    assert torch.equal(compiled(x[:1]), y[:1])


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("onnx", lambda: nn.LSTM(150, 200, 2, bidirectional=True)),
        ("module", lambda: nn.LSTM(140, 260, proj_size=131)),
        ("trace", lambda: nn.GRU(45, 33, 2)),
        ("onnx", lambda: nn.RNN(3, 40, nonlinearity="relu")),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(source, layer):
    layer = layer().eval()
    x = torch.randn(12, 3, layer.input_size)
    compiled = fw.compile(SOURCES[source](layer, x), x, weights=torch.int8)
    assert is_native(compiled)
    assert 2e-4 < error(compiled(x), layer(x)) < 2 * ONE_PRODUCT
    x[5, 1, 2] = torch.nan
    assert torch.equal(compiled(x)[0].isnan(), layer(x)[0].isnan())


def test_a_cell_and_a_weight_on_the_left():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.weight = nn.GRUCell(140, 150), nn.Parameter(torch.randn(20, 150))

        def forward(self, x, h):
            return self.weight @ self.cell(x, h).T

    model, inputs = Model(), (torch.randn(2, 140), 3 * torch.randn(2, 150))
    compiled = fw.compile(model, inputs, weights=torch.int8)
    assert len(products_of_bytes(compiled)) == 3
    assert error(compiled(*inputs), model(*inputs)) < 2 * ONE_PRODUCT


def test_a_generated_cell():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gates = nn.Linear(140 + 150, 300)

        def cell(self, x, h):
            gate, new = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
            return (h := torch.lerp(h, new.tanh(), gate.sigmoid())), h

        def forward(self, x):
            return fw.scan(self.cell, x, x.new_zeros(x.shape[1], 150))[0]

    model, x = Model(), torch.randn(12, 3, 140)
    compiled = fw.compile(model, x, weights=torch.int8)
    assert is_native(compiled)
    assert len(products_of_bytes(compiled)) == compiled.listing().count("matmul(") > 0
    assert 1e-3 < error(compiled(x), model(x)) < 2 * ONE_PRODUCT


def test_a_step_generated_for_onnx():
    layer, x = nn.GRU(140, 150).eval(), torch.randn(12, 3, 140)
    file = export(layer, x)
    attributes = (attribute for node in file.graph.node for attribute in node.attribute)
    next(attribute for attribute in attributes if attribute.name == "linear_before_reset").i = 0
    compiled = fw.compile(file, weights=torch.int8)
    assert len(products_of_bytes(compiled)) == compiled.listing().count("matmul(") > 0
    assert 1e-3 < error(compiled(x), fw.compile(file)(x)) < 2 * ONE_PRODUCT


def test_a_narrow_input_keeps_its_faint_features():
    layer, x = nn.LSTM(24, 200).eval(), torch.randn(9, 2, 24)
    layer.weight_ih_l0.data[:, 0], x[..., 0] = 0, 1e4
    layer.weight_ih_l0.data[:100, 0] = 0.1
    compiled = fw.compile(export(layer, x), weights=torch.int8)
    assert "float16[800, 24]" in compiled.listing()
    assert error(compiled(x), layer(x)) < ONE_PRODUCT


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_narrow_input_keeps_weights_beyond_float16(size):
    model, x = nn.Sequential(nn.Linear(16, 200), nn.Linear(200, 200)), torch.randn(3, 1, 16)
    model[0].weight.data[:, 0] *= size
    x[..., 0] /= size
    compiled = fw.compile(export(model, x), weights=torch.int8)
    assert "bfloat16[" in compiled.listing()
    assert error(compiled(x), model(x)) < ONE_PRODUCT


@pytest.mark.parametrize("spoil", [torch.nan, torch.inf])
def test_weights_that_bytes_cannot_hold_stay_as_they_are(spoil):
    model, x = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32)), torch.randn(2, 1, 8)
    model[1].weight.data[3, 5] = spoil
    assert_same(fw.compile(export(model, x), weights=torch.int8)(x), model(x))


def test_float64_is_refused():
    layer = nn.GRU(3, 20).double().eval()
    for source in (layer, export(layer, torch.randn(2, 2, 3).double())):
        with pytest.raises(ValueError, match="this GRU is in float64"):
            fw.compile(source, weights=torch.int8)


def test_a_pickle_holds_only_the_bytes():
    layer, x = nn.LSTM(200, 200).eval(), torch.randn(12, 3, 200)
    compiled = fw.compile(export(layer, x), weights=torch.int8)
    stored = pickle.dumps(compiled)
    assert len(stored) < 0.3 * sum(weight.nbytes for weight in layer.parameters())
    assert_same(pickle.loads(stored)(x), compiled(x), 0)
