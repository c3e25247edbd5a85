"""Optimisers, rescaled adapters and the model's own calls may write to scaled tensors, and let no other write in."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusewright as fw
from tests.precision.models import assert_same, language_model, linear, lora, settle, token_ids
from tests.precision.writing import WRITES, refused, reloaded, rescaled, step


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
def test_an_optimiser_may_write_and_nothing_else(kind):
    model, x = rescaled()
    twin, weight, optimiser = copy.deepcopy(model), model[2].weight.clone(), kind(model.parameters(), 1e-2)
    for _ in range(2):
        step(model, x, optimiser)
    assert not torch.equal(model[2].weight, weight)
    twin.load_state_dict(model.state_dict())
    assert_same(reloaded(twin)(x), model(x))
    torch.testing.assert_close(copy.deepcopy(model).half()(x.half()).float(), model(x), rtol=0, atol=0.02)
    WRITES["data"](model[2].weight)
    with refused():
        model(x)


def test_a_step_does_not_hide_an_earlier_write():
    model, x = rescaled()
    model(x).sum().backward()
    WRITES["data"](model[2].weight)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    with refused():
        model(x)


def test_a_step_that_raises_lets_no_later_write_in():
    model, x = rescaled()
    optimiser = torch.optim.LBFGS(model.parameters())
    with pytest.raises(ZeroDivisionError):
        optimiser.step(lambda: 1 / 0)
    model(x)
    WRITES["data"](model[2].weight)
    optimiser.step(closure=lambda: torch.zeros(()))
    with refused():
        model(x)


def test_a_step_on_a_copy_that_was_never_called():
    model, x = rescaled()
    twin = copy.deepcopy(model)
    model(x).square().mean().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        ours.grad = theirs.grad
    assert_same(*((torch.optim.AdamW(each.parameters(), 0.1).step(), each(x))[1] for each in (twin, model)))


def test_an_optimiser_around_another_with_tied_weights():
    class Shrinking(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()
            for weight in self.param_groups[0]["params"]:
                weight.data *= 0.99

    model, ids = language_model(tie_word_embeddings=True), token_ids()
    fw.rescale(model, ids)
    model(ids, labels=ids).loss.backward()
    Shrinking(torch.optim.SGD(model.parameters(), 1e-6)).step()
    assert model.bfloat16()(ids).logits.isfinite().all()


def test_an_adapter_that_was_rescaled_too_may_merge_and_nothing_else():
    model, ids = lora(language_model(), ["down_proj"]), token_ids()
    fw.rescale(model, {"input_ids": ids})
    expected = model(input_ids=ids).logits
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        torch.testing.assert_close(model(input_ids=ids).logits, expected, rtol=1e-3, atol=1e-3)
    for name, weight in model.base_model.model.model.layers[1].mlp.down_proj.named_parameters():
        if "lora" in name:
            WRITES["new memory"](weight)
    with refused():
        copy.deepcopy(model).merge_and_unload()(input_ids=ids)
    model.merge_adapter()
    with refused():
        model(input_ids=ids)


@pytest.mark.parametrize(
    "write", [nn.BatchNorm1d.reset_running_stats, lambda norm: setattr(norm, "running_var", torch.ones(8))]
)
def test_statistics_are_written_by_their_model_alone(write):
    x = torch.randn(32, 8)
    original = settle(nn.Sequential(linear(8, 8, 1e6), nn.BatchNorm1d(8)), x)
    fw.rescale(model := copy.deepcopy(original), x)
    written = copy.deepcopy(model)
    written(x), write(written[1])
    for mode in (False, True):
        with refused():
            written.train(mode)(x)

    for each in (model, original):
        for _ in range(2):
            each.load_state_dict(each.state_dict())
            each.train()(x + 1)
    assert_same(model.eval()(x), original.eval()(x))


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def counted(model, x):
    with FlopCounterMode(display=False):
        return model(x)


TRAINING_CALLS = {
    "eager": lambda model, x: model(x),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "checkpointed": checkpointed,
    "both": lambda *args: torch.compile(checkpointed, backend="aot_eager", fullgraph=True)(*args),
    "counted": counted,
}


@pytest.mark.parametrize("call", TRAINING_CALLS.values(), ids=TRAINING_CALLS)
def test_statistics_are_still_checked_after_training(call):
    x = torch.randn(32, 8)
    original = settle(nn.Sequential(linear(8, 8, 1e6), nn.BatchNorm1d(8)), x)
    fw.rescale(model := copy.deepcopy(original), x)
    fresh, original[1].momentum, model[1].momentum = copy.deepcopy(model), 0.5, 0.5
    for each in (model, original):
        for shift in range(3):
            call(each.train(), x + shift).sum().backward()
    written = copy.deepcopy(model)
    fresh.load_state_dict(written.state_dict())
    torch.testing.assert_close(fresh(x), original.eval()(x))
    model[1].running_var.data.copy_(original[1].running_var)
    with refused():
        model.eval()(x)


def test_a_later_rank_takes_statistics_only_from_a_broadcast():
    x = torch.randn(32, 8)
    fw.rescale(model := settle(nn.Sequential(linear(8, 8, 1e6), nn.BatchNorm1d(8)), x), x)
    first = copy.deepcopy(model)
    model.train()(x + 1), first.train()(x + 2)
    model[1].running_mean.copy_(first[1].running_mean)
    with refused():
        model(x)
    with mock.patch("fusewright.precision.writers.ddp_has_overwritten_buffers", return_value=True):
        assert_same(model(x), first(x))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
def test_one_batch_norm_that_is_switched_to_training(wrap):
    x = torch.randn(32, 8)
    original = settle(nn.Sequential(linear(8, 8, 1e6), nn.BatchNorm1d(8)), x)
    fw.rescale(model := copy.deepcopy(original), x)
    for each, call in ((model, wrap(model)), (original, original)):
        call(x), each[1].train(), call(x + 1), call(x + 2), each.eval()
    assert_same(model(x), original(x))
