"""Repairs that reach beyond weights and `eps`: gains of `1 + weight`, other attributes, and other methods."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.precision.models import (
    assert_repaired,
    assert_same,
    enlarge,
    error,
    gemma,
    linear,
    require,
    run,
    small_decoder,
    snapshot,
    token_ids,
    with_original,
)


class OffsetNorm(nn.Module):
    def __init__(self, gain, offset=1):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(gain * torch.rand(8)), 1e-6, offset

    def forward(self, x):
        return nn.functional.rms_norm(x, (8,), eps=self.eps) * (self.offset + self.weight)


def offset_model(offset=1):
    return nn.Sequential(nn.Linear(8, 8), OffsetNorm(6e4, offset), nn.LayerNorm(8)).eval()


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_gemma(family, tmp_path):
    model, ids = gemma(family), token_ids()
    original = copy.deepcopy(model)
    assert_repaired(model, token_ids(), ids, kinds=("tensor", "eps", "gain"))
    assert_same(*(each.generate(ids, max_new_tokens=3) for each in (model, original)))

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert error(run(loaded, ids), run(original, ids)) < 1e-5
    assert error(run(loaded, ids, torch.float16), run(original, ids)) < 1e-2
    with pytest.raises(ValueError, match="scale is unknown"):  # its gains would be scaled twice
        model.load_state_dict(loaded.state_dict())


def test_a_gain_that_a_file_would_round_badly_is_refused(tmp_path):
    model = gemma()
    model.model.layers[0].post_attention_layernorm.weight.data.normal_(0, 0.2)
    fw.rescale(model, token_ids())
    with pytest.raises(ValueError, match=r"would round by .*fusewright rescale"):
        model.bfloat16().save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("offset", [1, 0.5])
def test_a_gain_through_the_next_steps(offset, tmp_path):
    x = torch.randn(16, 8)
    model, original, plan = with_original(offset_model(offset), x)
    assert [change.original for change in plan if change.kind == "gain"] == [offset]
    assert error(run(model, x, torch.float16), run(original, x)) < 1e-2
    assert_same(model[1](x=x), original[1](x=x))
    plan.save(tmp_path / "plan.json")
    applied = fw.ScalePlan.load(tmp_path / "plan.json").apply(copy.deepcopy(original))
    compiled = torch.compile(pickle.loads(pickle.dumps(model)), backend="eager", fullgraph=True)
    for each in (applied, compiled):
        assert_same(each(x), original(x))
    with pytest.raises(ValueError, match="already applied"):
        plan.apply(model)

    second = fw.rescale(model, x, headroom=64)
    assert_same(model[:2](x), original[:2](x))
    assert snapshot(plan.undo(second.undo(model))) == snapshot(original)


class Attention(nn.Module):
    def __init__(self, divides):
        super().__init__()
        self.query, self.key, self.value = linear(8, 8, 300), linear(8, 8, 300), nn.Linear(8, 8)
        self.divides, self.factor, self.slope = divides, 1e5 if divides else 0.02, 0.2

    def forward(self, x):
        scores = self.query(x) @ self.key(x).T
        scores = scores / self.factor if self.divides else scores * self.factor
        return nn.functional.leaky_relu(scores.softmax(-1) @ self.value(x), self.slope)


@pytest.mark.parametrize("divides", [False, True])
def test_a_factor_that_is_an_attribute(divides):
    model = Attention(divides).eval()
    plan = assert_repaired(model, 2 * torch.randn(16, 8), 2 * torch.randn(8, 8), kinds=("tensor", "attribute"))
    assert [change.name for change in plan if change.kind == "attribute"] == ["factor"]
    model.factor *= 2
    with pytest.raises(ValueError, match="factor was scaled"):
        model(torch.randn(4, 8))


def test_eager_attention_whose_scores_overflow_before_their_factor(tmp_path):
    model, ids = small_decoder("llama", attn_implementation="eager", head_dim=256), token_ids(3)
    enlarge(model.model.layers[1], {"q_proj": 400, "k_proj": 400})
    assert "model.layers.1.self_attn" in fw.audit(model, ids).overflows
    model, original, _ = with_original(model, {"input_ids": ids, "use_cache": False})
    assert error(run(model, ids, torch.float16), run(original, ids)) < 1e-2
    for attention in ("eager", "sdpa"):
        for each in (model, original):
            each.set_attn_implementation(attention)
        assert_same(run(model, ids), run(original, ids))
    with pytest.raises(ValueError, match=r"scaling is .* no setting"):
        model.save_pretrained(tmp_path)


def nameless(method):
    def wrapper(self, *args):
        return method(self, *args)

    return wrapper


class Autoencoder(nn.Module):
    """Its large values pass between submodules, and `decode` reads a weight of its own."""

    def __init__(self):
        super().__init__()
        self.encoder, self.first, self.norm = nn.Linear(8, 4), linear(4, 8, 1e6), nn.LayerNorm(8)
        self.shift = nn.Parameter(1e5 * torch.randn(8))

    def encode(self, x):
        return self.encoder(x)

    @nameless
    def decode(self, z):
        return self.norm(self.first(z) + self.shift)

    def forward(self, x):
        return self.decode(self.encode(x))


def test_a_bound_method(tmp_path):
    model, x, z = Autoencoder().eval(), torch.randn(16, 8), torch.randn(16, 4)
    original = copy.deepcopy(model)
    assert "first" in fw.audit(model.decode, z).overflows
    plan = fw.rescale(model.decode, z)
    assert not fw.audit(model.decode, z).overflows
    plan.save(tmp_path / "plan.json")
    applied = fw.ScalePlan.load(tmp_path / "plan.json").apply(copy.deepcopy(original))
    for each in (model, applied, pickle.loads(pickle.dumps(model))):
        assert_same((each.decode(z), each.encode(x), each(x)), (original.decode(z), original.encode(x), original(x)))
        assert error(copy.deepcopy(each).half().decode(z.half()).detach(), original.decode(z).detach()) < 1e-2
    assert_same(torch.compile(model.decode, backend="eager")(z), original.decode(z))
    assert snapshot(plan.undo(model)) == snapshot(original)
    assert "decode" not in vars(model)


def test_the_decoder_of_a_diffusers_autoencoder():
    model = require("diffusers").AutoencoderKL(block_out_channels=(16,), norm_num_groups=4).eval()
    enlarge(model.decoder, {"mid_block.resnets.0.conv2": 1e6})
    original, z = copy.deepcopy(model), torch.randn(2, 4, 8, 8)
    fw.rescale(model.decode, z)
    with torch.no_grad():
        assert_same(model.decode(z).sample, expected := original.decode(z).sample)
        assert error(model.half().decode(z.half()).sample, expected) < 1e-2


class Positioned(nn.Module):
    """As a vision transformer does, it adds a weight of its own to the stream, in a method that users call."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = linear(8, 8, 3e5), nn.LayerNorm(8), nn.Linear(8, 2)
        self.position = nn.Parameter(1e5 * torch.randn(8))

    def stream(self, x):
        return self.embed(x) + self.position

    def features(self, x):
        return self.norm(self.stream(x))

    def forward(self, x):
        return self.head(self.features(x))

    def reset_head(self, classes):
        self.head = nn.Linear(8, classes)

    @staticmethod
    def pool(x):
        return x.mean(0)


def test_other_methods_that_read_a_scaled_weight():
    model, original, plan = with_original(Positioned().eval(), x := torch.randn(4, 8))
    assert "position" in [change.name for change in plan.changes]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same(
            (each.stream(x), each.features(x), each(x)), (original.stream(x), original.features(x), original(x))
        )
    assert_same(torch.compile(lambda x: model.features(x), backend="eager", fullgraph=True)(x), original.features(x))
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))
    torch.testing.assert_close(fw.compile(model, x)(x), original(x))
    assert_same(model.pool(x), x.mean(0))
    half = copy.deepcopy(model).half()
    half.reset_head(3)
    assert half.features(x.half()).isfinite().all()
    assert half.half()(x.half()).shape == (4, 3)
    assert b"fusewright" not in pickle.dumps(plan.undo(model))


def test_forward_is_a_method_too_and_other_functions_are_not():
    model, x = offset_model(), torch.randn(4, 8)
    assert fw.audit(model.forward, x).overflows == fw.audit(model.__call__, x).overflows == fw.audit(model, x).overflows
    with pytest.raises(TypeError, match="or a method of one"):
        fw.rescale(functools.partial(model.forward), x)
