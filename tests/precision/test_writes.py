"""Any write to a scaled tensor is refused, unless its writer is known to keep the scale."""

import copy
import io
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusewright as fw
from fusewright.core.internals import is_copied_on_write, lazy_clone, read_address
from fusewright.precision.checksums import Checksum
from tests.precision.models import assert_same, enlarge, language_model, linear, lora, mlp, require, settle, token_ids
from tests.precision.writing import WRITES, refused, rescaled, step


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def unaligned(model):
    """As weights lie in some safetensors files."""
    for weight in model.parameters():
        memory = torch.cat([torch.zeros(10), weight.data.flatten()]).untyped_storage()[40:]
        weight.data = torch.empty(0).set_(memory, 0, weight.shape)
    return model


def doubled(layer):
    layer.weight = nn.Parameter(2 * layer.weight)


@given(st.lists(st.integers(1, 9), max_size=3), st.integers(0, 999), st.sampled_from([1e-6, 1, 1e5]))
def test_a_checksum_survives_casts_and_shows_any_entry(shape, seed, scale):
    torch.manual_seed(seed)
    weight = torch.randn(shape) * scale
    checksum = Checksum.of(weight)
    half, bfloat, axes = weight.half(), weight.bfloat16(), [*range(weight.ndim)][::-1]
    for cast in (weight.double(), bfloat.float(), half.bfloat16(), bfloat.half(), half):
        assert checksum.matches(cast)
        assert checksum.matches(cast.permute(axes).contiguous().permute(axes))
        cast.view(-1)[seed % cast.numel()] = 77
        assert not checksum.matches(cast)


@pytest.mark.parametrize("shape", [(1, 512), (300, 1024), (2, 1 << 18)])
def test_a_checksum_shows_a_row_at_another_scale(shape):
    weight = torch.randn(shape).bfloat16()
    checksum = Checksum.of(weight)
    for exponent in (-16, -8, -1, 1, 4):
        assert not checksum.matches(torch.cat([weight[:-1], weight[-1:] * 2.0**exponent]))


def test_a_checksum_shows_factors_that_cancel():
    weight = torch.randn(1, 1024)
    assert not Checksum.of(weight).matches(torch.cat([weight[:, :512] * 4, weight[:, 512:] / 4], 1))


def test_a_checksum_of_nothing():
    for weight in (torch.ones(0, 3), torch.ones(3, 0)):
        assert Checksum.of(weight).matches(weight.bfloat16())
    assert not Checksum.of(torch.ones(0, 3)).matches(torch.ones(1, 3))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("before", [lambda model: model, nn.Module.half, nn.Module.share_memory, reloaded])
def test_one_entry_that_is_written_between_calls(write, before):
    model, x = rescaled()
    model = before(model)
    x = x.to(model[2].weight.dtype)
    calls = [lambda: model(x), lambda: model[2](x.new_zeros(16)), model.state_dict] * 2
    for call in calls:
        call()
    write(model[2].weight)
    for call in calls:
        with refused():
            call()


@pytest.mark.parametrize("after", [nn.Module.bfloat16, copy.deepcopy, reloaded, fw.compile])
def test_one_entry_that_is_written_before_a_cast_or_a_copy(after):
    model, x = rescaled()
    WRITES["data"](model[2].weight)
    with refused():
        after(model)(x.to(model[2].weight.dtype))


def test_a_second_plan_does_not_hide_a_write():
    model, x = rescaled()
    WRITES["data"](model[2].weight)
    with refused():
        fw.rescale(model, x, headroom=64)


def test_a_write_through_an_array_that_was_taken_earlier():
    model, x = rescaled()
    array = model[2].weight.detach().numpy()
    model(x), model(x)
    array[3, 9] = 1
    with refused():
        model(x)


def test_a_write_to_one_of_several_weights_in_a_storage():
    model, x = rescaled()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    model(x), model(x)
    model[2].bias.data[5] = 1
    with refused():
        model(x)


LAYER_WRITES = {
    "data": lambda layer: WRITES["data"](layer.weight),
    "replaced": doubled,
    "marked memory": lambda layer: setattr(layer.weight, "data", lazy_clone(2 * layer.weight.data)),
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
}


@pytest.mark.parametrize("write", LAYER_WRITES.values(), ids=LAYER_WRITES)
@pytest.mark.parametrize("before", [nn.Module.half, nn.Module.share_memory])
@torch.no_grad()
def test_a_write_between_the_steps_of_one_cache(llama, before, write):
    model, ids = llama[0], token_ids()
    model(ids), before(model)
    cache = model(ids).past_key_values
    for _ in range(2):
        model(ids[:, :1], past_key_values=cache)
    write(model.get_input_embeddings())
    with refused():
        model(ids[:, :1], past_key_values=cache)


