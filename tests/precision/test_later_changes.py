"""A rescaled model that is changed afterwards gives what the original would, or is refused."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fusewright as fw
from tests.precision.models import (
    assert_same,
    enlarge,
    linear,
    mlp,
    require,
    run,
    snapshot,
    token_ids,
    with_original,
)


def test_rescaling_twice_and_undoing_both():
    model, original, first = with_original(mlp(), x := torch.randn(4, 8))
    second = fw.rescale(model, x, headroom=64)
    assert len(second)
    assert_same((model(x), model[:3](x)), (original(x), original[:3](x)))
    assert_same(second.undo(model)[:3](x), original[:3](x))
    assert b"fusewright" not in pickle.dumps(first.undo(model))
    assert snapshot(model) == snapshot(original)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[2].weight.data.add_(1),
        lambda model: model[2].weight.data[15].fill_(1),
        lambda model: model[2].weight.data[:, 5].fill_(1),
        lambda model: model[2].bias.data[15].fill_(1),
        lambda model: setattr(model[2], "bias", nn.Parameter(torch.ones(16))),
        lambda model: prune.l1_unstructured(model[2], "bias", 0.5),
        lambda model: model.__setitem__(2, nn.Linear(16, 16)),
        lambda model: model.insert(3, nn.Tanh()),
        lambda model: setattr(model[3], "eps", 1e-5),
    ],
)
def test_a_change_whose_scale_is_unknown_is_refused(change):
    model, x = mlp(), torch.randn(4, 8)
    fw.rescale(model, x)
    model(x)
    change(model)
    with pytest.raises(ValueError, match="rescale"):
        model(x)


def test_changes_that_keep_the_scale(llama):
    ids = token_ids()
    for model in llama:
        model(ids)
        model.resize_token_embeddings(72)
        model.model.layers[0].self_attn.q_proj.weight.data *= 3
        del model.model.layers[2]
    assert_same(*(run(model, ids)[..., :64] for model in llama))
    torch.testing.assert_close(*(run(model, ids) for model in llama), rtol=1e-3, atol=1e-3)
    assert_same(*(run(model.bfloat16().double().to("cpu", torch.float32), ids)[..., :64] for model in llama))


def test_new_tokens_at_the_plain_scale_are_refused(llama):
    model, ids = llama[0], token_ids()
    model(ids)
    model.resize_token_embeddings(72, mean_resizing=False)
    with pytest.raises(ValueError, match="written or replaced since"):
        model(ids)


@pytest.mark.parametrize("is_called_before", [False, True])
def test_one_token_that_is_written_at_the_plain_scale_is_refused(llama, is_called_before):
    (model, original), ids = llama, token_ids()
    if is_called_before:
        model(ids)
    model.get_input_embeddings().weight.data[61] = original.get_input_embeddings().weight.data[3]
    with pytest.raises(ValueError, match="written or replaced since"):
        model(ids)


def test_weight_norm_can_be_removed_afterwards():
    model, original, _ = with_original(fw.apply_weight_norm(mlp()), x := torch.randn(4, 8))
    model(x)
    assert_same(*(fw.remove_weight_norm(each)[:3](x) for each in (model, original)))
    model.load_state_dict(original.state_dict())
    assert_same(model(x), original(x))


def test_a_parametrisation_that_is_removed_afterwards_is_refused():
    layer = nn.utils.parametrizations.weight_norm(linear(8, 8, 1e6, bias=False))
    with_original(nn.Sequential(layer, nn.LayerNorm(8)), x := torch.randn(4, 8))
    with pytest.raises(ValueError, match="weight was scaled"):
        fw.remove_weight_norm(layer)(x)


def test_a_recurrent_layer_can_be_accelerated_afterwards():
    model = nn.Sequential(linear(8, 8, 3e5), enlarge(nn.GRU(8, 8), {"weight_ih": 3e-6})).eval()
    model, original, _ = with_original(model, x := torch.randn(4, 8))
    assert isinstance(fw.accelerate(model)[1], fw.GRU)
    torch.testing.assert_close(model(x), original(x))


def test_offloaded_weights_are_refused(llama):
    with pytest.raises(ValueError, match="offloaded"):
        require("accelerate").cpu_offload(llama[0], "cpu")(token_ids())


def test_it_can_still_be_trained_with_checkpoints(llama):
    ids = token_ids()
    for model in llama:
        model.train().gradient_checkpointing_enable()
        model(ids, labels=ids).loss.backward()
    assert_same(*(model.model.layers[0].self_attn.q_proj.weight.grad for model in llama))
    torch.optim.SGD(llama[0].parameters(), 1e-3).step()
    llama[0].load_state_dict(llama[0].state_dict())
    assert llama[0].eval()(ids).logits.isfinite().all()
