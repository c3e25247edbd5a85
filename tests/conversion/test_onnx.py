"""`fusewright audit` and `rescale` on ONNX files. ONNX Runtime judges them, one node at a time."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.stock import node_by_node
from tests.compiler.support import export, need, node, onnx_model, runtime
from tests.conversion.support import command, contents, refused
from tests.precision.models import Function, decoder, enlarge, gemma, linear, mlp, resnet, token_ids, translator


def error(found, expected):
    return np.nan_to_num(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected), nan=np.inf)


def stored(proto, tmp_path, **arrays):
    """The arguments that name the file, and its inputs."""
    need("onnx").save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **arrays)
    return [tmp_path / "model.onnx", *["--inputs", tmp_path / "inputs.npz"] * bool(arrays)]


def repaired(arguments, unseen):
    """The report, and the file's graph."""
    onnx, source, out = need("onnx"), arguments[0], arguments[0].with_name("out.onnx")
    before = source.read_bytes()
    report = command("rescale", *arguments, "-o", out).stdout
    assert source.read_bytes() == before
    old, new = onnx.load(source), onnx.load(out)
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    onnx.shape_inference.infer_shapes(new, check_type=True, strict_mode=True)
    expected = runtime(source).run(None, unseen)[0]
    assert error(runtime(out).run(None, unseen)[0], expected) < 1e-2
    assert error(node_by_node(out, unseen)[0], expected) < 1e-2
    command("audit", out, *arguments[1:])
    return report, new.graph


def normal(*shape):
    return torch.randn(shape).numpy()


@pytest.mark.parametrize("opset", [14, 17])
def test_a_layer_norm_as_one_node_or_written_out(opset, tmp_path):
    arguments = stored(export(mlp(), torch.randn(4, 8), dynamic={"x": [0]}, opset=opset), tmp_path, x=normal(16, 8))
    assert json.loads(command("audit", *arguments, "--json", status=1).stdout)["overflows"][0] == "/2/Gemm"
    report, graph = repaired(arguments, {"x": normal(5, 8)})
    assert "Every node is in float16" in report
    assert "not finite" in report
    assert {tensor.data_type for tensor in graph.initializer} == {need("onnx").TensorProto.FLOAT16}


def test_an_epsilon_moves_with_its_input(tmp_path):
    """Small inputs show it."""
    model = nn.Sequential(linear(8, 8, 1e6, bias=False), nn.LayerNorm(8, eps=1e9))
    arguments = stored(export(model, torch.randn(4, 8), dynamic={"x": [0]}), tmp_path, x=normal(16, 8))
    assert "1 eps" in repaired(arguments, {"x": normal(5, 8) / 30})[0]


@pytest.mark.parametrize("build", [resnet, decoder])
def test_convolutional_networks(build, tmp_path):
    arguments = stored(export(build(), torch.randn(1, 3, 8, 8), dynamic={}), tmp_path, x=normal(4, 1, 3, 8, 8))
    report, _ = repaired(arguments, {"x": normal(1, 3, 8, 8)})
    assert "3 of your 4 examples" in report
    assert "Every node is in float16" in report


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