def test_a_lazy_copy_does_not_hide_a_write():
    model, x = rescaled()
    model(x)
    WRITES["data"](model[2].weight)
    with refused():
        fw.compile(model)(x)
    with refused():
        model(x)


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


def test_a_write_that_is_taken_back():
    model, x = rescaled()
    expected, entry = model(x), model[2].weight[3, 9].item()
    WRITES["data"](model[2].weight)
    with refused():
        model(x)
    model[2].weight.data[3, 9] = entry
    assert_same(model(x), expected)


@pytest.mark.parametrize("before", [lambda model: model, nn.Module.bfloat16, copy.deepcopy, reloaded])
def test_weights_are_read_only_after_something_could_have_written_them(reads, before):
    model, x = rescaled()
    model = before(model)
    x = x.to(model[2].weight.dtype)
    model(x)
    reads.reset_mock()
    model(x), model(x[0]), model[:3](x), model.state_dict()
    assert not reads.called
    model[2].weight.data_ptr()
    model(x), model(x)
    assert reads.call_count == 1


def test_loading_reads_each_weight_once_at_any_depth(reads):
    fw.rescale(model := nn.Sequential(nn.Sequential(mlp())), torch.randn(4, 8))
    state = model.state_dict()
    reads.reset_mock()
    model.load_state_dict(state)
    read = [call.args[1] for call in reads.call_args_list]
    assert len(read) == len(set(read)) > 0


def test_a_weight_that_is_read_through_a_writable_address_is_not_marked_again():
    class Reader(nn.Linear):
        def forward(self, x):
            self.weight.data_ptr()
            return super().forward(x)

    model, x = nn.Sequential(enlarge(Reader(8, 8), {"": 1e6}), nn.LayerNorm(8)), torch.randn(4, 8)
    fw.rescale(model, x)
    model(x), model.state_dict()
    assert [is_copied_on_write(each) for each in model[0].parameters()] == [False, True]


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


def test_tracers_and_transforms_check_the_weights_behind_their_own():
    model, x = rescaled()
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    gradient = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())
    assert_same(gradient(weights)["2.weight"], torch.autograd.grad(model(x).sum(), model[2].weight)[0])
    WRITES["data"](weights["2.weight"])
    with refused():
        gradient(weights)
    WRITES["data"](model[2].weight)
    with refused():
        torch.export.export(model, (x,))


def test_a_state_dict_that_is_changed_before_it_is_loaded():
    original, x = mlp(), torch.randn(4, 8)
    fw.rescale(model := copy.deepcopy(original), x)
    state = copy.deepcopy(model.state_dict())
    step(model, x, torch.optim.AdamW(model.parameters(), 0.1))
    for mixed in (state, state | original.state_dict()):
        model.load_state_dict(mixed)
        assert_same(model(x), original(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(state | {"2.weight": torch.ones(3, 3)})
    WRITES["data"](state["2.weight"])
    with pytest.raises(ValueError, match="scale is unknown"):
        model.load_state_dict(state)
    assert_same(model(x), original(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_trained_checkpoint_loads_only_as_it_was_saved(dtype):
    model, x = rescaled()
    fresh, first = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    step(model, x, torch.optim.AdamW(model.parameters(), 0.1))
    state = {name: x.to(dtype, copy=True) for name, x in model.state_dict().items()}
    average = {name: (first[name] + tensor) / 2 for name, tensor in state.items()}
    for edited in (average, state | {"2.weight": average["2.weight"]}, state | {"2.bias": state["0.bias"]}):
        with pytest.raises(ValueError, match="scale is unknown"):
            fresh.load_state_dict(edited)
    assert_same(fresh[2].weight, first["2.weight"])
    fresh.load_state_dict(state)
    assert_same(fresh.to(dtype)(x.to(dtype)), model.to(dtype)(x.to(dtype)))


def test_a_new_token_that_is_written_a_little(llama):
    model = llama[0]
    weight = model.resize_token_embeddings(72).weight.data
    weight[71] += weight.abs().max() / 200
    with refused():
        model(token_ids())


def test_a_weight_whose_memory_is_freed_and_filled_again():
    model, x = rescaled()
    expected, weight = model(x), model[2].weight
    values = weight.detach().clone()
    weight.untyped_storage().resize_(0).resize_(values.nbytes)
    weight.data.copy_(values)
    assert_same(model(x), expected)


def test_one_entry_of_an_adapter_that_had_to_be_zero(llama):
    adapted, ids = enlarge(lora(llama[0], ["o_proj"]), {"lora_B": 0}), token_ids()
    adapted(input_ids=ids)
    next(each for name, each in adapted.named_parameters() if "lora_B" in name).data[4, 1] = 1
    with pytest.raises(ValueError, match="adapter"):
        adapted(input_ids=ids)
