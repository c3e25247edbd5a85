"""A rescaled model under torch's compilers, exporters and transforms."""

import io
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.utils.flop_counter import FlopCounterMode

import fusewright as fw
from tests.precision.models import (
    Function,
    assert_same,
    language_model,
    lora,
    mlp,
    require,
    run,
    token_ids,
    with_original,
)


@pytest.fixture(scope="module")
def rescaled_llama():
    """Tracing is slow, and a third layer would only repeat the first."""
    torch.manual_seed(0)
    return with_original(language_model(num_hidden_layers=2), {"input_ids": token_ids()})


def test_torch_compile_checks_as_it_traces(llama):
    (model, original), ids = llama, token_ids()
    inputs = {"inputs_embeds": original.model.embed_tokens(ids).detach()}
    assert_same(run(torch.compile(model, backend="eager", fullgraph=True), inputs), run(original, inputs))
    backbone = torch.compile(model.model, backend="eager", fullgraph=True, dynamic=True)
    assert_same(backbone(ids).last_hidden_state, original.model(ids).last_hidden_state)
    with pytest.raises(ValueError, match="adapter"):
        torch.compile(lora(model, ["o_proj"]), backend="eager")(ids)


@pytest.mark.parametrize("how", ["forward", "layers"])
def test_compiled_generation(llama, how):
    model, ids = llama[0], token_ids()
    if how == "forward":
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    for layer in model.model.layers if how == "layers" else ():
        layer.compile(backend="eager", fullgraph=True)
    assert_same(*(each.generate(ids, max_new_tokens=3, cache_implementation="static") for each in llama))


@pytest.mark.parametrize("strict", [False, True])
def test_export(llama, strict):
    (model, original), ids = llama, token_ids()
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    program = torch.export.export(model.model, (ids,), {"use_cache": False}, dynamic_shapes=shapes, strict=strict)
    ids = token_ids(12)
    assert_same(program.module()(ids, use_cache=False).last_hidden_state, original.model(ids).last_hidden_state)


def test_tracers_that_would_drop_the_check_are_refused():
    model, *_ = with_original(mlp(), torch.randn(4, 8))
    with pytest.raises(ValueError, match="Trace or export"):
        torch.jit.script(model)
    with pytest.raises(ValueError, match="Trace the original"):
        torch.fx.symbolic_trace(Function(model))


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.position, self.norm = nn.Linear(8, 8), nn.Parameter(1e5 * torch.randn(8)), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.linear(x) + self.position)


def test_fx_is_refused_at_a_root_that_holds_a_scaled_weight():
    model, original, plan = with_original(Positioned(), x := torch.randn(4, 8))
    assert repr(model).startswith("Positioned(")
    for root in (model, model.linear, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="Trace the original"):
            torch.fx.symbolic_trace(root)
    plan.undo(model)
    assert_same(torch.fx.symbolic_trace(model)(x), original(x))


def test_a_transform_of_weights_that_are_read_in_parts(llama):
    def gradient(model, ids):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        found = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, ids).logits.sum())(weights)
        return found["model.layers.0.self_attn.q_proj.weight"]

    ids = token_ids()
    assert_same(*(gradient(each, ids) for each in llama))


def test_sharded_weights_are_refused():
    model, *_ = with_original(mlp(), x := torch.randn(4, 8))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        require("torch.distributed.fsdp").fully_shard(model[2])
        for call in (lambda: model(x), model.state_dict):
            with pytest.raises(ValueError, match="sharded"):
                call()
    finally:
        distributed.destroy_process_group()


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        return model(x), counter.get_total_flops()


def through_onnx(model, x):
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    return torch.from_numpy(require("onnxruntime").InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0])


TOOLS = {
    "fw.compile": lambda model, x: fw.compile(model, x)(x),
    "fw.compile of a layer": lambda model, x: fw.compile(model[2])(x.repeat(1, 2)) / 1e3,
    "fw.compile, pickled": lambda model, x: pickle.loads(pickle.dumps(fw.compile(model, x)))(x),
    "fw.compile of an export": lambda model, x: fw.compile(torch.export.export(model, (x,)))(x),
    "export of a holder": lambda model, x: torch.export.export(Function(model), (x,)).module()(x),
    "torch.compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x),
    "trace of a holder": lambda model, x: torch.jit.trace(Function(model), x)(x),
    "onnx": through_onnx,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacobian": lambda model, x: torch.func.jacrev(model)(x[0]),
    "functional_call": lambda model, x: torch.func.functional_call(model, model.state_dict(), x),
    "flops": counted,
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools(tool):
    model, original, _ = with_original(mlp(), x := torch.randn(4, 8))
    torch.testing.assert_close(TOOLS[tool](model, x), TOOLS[tool](original, x), atol=1e-4, rtol=1e-4)
    assert_same(model[:3](x), original[:3](x))
