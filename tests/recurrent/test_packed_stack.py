"""The kernel that runs frozen stacks, as generated code calls it: between guard pages, with any sizes and strides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.harness import threads
from fusewright.linalg.quantising import Quantised, dequantise, quantise
from fusewright.recurrent.cpu.packing import PackedStack
from fusewright.recurrent.cpu.schedule import Sizes, pipeline
from fusewright.recurrent.reference import Weights
from tests.guarded import SIDES, guarded
from tests.recurrent.support import KINDS, assert_near, first_state, floats, twins

pytestmark = pytest.mark.kernels


def packed(module, reverse=False, side="after", store=torch.Tensor.detach):
    def weights(suffix):
        ih, hh, *biases, hr = (getattr(module, name + suffix, None) for name in Weights._fields)
        biases = [hh.new_zeros(len(hh)) if bias is None else bias.detach() for bias in biases]
        return Weights(store(ih), store(hh), *biases, None if hr is None else store(hr))

    ways = ["", "_reverse"][: 1 + module.bidirectional]
    layers = [[weights(f"_l{layer}{way}") for way in ways] for layer in range(module.num_layers)]
    stack = PackedStack(module.mode, layers, reverse)
    stack.weights = stack.weights._make(guarded(x, side) if torch.is_tensor(x) else x for x in stack.weights)
    return stack


def one_at_a_time(theirs, x, first, lengths, reverse):
    y = x.new_zeros(*x.shape[:2], first[0].shape[2] * (1 + theirs.bidirectional), dtype=torch.float64)
    last = [state.double().clone() for state in first]
    for i, length in enumerate(lengths):
        if length:
            times, states = torch.arange(length), tuple(state[:, i] for state in last)
            times = times.flip(0) if reverse else times
            y[times, i], new = theirs(x[times, i].double(), states if states[1:] else states[0])
            for state, values in zip(states, floats(new), strict=True):
                state.copy_(values)
    return y, last


def run(stack, x, first, count=1, lengths=None, zeros=False, side="after"):
    def unset(*shape):
        return guarded(torch.full(shape, torch.nan, dtype=x.dtype), side)

    (steps, batch, _), width = x.shape, stack.weights.directions * stack.weights.outputs
    x, first = guarded(x, side), [guarded(state, side) for state in first]
    y, last = unset(batch, steps, width).transpose(0, 1), [unset(*state.shape) for state in first]
    states = (None, None) if zeros else (*first, None)[:2], (*last, None)[:2]
    lengths = None if lengths is None else guarded(torch.tensor(lengths, dtype=torch.int64), side)
    assert stack.work_size(count, steps, batch) <= stack.work_size(count)
    work = unset(stack.work_size(count, steps, batch))
    with threads(count):
        stack.kernel(*stack.arguments(x, y, *states, lengths, unset(2, *y.shape), work, count))
    return y, last


@torch.no_grad()
def check(pair, steps, batch, count=1, lengths=None, reverse=False, zeros=False, side="after", **storing):
    ours, theirs = pair
    x = torch.randn(batch, steps, ours.input_size, dtype=ours.weight_ih_l0.dtype).transpose(0, 1)
    first = [state * (not zeros) for state in floats(first_state(ours, batch))]
    expected = one_at_a_time(theirs, x, first, [steps] * batch if lengths is None else lengths, reverse)
    assert_near(run(packed(ours, reverse, side, **storing), x, first, count, lengths, zeros, side), expected)


@settings(max_examples=150)
@given(st.data())
def test_any_stack_at_any_sizes(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    def pick(options):
        return data.draw(st.sampled_from(list(options)))

    torch.manual_seed(number(0, 99))
    way, steps, batch = pick(["forward", "reverse", "both"]), number(0, 9), pick([0, 1, 1, 2, 5, 13, 100])
    options = {"bidirectional": way == "both", "bias": pick([True, False])}
    pair = twins(pick(KINDS), number(1, 70), number(4, 140), number(1, 4), **options)
    lengths = torch.randint(steps + 1, (batch,)).tolist() if pick([False, True]) else None
    check(pair, steps, batch, number(1, 4), lengths, way == "reverse", pick([False, True]), pick(SIDES))


@pytest.mark.parametrize(
    ("kind", "count", "batch", "layers"),
    [("lstm", 2, 1, 2), ("lstm", 2, 3, 3), ("projected", 2, 1, 5), ("gru", 3, 1, 4)],
)
def test_a_pipeline(kind, count, batch, layers):
    pair = twins(kind, 21, 171, layers, **({"proj_size": 77} if kind == "projected" else {}))
    for steps in (131, 200):
        sizes = Sizes(steps, batch, 21, 171, pair[0].proj_size or 171, 1, len(pair[0].weight_hh_l0), 4)
        assert pipeline(sizes, layers, count)[0] == count
        check(pair, steps, batch, count, zeros=steps == 200)


@pytest.mark.parametrize(("steps", "batch"), [(700, 1), (30, 250)])
def test_working_memory_stops_growing(steps, batch):
    pair = twins("gru", 5, 130, 2, bidirectional=True)
    stack = packed(pair[0])
    assert stack.work_size(2) == stack.work_size(2, 1000, 100) < 1 << 21
    check(pair, steps, batch, 2)


def test_float64():
    check(twins("projected", 5, 50, 2, dtype=torch.float64), 7, 3, lengths=[2, 7, 0])
    check(twins("lstm", 5, 50, dtype=torch.float64), 7, 1)


@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16])
def test_half_size_weights_are_rounded_once_and_computed_in_float32(storage):
    ours, theirs = twins("lstm", 5, 75)
    for weight in (theirs.weight_ih_l0, theirs.weight_hh_l0):
        weight.data = weight.data.to(storage).double()
    for batch in (1, 3):
        check((ours, theirs), 9, batch, store=lambda weight: weight.to(storage))


def bytes_in_each_row(batch, depth):
    """Eighths that rounding leaves as they are: each row has both ends of their range, and no pair's sum passes 127."""
    steps = torch.randint(-127, 128, (1, batch, (depth + 1) // 2, 2))
    steps[..., 1] = steps.sum(-1).clamp(-127, 127) - steps[..., 0]
    steps[..., 0, :] = torch.tensor([-128, 127])
    return steps.flatten(2)[..., :depth] / 8


@settings(max_examples=40)
@given(st.integers(2, 300), st.integers(2, 140), st.integers(1, 20), st.integers(1, 3), st.sampled_from(SIDES))
@torch.no_grad()
def test_a_quantised_step_is_exact_on_bytes(inputs, units, batch, count, side):
    (ours, theirs), stored = twins("gru", inputs, units), {}
    for name in ("weight_ih_l0", "weight_hh_l0"):
        rows, depth = getattr(ours, name).shape
        values = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
        values[0], values[1], values[:2, 0] = -128, 127, torch.tensor([127, -128])
        scale, offset = torch.rand(rows, 1) / 1000 / depth, torch.randn(rows, 1) / 30 / depth
        stored[getattr(ours, name)] = weight = Quantised(values, scale, offset, 2.0 ** torch.randint(-1, 2, (1, depth)))
        getattr(theirs, name).copy_(dequantise(*weight))
    x, h = (bytes_in_each_row(batch, weight.values.shape[1]) / weight.balance for weight in stored.values())
    expected = one_at_a_time(theirs, x, [h], [1] * batch, False)
    assert_near(run(packed(ours, side=side, store=stored.get), x, [h], count, side=side), expected)


@settings(max_examples=60)
@given(st.integers(2, 99), st.sampled_from([1, 63, 64, 65, 100, 127]), st.floats(-2, 2), st.integers(0, 99))
@torch.no_grad()
def test_extreme_bytes_never_saturate(depth, largest, mean, seed):
    torch.manual_seed(seed)
    layer = torch.nn.RNN(depth, 40, nonlinearity="relu", bias=False)

    def store(weight):
        values = torch.where(weight > 0, largest, -largest).to(torch.int8)
        weight.copy_(values)
        return Quantised(values, torch.ones(40, 1), torch.zeros(40, 1), torch.ones(1, weight.shape[1]))

    stack = packed(layer, store=store)
    x = mean + torch.cat([layer.weight_ih_l0.sign(), torch.randn(40, depth)])[None]  # the first have the largest sums
    coarsest_step = (x.amax(2, keepdim=True).clamp(min=0) - x.amin(2, keepdim=True).clamp(max=0)) / 127
    y = run(stack, x, [torch.zeros(1, 80, 40)])[0]
    assert ((y - layer(x)[0]).abs() <= coarsest_step / 2 * depth * largest + 1e-3).all()


@settings(max_examples=60)
@given(st.integers(12, 150), st.sampled_from([1, 2, 5]), st.sampled_from([-1, 1]), st.integers(0, 999))
@torch.no_grad()
def test_sums_are_exact_where_four_products_just_fit_16_bits_and_just_do_not(depth, batch, sign, seed):
    """Weights of 0 and 128, so bytes that add up to 255 fit. Each row has one such four, or one a little larger."""
    torch.manual_seed(seed)
    layer = torch.nn.RNN(depth, 150, nonlinearity="relu", bias=False)

    def store(weight):
        values = torch.where(weight > 0, 64, -64).to(torch.int8)
        weight.copy_(values * sign)
        return Quantised(values, torch.full((150, 1), float(sign)), torch.zeros(150, 1), torch.ones(1, weight.shape[1]))

    stack, x = packed(layer, store=store), torch.randint(-20, 21, (1, batch, depth)).float()
    x[..., :2] = torch.tensor([-128, 127])
    for row in x[0]:
        at = 8 * int(torch.randint(1, max(2, depth // 8), ())) + 2 * int(torch.randint(2, ()))
        four = [each for each in (at, at + 1, at + 4, at + 5) if each < depth]
        row[four] = sign * torch.tensor([64.0, 64, 64, 63 + int(torch.randint(3, ()))])[: len(four)]
    y = run(stack, x, [torch.zeros(1, batch, 150)])[0]
    torch.testing.assert_close(y, layer(x)[0], rtol=0, atol=0.5)


@settings(max_examples=40)
@given(st.data())
@torch.no_grad()
def test_a_quantised_sequence_owes_nothing_to_its_batch(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(number(0, 99))
    kind, batch, steps = data.draw(st.sampled_from(["lstm", "projected", "gru"])), number(2, 14), number(1, 9)
    options = {"bidirectional": bool(number(0, 1))} | ({"proj_size": 21} if kind == "projected" else {})
    ours, theirs = twins(kind, number(8, 70), number(22, 300), number(1, 3), **options)
    stack = packed(ours, side=data.draw(st.sampled_from(SIDES)), store=lambda weight: quantise(weight.detach()))
    x, first = torch.randn(steps, batch, ours.input_size), floats(first_state(ours, batch))
    x[:, 1] *= 1000
    x[0, -1, -1], lengths = torch.nan, [*torch.randint(1, steps + 1, (batch - 1,)).tolist(), steps]
    y, last = run(stack, x, first, number(1, 3), lengths)
    alone = run(stack, x[:, :1], [state[:, :1] for state in first], number(1, 3), lengths[:1])
    torch.testing.assert_close((y[:, :1], [state[:, :1] for state in last]), alone, rtol=0, atol=0)
    exact = one_at_a_time(theirs, x, first, lengths, False)[0]
    assert torch.equal(y.isnan(), exact.isnan())
    assert (y - exact)[:, 0].norm() < 0.03 * exact[:, 0].norm()
