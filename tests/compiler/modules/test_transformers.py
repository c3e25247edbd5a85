"""torch's transformer layers, which in inference become operators of their own. Eager torch is the oracle."""

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.support import is_native


def randomised(module):
    """Biases start at zero and gains at one, which would hide a mix-up."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.eval().requires_grad_(False)


def padding_of(x):
    return torch.arange(x.shape[1]) > torch.arange(len(x))[:, None] + 2


def future_of(x):
    return torch.arange(x.shape[1]) > torch.arange(x.shape[1])[:, None]


class Encoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.late = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
        self.early = nn.TransformerEncoderLayer(12, 4, 20, 0, "gelu", 1e-2, batch_first=True, norm_first=True)

    def forward(self, x):
        return self.late(x), self.early(x, None, padding_of(x)), self.late(x, future_of(x), padding_of(x))


class Attentions(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(12, 2, batch_first=True)

    def forward(self, x):
        attend = super().forward
        return (
            attend(x, x, x, need_weights=False)[0],
            attend(x, x, x, padding_of(x)),
            attend(x, x, x, attn_mask=future_of(x), average_attn_weights=False),
        )


@pytest.mark.parametrize("kind", [Encoders, Attentions])
def test_they_are_native_and_give_torchs_results(kind):
    model = randomised(kind())
    compiled = fw.compile(model, torch.randn(3, 7, 12))
    for x in (torch.randn(3, 7, 12), torch.randn(2, 19, 12)):
        torch.testing.assert_close(compiled(x), model(x))
    assert is_native(compiled), repr(compiled)
