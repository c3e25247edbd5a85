"""What lies around a module: closures, hooks, globals, generators, and Dynamo's own state."""

import copy
import gc
import random
import re
import weakref

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.modules.support import Interrupted, Keeper, follows, in_an_attribute
from tests.compiler.support import assert_same, is_native


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.out = nn.Dropout(), nn.Linear(4, 3)
        layers = [self.drop, self.out]
        self.head = lambda y: self.out(self.drop(y))
        self.second = lambda y, out=self.out: layers[1](layers[0](y)) + out(y)

    def forward(self, x):
        return self.head(x) + self.second(x)


def test_a_lambda_that_holds_the_source_is_frozen_too():
    model, x = Closing(), torch.randn(3, 4)
    compiled, expected = fw.compile(model, x), 3 * model.out(x)
    model.out.weight.data.zero_()
    assert_same([compiled(x), copy.deepcopy(compiled)(x)], [expected] * 2)
    assert model.training


def test_a_lambda_that_reaches_the_source_through_a_global_is_refused(monkeypatch):
    model = Closing()
    monkeypatch.setitem(globals(), "SOURCE", model)
    model.head = lambda y: SOURCE.out(y)  # noqa: F821
    with pytest.raises(ValueError, match="the global 'SOURCE'"):
        fw.compile(model)


def test_a_hook_fires_at_every_call_and_at_no_other_time():
    model, features = Keeper(lambda self, x: self.out(self.gru(x)[0])), []
    model.gru.register_forward_hook(lambda layer, args, output: features.append(output[0]))
    compiled, inputs = fw.compile(model, torch.randn(3, 2, 4)), torch.randn(15, 3, 2, 4)
    assert not features
    for x in inputs:
        compiled(x)
    assert_same(list(features), [model.gru.forward(x)[0] for x in inputs])


GAIN = 2.0


def test_globals_closures_and_class_attributes_are_read_at_each_call(monkeypatch):
    shift = 1.0
    monkeypatch.setattr(Keeper, "power", 1, raising=False)
    model, x = Keeper(lambda self, x: (x * GAIN + shift) ** self.power), torch.randn(3)
    compiled = fw.compile(model, x)
    for change in ("nothing", "global", "closure", "class"):
        if change == "global":
            monkeypatch.setitem(globals(), "GAIN", 3.0)
        shift += change == "closure"
        Keeper.power += change == "class"
        for _ in range(2):
            assert_same(compiled(x), model(x))
        for _ in range(2):
            assert_same(compiled.run({"x": x.numpy()}), model(x))


@pytest.mark.parametrize("name", ["__main__", "loaded_by_hand"])
def test_the_globals_of_a_file_that_was_not_imported(name):
    exec("def f(self, x):\n global seen\n if len(x) == 1: seen = x\n return x * gain", scope := {"__name__": name})
    compiled = fw.compile(Keeper(scope["f"]))
    for scope["gain"], size in (2.0, 3), (2.0, 3), (3.0, 3), (3.0, 1):
        assert_same(compiled(x := torch.randn(size)), x * scope["gain"])
    assert scope["seen"] is x
    assert is_native(compiled), repr(compiled)


def test_a_hook_on_all_modules_fires_while_it_is_registered():
    model, x, seen = nn.Sequential(nn.Linear(4, 3)), torch.randn(4), []
    compiled = fw.compile(model, x)
    compiled(x), compiled(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(y)):
        compiled(x)
    compiled(x)
    assert_same(seen, [model(x)] * 2)


def test_random_numbers_follow_the_generators_and_compiling_draws_none():
    def noisy(self, x):
        torch.rand(2)
        return x + torch.randn(x.shape) + random.random() + nn.functional.dropout(x, 0.5)

    model, x, results = Keeper(noisy), torch.ones(3, 4), []
    for make in (lambda: fw.compile(model, x), lambda: model):
        torch.manual_seed(1), random.seed(1)
        function = make()
        results.append([function(x), function(x), torch.rand(1)])
    assert_same(*results)


def test_dynamos_settings_and_caches_are_the_users():
    from torch._dynamo import config, eval_frame, pgo

    graphs, x = [], torch.randn(3, 2, 4)
    theirs = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    theirs(x)
    with config.patch(recompile_limit=1, error_on_recompile=True, replay_side_effects=False):
        before = config.get_config_copy(), copy.deepcopy(pgo.get_code_state())
        model = Keeper(in_an_attribute)
        compiled, broken = fw.compile(model), fw.compile(Interrupted())
        follows(compiled, model)
        broken(x)
        assert (config.get_config_copy(), pgo.get_code_state()) == before
    theirs(x)
    assert len(graphs) == 1
    assert not eval_frame._debug_get_cache_entry_list(Interrupted.forward.__code__)


@pytest.mark.parametrize("make", [lambda: Keeper(in_an_attribute), Interrupted])
def test_a_model_that_is_dropped_is_freed(make):
    compiled = fw.compile(make())
    compiled(torch.randn(3, 2, 4))
    parts = [weakref.ref(part) for part in (compiled.runner._module, compiled.runner._model.start.gru.weight_hh_l0)]
    parts.append(weakref.ref(compiled.runner._module.gru.weight_hh_l0))
    del compiled
    gc.collect(), gc.collect()
    assert [part() for part in parts] == [None] * 3


@pytest.mark.parametrize("change", ["accelerate", "rescale", "scale_layers"])
def test_models_that_the_other_families_have_changed(change):
    model, x = (
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4), nn.GRUCell(4, 3)),
        torch.randn(5, 4),
    )
    model[0].weight.data *= 1e5
    model[1].running_var *= 1e10
    if change == "accelerate":
        nn.utils.parametrizations.weight_norm(model[3])
        fw.accelerate(model.eval())
    elif change == "rescale":
        fw.rescale(model.eval(), x)
    else:
        fw.scale_layers(model.eval(), {"0": ("CONST", 2.0**-8)}, x)
    compiled = fw.compile(model, x)
    assert_same(compiled(x), model(x))
    assert is_native(compiled), repr(compiled)
    assert re.findall(r"graph\((.*)\):", repr(compiled)) == ["input: float32[input_0, 4]"]  # and no weight
