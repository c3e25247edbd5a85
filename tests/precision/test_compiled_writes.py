"""Code from `torch.compile` refuses a written weight as an eager call does, and reads none that is unwritten."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.precision.models import Function, Residual, assert_same, enlarge, linear, lora, mlp, settle, token_ids
from tests.precision.writing import WRITES, refused, rescaled, step


@pytest.fixture
def compiled():
    """`torch.compile`, with a backend that takes the writable address of every input, as Inductor's kernels do."""

    def backend(graph, examples):
        compile.graphs += 1
        return lambda *args: ([each.data_ptr() for each in args if torch.is_tensor(each)], graph(*args))[1]

    def compile(function, **options):
        return torch.compile(function, backend=backend, **options)

    compile.graphs = 0
    torch.compiler.reset()
    yield compile
    torch.compiler.reset()  # after an error, Dynamo would go on skipping the guards' code


def breaking(x):
    torch._dynamo.graph_break()
    return x


CHANGES = {name: lambda model, write=write: write(model[2].weight) for name, write in WRITES.items()} | {
    "replaced": lambda model: setattr(model[2], "weight", nn.Parameter(2 * model[2].weight)),
    "eps": lambda model: setattr(model[3], "eps", 1e-5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_change_after_tracing(compiled, mode, change):
    model, x = rescaled()
    call = mode()(compiled(model))
    call(x), call(x)
    change(model)
    with refused():
        call(x)


@torch.no_grad()
def test_a_write_that_is_taken_back_in_a_model_whose_graph_breaks(compiled):
    original, x = mlp().insert(3, Function(breaking)), torch.randn(4, 8)
    fw.rescale(model := copy.deepcopy(original), x)
    call, entry = compiled(model), model[2].weight[3, 9].item()
    for _ in range(2):
        assert_same(call(x), original(x))
        WRITES["data"](model[2].weight)
        with refused():
            call(x)
        model[2].weight.data[3, 9] = entry


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("part", ["all", "layers"])
def test_unwritten_weights_are_not_read(compiled, reads, part, is_frozen):
    model, x = rescaled()
    expected = model.requires_grad_(not is_frozen)(x)
    for layer in model if part == "layers" else ():
        layer.forward = compiled(layer.forward)
    with torch.set_grad_enabled(is_frozen and part == "layers"):
        call = compiled(model, fullgraph=True) if part == "all" else model
        call(x), call(x), reads.reset_mock()
        assert_same(call(x), expected)
        assert_same(model(x), expected)
    assert not reads.called


def test_training_and_loading_compile_nothing_again(compiled):
    model, x = rescaled()
    twin, state, call = copy.deepcopy(model), copy.deepcopy(model.state_dict()), compiled(model, fullgraph=True)
    for _ in range(3):
        step(call, x, torch.optim.SGD(model.parameters(), 0.1))
        step(twin, x, torch.optim.SGD(twin.parameters(), 0.1))
        with torch.no_grad():
            assert_same(call(x), twin(x))
    for each in (model, twin):
        each.load_state_dict(copy.deepcopy(state), assign=True)
    assert_same(call(x), twin(x))
    assert compiled.graphs == 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_second_plan_and_its_undoing(compiled, is_compiled):
    original, x, hidden = mlp(), torch.randn(4, 8), torch.randn(4, 16)
    fw.rescale(model := copy.deepcopy(original), x)
    call = compiled(model[2], fullgraph=True) if is_compiled else model[2]
    assert_same(call(hidden), original[2](hidden))
    plan = fw.rescale(model, x, headroom=256)
    assert "2.bias" in [change.name for change in plan]
    assert_same(call(hidden), original[2](hidden))
    plan.undo(model)
    assert_same(call(hidden), original[2](hidden))


@torch.inference_mode()
def test_a_model_recovers_from_every_refusal(compiled):
    with torch.inference_mode(False):
        fw.rescale(model := copy.deepcopy(original := mlp()), x := torch.randn(4, 8))
    call = compiled(model)
    for _ in range(3):
        assert_same(call(x), original(x))
        WRITES["data"](model[2].weight)
        with refused():
            call(x)
        model.load_state_dict(original.state_dict())


def test_statistics_that_train_after_a_graph_break(compiled):
    x = torch.randn(32, 8)
    original = settle(nn.Sequential(linear(8, 8, 1e6), Function(breaking), nn.BatchNorm1d(8)), x)
    fw.rescale(model := copy.deepcopy(original), x)
    for each, call in ((model, compiled(model)), (original, original)):
        call(x), each.train(), call(x + 1), call(x + 2), each.eval()
    assert_same(model(x), original(x))


class HandWrittenNorm(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.mean(0), self.momentum), self.running_var.lerp_(x.var(0), self.momentum)
        return (x - self.running_mean) / (self.running_var + self.eps).sqrt()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, HandWrittenNorm])
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@torch.no_grad()
def test_a_write_to_statistics_in_the_graph_that_trains_them(compiled, kind, order):
    x = torch.randn(32, 8)
    original = settle(nn.Sequential(linear(8, 8, 1e6), kind(8)), x)
    fw.rescale(model := copy.deepcopy(original), x)
    twice = compiled(lambda model: (model(x + 1), model(x + 2))[1], fullgraph=True)
    for _ in range(2):
        assert_same(twice(model.train()), twice(original.train()))
    steps = [lambda: model[1].running_mean.data.copy_(original[1].running_mean), lambda: model(x)][::order]
    with refused():
        compiled(lambda: [each() for each in steps])(), model(x)


