"""A weight that is unaligned as loaded keeps its bits, can be saved, and is watched like any other."""

import copy

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.core.internals import read_address
from tests.precision.models import assert_same, mlp, require
from tests.precision.writing import WRITES, refused, reloaded


def unaligned(model):
    """As weights lie in some safetensors files."""
    for weight in model.parameters():
        memory = torch.cat([torch.zeros(10), weight.data.flatten()]).untyped_storage()[40:]
        weight.data = torch.empty(0).set_(memory, 0, weight.shape)
    return model


def test_an_unaligned_weight_keeps_its_bits_and_its_mark(reads, tmp_path):
    original, x = unaligned(mlp()), torch.randn(1, 8)
    plan = fw.rescale(model := unaligned(copy.deepcopy(original)), x)
    for each in (model, reloaded(model), model):
        each(x), reads.reset_mock(), each(x)
        assert not reads.called
        require("safetensors.torch").save_model(each, tmp_path / "model.safetensors")
    assert_same(model(x), original(x))
    assert_same(reloaded(model)(x), reloaded(original)(x))
    assert read_address(model[2].weight) % 64 == read_address(original[2].weight) % 64 != 0
    for change in (nn.Module.share_memory, plan.undo):
        require("safetensors.torch").save_model(change(model), tmp_path / "model.safetensors")


def test_a_write_through_an_array_of_an_unaligned_weight():
    fw.rescale(model := unaligned(mlp()), x := torch.randn(4, 8))
    model(x)
    array = model[2].weight.detach().numpy()
    model.state_dict(), model(x), model(x)
    array[3, 9] = 1
    with refused():
        model(x)


@pytest.mark.parametrize("between", [lambda model: model, nn.Module.share_memory, fw.compile])
def test_a_write_through_the_state_dict_of_an_unaligned_weight(between):
    fw.rescale(model := unaligned(mlp()), x := torch.randn(4, 8))
    model(x)
    state = model.state_dict()
    model(x), between(model), model(x), model(x)
    WRITES["data"](state["2.weight"])
    with refused():
        model(x)


def test_the_parts_of_an_unaligned_weight_are_told_apart():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = (
                nn.Parameter(torch.randn(4, 2) * torch.tensor([[1e6], [1e6], [1], [1]])),
                nn.LayerNorm(2),
            )

        def forward(self, x):
            return self.norm(x @ self.weight[:2].t()) + (x @ self.weight[2:].t()).tanh()

    original, x = unaligned(Fused()), torch.randn(4, 2)
    fw.rescale(model := unaligned(copy.deepcopy(original)), x)
    assert_same(model(x), original(x))
