"""Convolutions that share their multiplications, or take in their pooling, against torch's in float64."""

import math
import random

import pytest
import torch
from torch.nn import functional

from fusewright.compiler.executable import Executable
from fusewright.compiler.graph import ops
from fusewright.compiler.graph.builder import Builder
from tests.compiler.test_native import graph_of, nests


def layer(weight, dilations=None, strides=None, pool=None, average=False):
    """As a graph's builder, and as a function in float64. It has work both before and after the pooling."""
    rank, bias = weight.ndim - 2, torch.randn(len(weight))
    ones, none = [1] * rank, [0] * rank
    dilations, strides = dilations or ones, strides or ones

    def build(g, x):
        y = ops.conv(g, x, g.constant(weight), g.constant(bias), ops.Sliding(strides, dilations, ones, ones))
        y = ops.apply(g, "max", y, -1)
        if pool:
            y = (ops.average_pool if average else ops.max_pool)(g, y, pool, ops.Sliding(pool, ones, none, none))
        return ops.apply(g, "mul", y, 2)

    def exact(x):
        y = getattr(functional, f"conv{rank}d")(x.double(), weight.double(), bias.double(), strides, 1, dilations)
        y = y.clamp(min=-1)
        return 2 * (getattr(functional, f"{'avg' if average else 'max'}_pool{rank}d")(y, pool) if pool else y)

    return build, exact


def weight_of(*shape):
    return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))


def product_of(build, shape):
    (product,) = (nest for nest in nests(build, shape) if nest.summand)
    return product


def assert_exact(compiled, exact, x):
    torch.testing.assert_close(compiled([x])[0].double(), exact(x), rtol=1e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("window", "options", "paired"),
    [
        pytest.param((3, 3), {}, 2, marks=pytest.mark.kernels),
        ((3, 3), {"pool": (2, 2)}, 2),
        ((3, 3), {"dilations": (2, 1), "pool": (1, 4)}, 2),
        ((3, 3), {"pool": (3, 2), "average": True}, 1),
        ((3, 3), {"strides": (2, 1)}, 1),
        ((3, 3), {"strides": (2, 2), "pool": (2, 2)}, 0),
        ((5, 4), {}, 2),
        ((7,), {"dilations": (3,)}, 1),
        ((11,), {"pool": (2,)}, 1),
        ((2, 3, 3), {}, 2),
    ],
)
def test_a_convolution_is_one_nest_and_right_at_any_size(window, options, paired):
    build, exact = layer(weight_of(70, 35, *window), **options)
    shape = [None, 35, *[None] * len(window)]
    product = product_of(build, shape)
    assert (len(product.winograd.pairings) if product.winograd else 0) == paired
    assert bool(product.pooling) == ("pool" in options)
    compiled, draw = Executable(graph_of(build, shape)), random.Random(0)
    least, spread = {1: (19, 200), 2: (4, 25), 3: (2, 8)}[len(window)]
    for more in (0, 1, *[spread] * 6):
        assert_exact(compiled, exact, torch.randn(2, 35, *(least + draw.randint(0, more) for _ in window)))


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_of_fixed_sizes(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2])

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    weight = weight_of(draw.choice([5, 32, 41, 72]), draw.choice([1, 24, 37, 64]), *each(1, 2, 3, 3, 3, 3, 4, 5))
    pool = draw.choice([None, each(1, 2, 2, 3, 4)])
    build, exact = layer(weight, each(1, 1, 2, 3), each(1, 1, 1, 2), pool, draw.random() < 0.3)
    x = torch.randn(draw.randint(1, 3), weight.shape[1], *each(*range(18, 200 if rank == 1 else 34)))
    assert_exact(Executable(graph_of(build, x.shape)), exact, x)


def test_infinities_and_nan_give_what_they_give_directly():
    build, exact = layer(weight_of(32, 32, 3, 3))
    assert product_of(build, [1, 32, 21, 20]).winograd
    compiled = Executable(graph_of(build, [1, 32, 21, 20]))
    for bad in (math.inf, -math.inf, math.nan):
        x = torch.randn(1, 32, 21, 20)
        x[0, 3, 8, 9] = x[0, 30, 20, 0] = bad
        assert_exact(compiled, exact, x)
    x = torch.zeros(1, 32, 21, 20)
    x[0, 0] = 3e38  # which overflows when it is added to its neighbour
    torch.testing.assert_close(compiled([x])[0].double(), exact(x), rtol=1e-4, atol=1e32)


def test_no_result_depends_on_an_input_outside_its_window():
    build, _ = layer(weight_of(64, 64, 7))
    assert product_of(build, [1, 64, 101]).winograd
    compiled, x = Executable(graph_of(build, [1, 64, 101])), torch.randn(1, 64, 101)
    for place in (50, 51):
        changed = (compiled([x.index_fill(2, torch.tensor(place), 1e20)])[0] != compiled([x])[0]).any(1)[0]
        assert changed.nonzero().flatten().tolist() == list(range(place - 5, place + 2))


@pytest.mark.parametrize("shapes", [((1, 32, 90, 1), (64, 32, 3, 3)), ((1, 32, 90, 9), (64, 32, 3, 1))])
def test_an_input_or_a_weight_that_is_broadcast_along_the_window(shapes):
    x, weight = torch.randn(shapes[0]).movedim(1, -1).contiguous(), weight_of(*shapes[1]).expand(64, 32, 3, 3)

    def build(g, x):
        spread = ops.expand(g, ops.permute(g, x, [0, 3, 1, 2]), (1, 32, 90, 9))
        return ops.conv(g, spread, g.constant(weight), None, ops.Sliding([1, 1], [1, 1], [0, 0], [0, 0]))

    def exact(x):
        return functional.conv2d(x.movedim(-1, 1).expand(1, 32, 90, 9).double(), weight.double())

    assert_exact(Executable(graph_of(build, x.shape)), exact, x)


def test_a_short_row_is_multiplied_directly_whatever_the_batch():
    assert not product_of(layer(weight_of(128, 128, 3))[0], [None, 128, 6]).winograd


def test_a_masked_window_is_multiplied_directly():
    weight = weight_of(64, 64, 3, 3)
    weight.view(64, 64, 9)[..., 5:] = 0
    assert not product_of(layer(weight)[0], [1, 64, 30, 30]).winograd


def test_threads_give_the_same_bits():
    build, _ = layer(weight_of(64, 32, 3, 3), pool=(2, 1))
    compiled, x, before = (
        Executable(graph_of(build, [2, 32, 61, 47])),
        torch.randn(2, 32, 61, 47),
        torch.get_num_threads(),
    )
    try:
        alone, shared = (torch.set_num_threads(count) or compiled([x])[0] for count in (1, 2))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(alone, shared)


def test_a_pooling_whose_windows_overlap_stays_apart():
    def build(g: Builder, x):
        y = ops.conv(g, x, g.constant(weight_of(16, 2, 3)), None, ops.Sliding([1], [1], [0], [0]))
        return ops.max_pool(g, y, [3], ops.Sliding([2], [1], [0], [0]))

    assert not any(nest.pooling for nest in nests(build, [1, 2, 50]))