@torch.no_grad()
def test_like_layers_share_a_graph(compiled):
    blocks = [Residual(nn.LayerNorm(8), linear(8, 8, 1e6)) for _ in range(4)]
    original, x = nn.Sequential(linear(8, 8, 1e6), *blocks, nn.LayerNorm(8)), torch.randn(4, 8)
    fw.rescale(model := copy.deepcopy(original), x)
    for block in model[1:-1]:
        block.forward = compiled(block.forward, fullgraph=True)
    assert_same(model(x), original(x))
    assert compiled.graphs == 1


@pytest.mark.parametrize("path", ["", "2"])
def test_a_forward_that_was_compiled_before_rescaling(compiled, path):
    model, x = copy.deepcopy(original := mlp()), torch.randn(4, 8)
    model.get_submodule(path).forward = compiled(model.get_submodule(path).forward)
    assert fw.audit(model, x).overflows == ["2"]
    fw.rescale(model, x)
    assert_same(model(x), original(x))
    assert model.half()(x.half()).isfinite().all()


def test_a_forward_that_closes_over_the_model_is_refused():
    forward = (model := mlp()).forward
    model.forward = lambda x: forward(x)
    for function in (fw.audit, fw.rescale):
        with pytest.raises(ValueError, match="closes over"):
            function(model, torch.randn(4, 8))


def test_a_graph_that_also_records_a_call_gives_its_gradient(compiled):
    def loss(model, x):
        with torch.no_grad():
            target = model(x + 1)
        with torch.enable_grad():
            return (model(x) * target).sum()

    model, x = rescaled()
    with torch.no_grad():
        losses = [function(model, x) for function in (compiled(loss, fullgraph=True), loss)]
    assert_same(*(torch.autograd.grad(each, model[2].weight)[0] for each in losses))


INSIDE = {
    "in place": lambda model: model[2].weight.mul_(2),
    "data": lambda model: model[2].weight.data[3].mul_(2),
    "new memory": lambda model: setattr(model[2].weight, "data", 2 * model[2].weight),
    "foreach": lambda model: torch._foreach_lerp_([model[2].weight], [2 * model[2].weight], 0.1),
    "aten": lambda model: torch.ops.aten._foreach_add_.Scalar([model[2].weight.data], 1),
    "out": lambda model: torch.add(model[2].bias, 1, out=model[2].bias),
    "item": lambda model: model[2].weight.data.__setitem__(3, 1),
    "eps": CHANGES["eps"],
}


@pytest.mark.parametrize("change", INSIDE.values(), ids=INSIDE)
@torch.no_grad()
def test_a_change_inside_the_graph(compiled, change):
    model, x = rescaled()
    with refused():
        compiled(lambda x: (change(model), model(x)))(x)
    torch.compiler.reset()
    model, x = rescaled()
    compiled(lambda x: (model(x), change(model)), fullgraph=True)(x)
    with refused():
        model(x)


@torch.no_grad()
def test_a_view_of_a_weight_that_a_graph_returns_is_watched(compiled):
    model, x = rescaled()
    _, row = compiled(lambda x: (model(x), model[2].weight[3]), fullgraph=True)(x)
    model(x), row.data.mul_(2)
    with refused():
        model(x)


def test_a_functional_call_inside_the_graph(compiled):
    model, x = rescaled()
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    call = compiled(lambda weights: torch.func.functional_call(model, weights, x))
    assert_same(call(weights), model(x))
    with refused():
        call(weights | {"2.weight": 2 * weights["2.weight"]})


@torch.no_grad()
def test_an_adapter_that_had_to_be_zero(compiled, llama):
    adapted, ids = enlarge(lora(llama[0], ["o_proj"]), {"lora_B": 0}), token_ids()
    call = compiled(adapted, fullgraph=True)
    call(input_ids=ids)
    next(each for name, each in adapted.named_parameters() if "lora_B" in name).data[4, 1] = 1
    with pytest.raises(RuntimeError, match="adapter"):
        call(input_ids=ids)


@torch.no_grad()
def test_dynamos_cache_does_not_keep_the_weights(compiled):
    model, x = rescaled()
    compiled(model)(x)
    memory = weakref.ref(model[2].weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None
