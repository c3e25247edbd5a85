"""A write to a scaled tensor is refused, and an unwritten one is not read."""

import copy

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.core.internals import is_copied_on_write, lazy_clone
from tests.precision.models import assert_same, enlarge, lora, mlp, token_ids
from tests.precision.writing import WRITES, refused, reloaded, rescaled, step


def doubled(layer):
    layer.weight = nn.Parameter(2 * layer.weight)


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
