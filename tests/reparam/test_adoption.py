import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.reparam import caching
from fusewright.reparam.adoption import Outcome, adopt
from tests.reparam.layers import (
    COPIERS,
    TORCH_STYLES,
    build,
    gradients,
    stir,
    textbook,
    torch_hook,
    torch_parametrisation,
)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, None])
@pytest.mark.parametrize("style", TORCH_STYLES)
def test_the_kernel_takes_over_and_nothing_else_changes(style, dim, monkeypatch):
    layer, x = build("conv1d")
    expected = stir(style(layer, dim=dim))(x)
    expected_gradients, entries = gradients(expected, layer), layer.state_dict(keep_vars=True)

    assert adopt(layer) == [Outcome("weight", None)]
    assert adopt(layer) == []
    after = layer.state_dict(keep_vars=True)
    assert [(key, id(value)) for key, value in after.items()] == [(key, id(value)) for key, value in entries.items()]
    calls, kernel = [], caching.weight_norm
    monkeypatch.setattr(caching, "weight_norm", lambda *arguments: calls.append(1) or kernel(*arguments))
    assert_close(layer(x), expected)
    with fw.cached_weights(layer):
        assert_close(gradients(layer(x), layer), expected_gradients, rtol=1e-4, atol=1e-4)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("style", "remove"),
    [
        (torch_hook, nn.utils.remove_weight_norm),
        (torch_hook, fw.remove_weight_norm),
        (torch_parametrisation, lambda layer: parametrize.remove_parametrizations(layer, "weight")),
        (torch_parametrisation, fw.remove_weight_norm),
    ],
)
def test_torch_and_we_can_both_remove_it(style, remove):
    layer, x = build("linear")
    adopt(style(layer))
    expected = stir(layer)(x)
    remove(layer)
    assert (type(layer), type(layer.weight), len(layer._forward_pre_hooks)) == (nn.Linear, nn.Parameter, 0)
    assert_close(layer(x), expected)


@pytest.mark.parametrize("dim", [0, None])
@pytest.mark.parametrize("style", TORCH_STYLES)
def test_an_assigned_zero_weight_trains(style, dim):
    layer, x = build("linear")
    adopt(style(layer, dim=dim))
    layer.weight = torch.zeros(3, 5)
    assert_close(layer(x), layer.bias.expand(2, 3))
    assert gradients(layer(x), layer)[1].all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("copier", [*COPIERS, torch.jit.script])
def test_the_older_style_can_now_be_copied_and_scripted(copier):
    model, x = build("gru")
    expected = stir(torch_hook(model.layer, "weight_hh_l0"))(x)[0]
    adopt(model.layer)
    assert_close([model(x), copier(model)(x), model(x)], [expected] * 3)


def test_later_parametrisations_still_apply():
    layer, x = build("linear")
    expected = parametrize.register_parametrization(torch_parametrisation(layer), "weight", nn.Tanh())(x)
    assert adopt(layer) == [Outcome("weight", None)]
    assert_close(layer(x), expected)
    with pytest.raises(ValueError, match="parametrised too"):
        fw.remove_weight_norm(layer)


def test_what_is_left_has_a_reason():
    pruned = prune.identity(torch_hook(nn.Linear(2, 2)), "weight_v")
    subclassed = torch_parametrisation(nn.Linear(2, 2))
    norm = subclassed.parametrizations.weight[0]
    norm.__class__ = type("Own", (type(norm),), {})
    complex_valued = torch_parametrisation(nn.Linear(2, 2, dtype=torch.complex64))
    for layer, reason in ((pruned, "itself computed"), (subclassed, "Own is a subclass"), (complex_valued, "complex")):
        (outcome,) = adopt(layer)
        assert reason in outcome.left_because


@pytest.mark.parametrize("kind", ["conv1d", "linear", "cell"])
def test_the_weight_is_still_the_one_that_the_last_forward_used(kind):
    """VQGAN weighs its losses by their gradients at the last layer's weight."""
    name, (layer, x), found = "weight_ih" if kind == "cell" else "weight", build(kind), []
    stir(torch_hook(layer, name))
    for change in (lambda layer: layer, fw.accelerate):
        change(layer)(-x)
        loss = layer(x).square().sum() + getattr(layer, name).sum()
        found.append(torch.autograd.grad(loss, getattr(layer, name), retain_graph=True)[0])
        getattr(layer, name).retain_grad()
        loss.backward()
        found.append(getattr(layer, name).grad)
    assert_close(found[1:], found[:1] * 3)


def test_that_weight_is_never_stale_or_spent():
    layer, x = build("linear")
    fw.accelerate(torch_hook(layer))
    for change in (lambda: layer(x).sum().backward(), lambda: stir(layer), lambda: layer.weight_v.detach().mul_(2)):
        layer(x)
        change()
        expected = textbook(layer.weight_v, layer.weight_g)
        assert_close(layer.weight, expected)
        assert_close(*(torch.autograd.grad(weight.sum(), layer.weight_v) for weight in (layer.weight, expected)))


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("kind", ["conv1d", "gru"])
def test_the_parametrisation_can_now_be_saved_and_initialised(kind, copier):
    model, x = build(kind)
    path, name = ("layer", "weight_hh_l0") if kind == "gru" else ("", "weight")
    torch_parametrisation(model.get_submodule(path), name)
    keys, expected = list(model.state_dict()), stir(model)(x).detach()
    twin = copier(fw.accelerate(model))
    assert list(twin.state_dict()) == keys
    assert_close(twin(x), expected)
    nn.init.constant_(getattr(layer := twin.get_submodule(path), name), 0.25)
    changed = twin(x)
    parametrize.remove_parametrizations(layer, name)
    assert type(layer) is (fw.GRU if kind == "gru" else nn.Conv1d)
    assert_close(getattr(layer, name), torch.full_like(getattr(layer, name), 0.25))
    assert_close([twin(x), model(x)], [changed, expected])


