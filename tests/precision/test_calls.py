"""Whatever is called on a rescaled model gives what it gave before, or is refused."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.precision import guard
from tests.precision.models import (
    Function,
    assert_same,
    enlarge,
    error,
    language_model,
    linear,
    mlp,
    resnet,
    run,
    settle,
    snapshot,
    token_ids,
    translator,
    with_original,
)


@pytest.fixture
def rehearsals(monkeypatch):
    calls, follow = [], guard.follow
    monkeypatch.setattr(guard, "follow", lambda *arguments: calls.append(arguments) or follow(*arguments))
    return calls


CALLS = {
    "embeddings": lambda m, ids: m(inputs_embeds=m.get_input_embeddings()(ids)).logits,
    "soft prompt": lambda m, ids: m(inputs_embeds=torch.linspace(-1, 1, 640).view(2, 5, 64)).logits,
    "hidden states": lambda m, ids: m(ids, output_hidden_states=True).hidden_states,
    "tuple": lambda m, ids: m(ids, output_hidden_states=True, return_dict=False, use_cache=False),
    "backbone": lambda m, ids: m.model(ids).last_hidden_state,
    "forward": lambda m, ids: m.model.forward(ids).last_hidden_state,
    "block": lambda m, ids: m.model.layers[1].mlp(torch.ones(2, 64)),
    "logit lens": lambda m, ids: m.lm_head(m.model.norm(m(ids, output_hidden_states=True).hidden_states[1])),
    "loss": lambda m, ids: m(ids, labels=ids).loss,
    "cache": lambda m, ids: [layer.values for layer in m(ids).past_key_values.layers],
    "generate": lambda m, ids: m.generate(ids, max_new_tokens=3, num_beams=2),
    "generate from embeddings": lambda m, ids: m.generate(inputs_embeds=m.model.embed_tokens(ids), max_new_tokens=3),
    "static cache": lambda m, ids: m.generate(ids, max_new_tokens=3, cache_implementation="static"),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_was_not_measured(llama, call):
    ids = token_ids()
    with torch.inference_mode():
        assert_same(*(CALLS[call](model, ids) for model in llama))


def test_a_setting_that_adds_results(llama):
    ids = token_ids()
    for model in llama:
        model(ids)
        model.config.output_hidden_states = True
    assert_same(*(model(ids).hidden_states for model in llama))


def test_in_float16_only_a_result_that_cannot_fit_is_refused(llama):
    (model, original), ids = llama, token_ids()
    assert error(CALLS["embeddings"](model.half(), ids).detach(), run(original, ids)) < 1e-2
    assert error(CALLS["backbone"](model, ids).detach(), CALLS["backbone"](original, ids).detach()) < 1e-2
    with pytest.raises(ValueError, match=r"beyond float16.*float32 or bfloat16"):
        model(ids, output_hidden_states=True)


def test_embeddings_among_the_inputs(tmp_path):
    model, ids = language_model(), token_ids()
    embedded = {"inputs_embeds": model.model.embed_tokens(ids).detach()}
    model, original, plan = with_original(model, [{"input_ids": ids}, embedded])
    assert_same(run(model, embedded), run(original, embedded))
    assert error(run(model, embedded, torch.float16), run(original, embedded)) < 1e-2
    plan.save(tmp_path / "plan.json")
    assert snapshot(fw.ScalePlan.load(tmp_path / "plan.json").undo(model)) == snapshot(original)


def test_each_form_of_call_is_rehearsed_once(llama, rehearsals):
    for length in (5, 9, 40):
        llama[0].generate(token_ids(length), max_new_tokens=4)
    assert len(rehearsals) == 2  # the prompt, and one token


def test_the_check_draws_no_random_numbers_and_updates_no_statistics():
    model, original, _ = with_original(nn.Sequential(resnet(), nn.Dropout()).train(), torch.randn(8, 3, 8, 8))
    x, found = torch.randn(8, 3, 8, 8), []
    for each in (model, original):
        torch.manual_seed(1)
        found.append((each(x), torch.rand(3), each.eval()(x)))
    assert_same(*found)


@pytest.mark.parametrize("family", ["t5", "pegasus"])
def test_a_part_whose_embedding_the_rest_shares(family):
    model, inputs = translator(family), {"input_ids": token_ids(), "decoder_input_ids": token_ids()}
    original, encoder = copy.deepcopy(model), model.get_encoder()
    plan = fw.rescale(encoder, inputs["input_ids"])
    assert "embed_tokens.weight" in {change.name for change in plan}
    assert_same(run(model, inputs), run(original, inputs))
    assert error(run(model, inputs, torch.float16), run(original, inputs)) < 1e-2

    plan.undo(encoder)
    assert encoder.embed_tokens.weight is model.lm_head.weight
    assert snapshot(model) == snapshot(original)


@pytest.mark.parametrize("shared", ["module", "parameter", "memory"])
def test_a_layer_that_another_model_shares(shared):
    model, x = nn.Sequential(linear(8, 8, 1e6), nn.LayerNorm(8)), torch.randn(4, 8)
    other = nn.Sequential(model[0] if shared == "module" else nn.Linear(8, 8))
    other[0].weight = nn.Parameter(model[0].weight.data) if shared == "memory" else model[0].weight
    bias, expected = model[0].bias, (model(x), other(x))
    fw.rescale(model, x)
    assert_same((model(x), other(x)), expected)
    assert model[0].bias is bias


def test_slices_and_layers_of_a_sequence():
    model, original, _ = with_original(mlp(), x := torch.randn(4, 8))
    for cut in range(5):
        assert_same(model[:cut](x), original[:cut](x))
        assert_same(model[cut:](original[:cut](x)), original(x))


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_norm_with_a_factor_at_run_time_on_its_own(side):
    x = 1e3 * torch.randn(16, 8)
    if side == "input":
        model = settle(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)), x)
    else:
        model = nn.Sequential(nn.LayerNorm(8, elementwise_affine=False), Function(lambda x: x * 1e5), nn.LayerNorm(8))
    model, original, plan = with_original(model, x)
    assert side in {change.kind for change in plan}
    for call in (lambda m: m[0](x), lambda m: m[0].forward(x), lambda m: m[:](x), lambda m: m(x)):
        assert_same(call(model), call(original))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = linear(8, 8, 1e6), nn.LayerNorm(8)
        self.rare, self.harmless = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.norm(self.first(x) + (self.rare(x) if x[0, 0] > 10 else 0))
        return self.harmless(y) if x[0, 0] < -10 else y


def test_a_branch_that_only_other_values_take(tmp_path):
    original, x = Experts(), torch.randn(4, 8)
    fw.rescale(copy.deepcopy(original), x).save(tmp_path / "plan.json")
    model = fw.ScalePlan.load(tmp_path / "plan.json").apply(copy.deepcopy(original))
    assert_same([model(x), model(x - 20)], [original(x), original(x - 20)])
    with pytest.raises(ValueError, match="such a call among the inputs"):
        model(x + 20)


class Nudged(Experts):
    def forward(self, x):
        y = self.first(x)
        if not (y.isfinite().all() and not y.isnan().any()):
            raise OverflowError
        return self.norm(y + 1 if self.decides(x) else y)


@pytest.mark.parametrize("decides", [lambda x: (x > 10).any(), lambda x: x.max().item() > 10, lambda x: False])
def test_a_branch_that_calls_no_module(decides, monkeypatch):
    monkeypatch.setattr(Nudged, "decides", staticmethod(decides), raising=False)
    original, x = Nudged(), torch.randn(4, 8)
    fw.rescale(model := copy.deepcopy(original), x)
    assert_same([model(x), model(x + 1)], [original(x), original(x + 1)])
    if decides(x + 20):
        with pytest.raises(ValueError, match="such a call among the inputs"):
            model(x + 20)
    else:  # asking whether values are finite costs no rehearsal
        monkeypatch.setattr(guard, "follow", None)
        assert_same(model(x + 20), original(x + 20))


def test_hooks_see_and_give_the_originals_values(llama):
    ids, found = token_ids(), []

    def shift(module, args, kwargs):
        return (args[0] + 0.01, *args[1:]), kwargs

    def observe(model):
        seen, layers = [], model.model.layers
        layers[1].register_forward_hook(lambda module, args, output: seen.append((args[0], output)))
        layers[1].register_forward_hook(lambda module, args, output: seen.append(model.model.norm(output)))
        layers[0].mlp.register_forward_hook(lambda module, args, output: output + 0.01)
        layers[0].self_attn.o_proj.register_forward_hook(lambda module, args, output: (output.add_(0.01), None)[1])
        layers[2].register_forward_pre_hook(shift, with_kwargs=True)
        model.model.norm.register_forward_pre_hook(lambda module, args: args[0] - 0.01)
        model.register_forward_hook(lambda module, args, output: seen.append(output.logits))
        return seen

    for model in llama:
        model(ids)
        found.append(observe(model))
        model(ids), model(ids)
    assert_same(*found)


def test_a_hook_from_before_keeps_its_values_or_is_named():
    model, x, seen = mlp(), torch.randn(4, 8), []
    handle = model[2].register_forward_hook(lambda module, args, output: seen.append(output))
    with pytest.raises(ValueError, match=r"`hook` in module '2'.*register it after"):
        fw.rescale(model, x)
    handle.remove()
    model[2].register_forward_hook(lambda module, args, output: output.flip(1))
    model, original, _ = with_original(model, x)
    assert_same(model(x), original(x))


def test_a_cache_of_scaled_values_must_be_the_models_own():
    ids = token_ids()
    model = enlarge(language_model(), {"v_proj": 1e6})
    model, original, _ = with_original(model, {"input_ids": ids, "use_cache": False})

    def next_token(model, filler):
        return run(model, {"input_ids": ids[:, :1], "past_key_values": filler(ids).past_key_values})

    with torch.no_grad():
        assert_same(next_token(model, model), next_token(original, original))
        with pytest.raises(ValueError, match="did not fill this one"):
            next_token(model, original)


def test_threads_that_call_different_modules_at_once(llama):
    ids, names = token_ids(), ["embeddings", "backbone", "block", "hidden states"] * 4
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda name: CALLS[name](llama[0], ids), names))
    torch.testing.assert_close(found, [CALLS[name](llama[1], ids) for name in names])


def test_a_pickle_keeps_the_check(llama):
    ids, file = token_ids(), io.BytesIO()
    llama[0](ids)
    torch.save(llama[0], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(CALLS["backbone"](loaded, ids), CALLS["backbone"](llama[1], ids))


def test_an_error_in_a_call_leaves_the_next_one_checked(llama):
    ids = token_ids()
    llama[0](ids)
    with pytest.raises(IndexError):
        llama[0](ids + 100)
    assert_same(*(CALLS["backbone"](model, ids) for model in llama))
