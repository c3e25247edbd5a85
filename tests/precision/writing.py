"""What the tests of writes to scaled weights share."""

import io

import pytest
import torch

import fusewright as fw
from tests.precision.models import mlp

WRITES = {
    "in place": lambda weight: weight.detach()[3, 9].fill_(1),
    "data": lambda weight: weight.data[3, 9].fill_(1),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((3, 9), 1),
    "new memory": lambda weight: setattr(weight, "data", weight.data.flatten().roll(1).view_as(weight)),
}


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def rescaled():
    fw.rescale(model := mlp(), x := torch.randn(4, 8))
    return model, x


def refused():
    return pytest.raises(ValueError, match="written or replaced since")


def step(model, x, optimiser):
    def loss():
        optimiser.zero_grad()
        (value := model(x).square().mean()).backward()
        return value

    optimiser.step(loss)