@pytest.mark.parametrize("style", [*TORCH_STYLES, fw.apply_weight_norm, lambda layer: layer])
def test_the_parametrisation_loads_every_style_and_resets(style):
    (source, x), layer = build("conv1d"), fw.accelerate(torch_parametrisation(build("conv1d")[0]))
    layer.load_state_dict(stir(style(source)).state_dict())
    assert_close(layer(x), source(x))
    for each in (layer, plain := build("conv1d")[0]):
        torch.manual_seed(1)
        each.reset_parameters()
    assert_close(layer(x), plain(x))


def test_torchs_tools_for_parametrisations_still_work():
    layer, x = build("linear")
    expected = fw.accelerate(torch_parametrisation(layer))(x)
    with parametrize.cached():
        assert layer.weight is layer.weight
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert_close(layer.weight, textbook(*reversed(list(layer.parametrizations.parameters()))).tanh())
    with pytest.raises(RuntimeError, match="Tanh has no right_inverse"):
        nn.init.normal_(layer.weight)
    del layer.parametrizations.weight[1]
    with torch.no_grad():
        parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear
    assert_close(layer(x), expected)


def assign(layer, *_):
    layer.weight = layer.weight * 0.5


def write(layer, *_):
    with torch.no_grad():
        layer.weight[0].mul_(0.5)


def write_data(layer, *_):
    layer.weight.data *= 0.5


def in_forward(layer, change):
    def forward(x):
        change(layer)
        return nn.Linear.forward(layer, x)

    layer.forward = forward


PLACES = {
    "later hook": nn.Module.register_forward_pre_hook,
    "earlier hook": partial(nn.Module.register_forward_pre_hook, prepend=True),
    "forward hook": nn.Module.register_forward_hook,
    "forward": in_forward,
}


def three_calls(layer, call, x):
    ys = [call(x).sum() for _ in range(3)]
    return ys, layer.weight_g, layer.weight_v, gradients(ys[-1], layer) if ys[-1].requires_grad else ()


@pytest.mark.parametrize("change", [assign, write, write_data])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("how", ["hooked first", "training", "inference", "cached", "compiled"])
def test_a_change_to_the_weight_during_a_call_lasts_for_that_call(change, place, how):
    plain, x = build("linear")
    theirs, ours = torch_hook(copy.deepcopy(plain)), torch_hook(plain)
    for layer in (theirs, ours if how == "hooked first" else fw.accelerate(ours)):
        PLACES[place](layer, change)
    adopt(ours)
    assert type(ours) is not nn.Linear
    torch.compiler.reset()
    with torch.set_grad_enabled(how != "inference"), fw.cached_weights(ours) if how == "cached" else nullcontext():
        found = three_calls(ours, torch.compile(ours, backend="eager") if how == "compiled" else ours, x)
        assert_close(found, three_calls(theirs, theirs, x))


@pytest.mark.parametrize("change", [assign, write, write_data])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_call_recomputes_with_the_changed_weight(change, reentrant):
    def found(switch):
        layer = switch(torch_hook(copy.deepcopy(plain)))
        layer.register_forward_pre_hook(change)
        layer.forward = partial(checkpoint, lambda x: nn.Linear.forward(layer, x).sin(), use_reentrant=reentrant)
        layer(own := x.detach().requires_grad_()).sum().backward()
        return own.grad, layer.weight_g.grad, layer.weight_v.grad

    plain, x = build("linear")
    assert_close(found(fw.accelerate), found(lambda layer: layer))


def test_a_call_on_another_thread_keeps_its_weight_to_itself():
    layer, x = build("linear")
    expected, seen = fw.accelerate(torch_hook(layer)).weight.clone(), []
    layer.register_forward_pre_hook(assign)
    with ThreadPoolExecutor(1) as pool:
        layer.register_forward_pre_hook(lambda *_: seen.append(pool.submit(getattr, layer, "weight").result()))
        layer(x)
    assert_close(seen, [expected])


def test_a_hook_on_the_parametrisation_itself_runs():
    layer, x = fw.accelerate(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6, bias=False))), torch.ones(6)
    before = layer(x)
    layer.parametrizations.weight[0].register_forward_hook(lambda _, __, weight: 3 * weight)
    torch.testing.assert_close(layer(x), 3 * before)


@pytest.mark.parametrize("wrap", [fw.apply_weight_norm, lambda layer: fw.accelerate(nn.utils.weight_norm(layer))])
def test_a_layer_is_freed_without_the_cycle_collector(wrap):
    gc.disable()
    try:
        layer = wrap(nn.Linear(4, 4))
        layer(torch.ones(4)).sum().backward()
        alive = weakref.ref(layer)
        del layer
        assert alive() is None
    finally:
        gc.enable()
