"""No kernel reads or writes outside its arrays, whatever is left over after the last whole vector, group or stripe."""

import pytest
import torch

import fusewright as fw
from benchmarks.harness import threads
from fusewright.core.plans import forget_plans
from fusewright.reparam.cpu import scaling
from tests.guarded import SIDES, guarded, guarded_allocations

pytestmark = pytest.mark.kernels


def shapes():
    for size in range(1, 131):
        yield (1 + size % 19, size), 0
        yield (1 + size % 67, size), 1
        yield (size, 3, 1 + size % 21), 1
    yield from [
        ((2, 4097), 0),
        ((67, 1025), 1),
        ((3, 2, 257), 1),
        ((65_537,), None),
        ((1031, 1024), 0),
        ((1031, 1024), 1),
    ]


@pytest.fixture(params=["cached", "streamed"])
def results(request, monkeypatch):
    monkeypatch.setattr(scaling, "UNCACHED_BYTES", 0 if request.param == "streamed" else 1 << 40)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_tail(dtype, side):
    for number, (shape, dim) in enumerate(shapes()):
        g_shape = [size if axis == dim else 1 for axis, size in enumerate(shape)]
        v, g, pull = (guarded((1 + torch.rand(sizes)).to(dtype), side) for sizes in (shape, g_shape, shape))
        with threads(1 + number % 3), guarded_allocations(side):
            weight = fw.weight_norm(v.requires_grad_(), g.requires_grad_(), dim)
            found = weight, *torch.autograd.grad(weight, (v, g), pull)
        v, g = (tensor.detach().double().requires_grad_() for tensor in (v, g))
        weight = g * v / v.square().sum_to_size(g_shape).sqrt()
        expected = weight, *torch.autograd.grad(weight, (v, g), pull.double())
        tolerance = max(1e-5, torch.finfo(dtype).eps)
        torch.testing.assert_close(found, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