@pytest.mark.parametrize("build", [lambda: translator().encoder, lambda: gemma(attn_implementation="eager")])
def test_text_models_need_no_inputs(build, tmp_path):
    ids, names = token_ids(), ["input_ids", "attention_mask"]
    mask = torch.ones_like(ids).index_fill(1, torch.tensor([7, 8]), 0)
    proto = export(Text(build()).eval(), ids, mask, names=names, dynamic={name: [0, 1] for name in names})
    report, _ = repaired(stored(proto, tmp_path), {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
    assert "positions or sizes need its digits" in report
    assert "MatMul" not in [line.split()[1] for line in report.splitlines() if "reaches" in line]


def test_only_what_no_scaling_fits_stays_in_float32(tmp_path):
    model = enlarge(nn.Sequential(linear(8, 8, 1e6), nn.ELU(), mlp()), {"2.0.weight": 1e-6})
    arguments = stored(export(model, torch.randn(4, 8), dynamic={"x": [0]}), tmp_path, x=normal(16, 8))
    report, _ = repaired(arguments, {"x": normal(5, 8)})
    assert [line.split()[0] for line in report.splitlines() if "reaches" in line] == [
        "/0/Gemm",
        "/1/Elu",
        "/2/2.0/Gemm",
    ]


def test_headroom_does_not_give_way_to_underflow(tmp_path):
    """In a written-out norm, the squares of one huge channel and of the rest barely fit float16 together."""
    norm = Function(lambda h: h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
    model = nn.Sequential(linear(8, 8, 1, bias=False), norm)
    model[0].weight.data[5] = 3e5 * torch.eye(8)[0]
    x = normal(16, 8)
    x[:, 0] = 1
    arguments = stored(export(model, torch.randn(4, 8), dynamic={"x": [0]}), tmp_path, x=x)
    repaired(arguments, {"x": 1.9 * x})


def test_inputs_and_outputs_beyond_float16(tmp_path):
    nodes = [node("Mul", ["x", "small"], ["a"]), node("Tanh", ["a"], ["b"]), node("Mul", ["b", "large"], ["y"])]
    proto = onnx_model(nodes, {"x": ["n"]}, ["y", "b", "small"], {"small": np.float32(1e-6), "large": np.float32(1e6)})
    arguments = stored(need("onnx").shape_inference.infer_shapes(proto), tmp_path, x=1e6 * normal(64))
    assert "2 of 3 nodes stay in float32" in repaired(arguments, {"x": 1e6 * normal(64)})[0]


def test_a_subgraph_stays_as_it_is(tmp_path):
    proto = need("onnx.parser").parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        branching (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float zero = {0}> {
            h = MatMul(x, w)
            top = ReduceMax<keepdims = 0>(h)
            positive = Greater(top, zero)
            z = If(positive) <
                then_branch = yes () => (float[n, 2] a) { a = MatMul(h, w) },
                else_branch = no () => (float[n, 2] b) { b = Neg(h) }>
            y = Relu(z)
        }""")
    assert "it has subgraphs" in repaired(stored(proto, tmp_path, x=normal(8, 2)), {"x": normal(3, 2)})[0]


def test_recurrent_layers(tmp_path):
    model = nn.Sequential(linear(8, 8, 3e5), enlarge(nn.GRU(8, 8), {"weight_ih": 3e-6}), Function(lambda pair: pair[0]))
    arguments = stored(export(model, torch.randn(4, 1, 8), dynamic={"x": [0]}), tmp_path, x=normal(12, 1, 8))
    assert "Every node is in float16" in repaired(arguments, {"x": normal(5, 1, 8)})[0]


def test_external_data_in_and_out(tmp_path, monkeypatch):
    need("onnx")
    model = nn.Sequential(linear(64, 64, 1e6), nn.LayerNorm(64), nn.Linear(64, 64))
    proto = export(model, torch.randn(4, 64), dynamic={"x": [0]})
    arguments = stored(proto, tmp_path, x=normal(1, 64))
    need("onnx").save(proto, arguments[0], save_as_external_data=True, location="weights")
    monkeypatch.setattr("fusewright.conversion.onnx.writing.MOST_BYTES", 10_000)
    (tmp_path / "out.onnx.data").write_text("someone's")
    assert "never overwritten" in refused(tmp_path, "rescale", *arguments, "-o", tmp_path / "out.onnx")
    (tmp_path / "out.onnx.data").unlink()
    assert "a variation" in repaired(arguments, {"x": normal(5, 64)})[0]
    assert contents(tmp_path).keys() == {"model.onnx", "weights", "inputs.npz", "out.onnx", "out.onnx.data"}
    assert (tmp_path / "out.onnx").stat().st_size < 10_000


def test_a_model_that_needs_more_digits_is_refused(tmp_path):
    nodes = [node("Add", ["x", "shift"], ["a"]), node("Sub", ["a", "shift"], ["y"])]
    arguments = stored(onnx_model(nodes, {"x": ["n"]}, ["y"], {"shift": np.float32(3e3)}), tmp_path, x=normal(64))
    assert "no good repair" in refused(tmp_path, "rescale", *arguments, "-o", tmp_path / "out.onnx")


def test_bad_input(tmp_path):
    source, *inputs = stored(export(mlp(), torch.randn(4, 8), dynamic={"x": [0]}), tmp_path, x=normal(4, 8))
    command("rescale", source, *inputs, "-o", half := tmp_path / "half.onnx")
    np.savez(tmp_path / "named.npz", y=normal(4, 8))
    np.savez(tmp_path / "wide.npz", x=normal(4, 9))
    (tmp_path / "cut.onnx").write_bytes(source.read_bytes()[:500])
    (tmp_path / "empty.onnx").touch()
    cases = [
        ("give --inputs FILE.npz, with examples of x float32[", [source]),
        ("--inputs holds y", [source, "--inputs", tmp_path / "named.npz"]),
        ("has the shape (4, 9)", [source, "--inputs", tmp_path / "wide.npz"]),
        ("already in half precision", [half, *inputs]),
        ("damaged", [tmp_path / "cut.onnx"]),
        ("damaged", [tmp_path / "empty.onnx"]),
        ("No such file", [tmp_path / "absent.onnx"]),
        ("--headroom must be", [source, *inputs, "--headroom", "0.5"]),
    ]
    for message, arguments in cases:
        assert message in refused(tmp_path, "rescale", *arguments, "-o", tmp_path / "out.onnx")
    assert "never overwritten" in refused(tmp_path, "rescale", source, *inputs, "-o", source)


def test_empty_inputs_are_refused_and_a_default_input_is_reported(tmp_path):
    onnx, proto = need("onnx"), export(mlp(), torch.randn(4, 8), dynamic={"x": [0]})
    weight = proto.graph.initializer[0]
    proto.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    rest = "-o", tmp_path / "out.onnx"
    assert "only empty ones" in command("rescale", *stored(proto, tmp_path, x=normal(0, 8)), *rest, status=1).stderr
    report = command("rescale", *stored(proto, tmp_path, x=normal(16, 8)), *rest).stdout
    assert f"such as {weight.name}, are now constants" in report


@pytest.mark.parametrize("k", [1, 3])
def test_a_scale_passes_through_top_k(k, tmp_path):
    nodes = [
        node("MatMul", ["x", "up"], ["large"]),
        node("TopK", ["large", "k"], ["least", "places"], largest=0),
        node("MatMul", ["least", "down"], ["y"]),
    ]
    constants = {"up": normal(8, 8) * 1e6, "k": np.int64([k]), "down": normal(k, 4) * 1e-6}
    model = need("onnx").shape_inference.infer_shapes(onnx_model(nodes, {"x": ["n", 8]}, ["y"], constants))
    report, _ = repaired(stored(model, tmp_path, x=normal(16, 8)), {"x": normal(5, 8)})
    assert "Every node is in float16" in report
