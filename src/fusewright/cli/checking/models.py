"""Compiled models and `scan`, against the torch code that they were made from."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.cli.checking.agreement import Check, assert_close, assert_same_with_gradients

_FEATURES, _WIDTH = 5, 144  # int8 leaves layers of up to 128 inputs in float16
_STEPS, _BATCH = 9, 16
_INT8_ERROR = 0.02  # relative, in norm; 8 bits cost this model about half of that


def checks() -> Iterator[tuple[str, Check]]:
    yield "compile, a module", _module
    yield "compile, a module in int8", _module_in_int8
    if importlib.util.find_spec("onnx"):
        yield "compile, ONNX", _onnx
    yield "scan", _scan


class _Listener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.gru = nn.Conv1d(_FEATURES, _WIDTH, 3), nn.GRU(_WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(self.conv(x).tanh().permute(2, 0, 1))[0]).softmax(-1)

    def to_onnx(self) -> Any:
        from onnx import TensorProto, helper, numpy_helper

        def gates(name: str) -> Tensor:
            reset, update, new = self.gru.get_parameter(name).chunk(3)
            return torch.cat([update, reset, new])[None]

        weights = dict(self.named_parameters(), w=gates("weight_ih_l0"), r=gates("weight_hh_l0"))
        weights |= {"b": torch.cat([gates("bias_ih_l0"), gates("bias_hh_l0")], 1), "head.weight": self.head.weight.T}
        nodes = [
            helper.make_node("Conv", ["x", "conv.weight", "conv.bias"], ["filtered"]),
            helper.make_node("Tanh", ["filtered"], ["bounded"]),
            helper.make_node("Transpose", ["bounded"], ["steps"], perm=[2, 0, 1]),
            helper.make_node("GRU", ["steps", "w", "r", "b"], ["states"], hidden_size=_WIDTH, linear_before_reset=1),
            helper.make_node("MatMul", ["states", "head.weight"], ["products"]),
            helper.make_node("Add", ["products", "head.bias"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["y"]),
        ]
        graph = helper.make_graph(
            nodes,
            "listener",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", _FEATURES, "steps"])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(weight.detach().numpy(), name) for name, weight in weights.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _module() -> None:
    model = _Listener().eval()
    assert_close(*_logarithms(fw.compile(model), model))


def _module_in_int8() -> None:
    model = _Listener().eval()
    found, expected = _logarithms(fw.compile(model, weights=torch.int8), model)
    error = float((found - expected).std() / expected.std())
    if not error < _INT8_ERROR:
        raise AssertionError(f"its relative error is {error:.1%}")


def _onnx() -> None:
    model = _Listener().eval()
    found, expected = _logarithms(fw.compile(model.to_onnx()), model)
    assert_close(found[:, 0], expected)  # ONNX has an axis for the direction


def _logarithms(compiled: fw.CompiledModel, model: nn.Module) -> tuple[Tensor, Tensor]:
    """Of both results, since an error would hide in probabilities this small."""
    x = torch.randn(_BATCH, _FEATURES, _STEPS)
    return compiled(x).log(), model(x).detach().log()


def _scan() -> None:
    gates = nn.Sequential(nn.Linear(_FEATURES + _WIDTH, 2 * _WIDTH), nn.LayerNorm(2 * _WIDTH))

    def cell(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        update, candidate = gates(torch.cat([x, h], -1)).chunk(2, -1)
        h = torch.lerp(candidate.tanh(), h, update.sigmoid())
        return h, h

    xs, first = torch.randn(_STEPS, _BATCH, _FEATURES, requires_grad=True), torch.randn(_BATCH, _WIDTH)
    states = [first]
    for x in xs:
        states.append(cell(x, states[-1])[1])
    leaves = [xs, *gates.parameters()]
    assert_same_with_gradients(fw.scan(cell, xs, first), [torch.stack(states[1:]), states[-1]], leaves, leaves)
