"""The GPU kernels against plain torch: `PYTHONPATH=src python -m benchmarks.gpu`. It needs only torch and Triton."""

import importlib.util
import pkgutil
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.harness import Race, duration, main, ratio

# A bare GPU machine lacks what the rest of the package imports, so load the two families without their CPU kernels.
if not all(map(importlib.util.find_spec, ("llvmlite", "numpy", "platformdirs"))):
    sys.modules["fusewright"] = importlib.util.module_from_spec(importlib.util.find_spec("fusewright"))
    _kernels = pkgutil.iter_modules([f"{sys.modules['fusewright'].__path__[0]}/points/cpu"], "points.cpu.")
    for _unused in ("points.cpu", *(module.name for module in _kernels), "points.metrics", "reparam.cpu"):
        sys.modules[f"fusewright.{_unused}"] = mock.MagicMock()

from fusewright.core.dispatch import why_not_on
from fusewright.points import chamfer, chamfer_distance
from fusewright.reparam.op import weight_norm, weight_norms

DEVICE = "cuda"
QUEUED = 10  # calls between two waits for the device, so that the host runs ahead as it does in training
RACE = {"seconds": 1.0, "least_rounds": 5}

BATCHES = [(32, 2048), (8, 8192), (256, 256)]  # clouds and points
LARGE = [100_000, 1_000_000]
WEIGHTS = [  # shape and dim
    ((512, 512, 3), 0),
    ((8192, 8192), 0),
    ((512, 512, 3, 3), 1),
    ((2048, 2048, 3, 3), 1),
    ((768, 48, 128), 2),
    ((8192, 8192), None),
]
MODEL = [(width, width, taps) for width in (256, 128, 64, 32) for taps in (3, 7, 11) for _ in range(6)]


def race(calls, agree=torch.testing.assert_close):
    def queued(call):
        def run():
            for _ in range(QUEUED):
                result = call()
            torch.get_device_module(DEVICE).synchronize()
            return result

        return run

    return Race({name: queued(call) for name, call in calls.items()}, agree, **RACE)


def times(result):
    ours, theirs = (duration(result.seconds(name) / QUEUED) for name in (result.ours, result.fastest_peer))
    return ours, theirs, ratio(result.speedup())


def with_backward(function, leaves, grads=None):
    def call():
        result = function()
        return result, torch.autograd.grad(result, leaves, grads)

    return call


def cdist_loss(x, y):
    table = torch.cdist(x, y)
    return table.min(2).values.square().mean() + table.min(1).values.square().mean()


def gpu_chamfer():
    def same_loss(ours, theirs):  # cdist expands the square, so it picks other neighbours among the nearly equal
        torch.testing.assert_close(ours[0], theirs[0], rtol=1e-3, atol=0)

    yield "clouds × points", "forward and backward", "`cdist` with `min`", "speed-up"
    for batch, size in BATCHES:
        x, y = (torch.randn(batch, size, 3, device=DEVICE, requires_grad=True) for _ in range(2))
        losses = {"fusewright": chamfer_distance, "cdist": cdist_loss}
        calls = {name: with_backward(lambda f=loss, x=x, y=y: f(x, y), (x, y)) for name, loss in losses.items()}
        yield f"{batch} × {size:,}", *times(race(calls, same_loss))


CLOUDS = {
    "sphere": lambda size: torch.nn.functional.normalize(torch.randn(size, 3), dim=1),
    "cube": lambda size: torch.rand(size, 3),
    "cube and an outlier": lambda size: torch.rand(size, 3).index_fill(0, torch.tensor([0]), 1e9),
    "copies of a point": lambda size: torch.ones(size, 3),
}


def gpu_large_clouds():
    yield "points", "shape", "`chamfer`, sort included"
    for size in LARGE:
        for name, make in CLOUDS.items():
            x, y = make(size).to(DEVICE), make(size).to(DEVICE)
            some = torch.randint(size, (32,), device=DEVICE)
            expected = (x[some, None] - y).square().sum(2).amin(1)
            torch.testing.assert_close(chamfer(x, y).dist1[some], expected, rtol=1e-6, atol=0)
            seconds = race({"fusewright": lambda x=x, y=y: chamfer(x, y)}).seconds() / QUEUED
            yield f"{size:,}", name, duration(seconds)


def direction_and_magnitudes(shape, dim):
    sizes = [size if axis == dim else 1 for axis, size in enumerate(shape)]
    return torch.randn(shape, device=DEVICE, requires_grad=True), torch.rand(sizes, device=DEVICE, requires_grad=True)


def same_weights(ours, theirs):
    for found, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.detach().abs().max()))


def gpu_weight_norm():
    yield "weights", "dim", "forward and backward", "torch", "speed-up"
    for shape, dim in WEIGHTS:
        pair, grad = direction_and_magnitudes(shape, dim), torch.randn(shape, device=DEVICE)
        functions = {
            "fusewright": lambda pair=pair, dim=dim: weight_norm(*pair, dim),
            "torch": lambda pair=pair, dim=dim: torch._weight_norm(*pair, -1 if dim is None else dim),
        }
        calls = {name: with_backward(function, pair, grad) for name, function in functions.items()}
        yield " × ".join(map(str, shape)), dim, *times(race(calls, same_weights))

    vs, gs = zip(*(direction_and_magnitudes(shape, 0) for shape in MODEL), strict=True)
    functions = {
        "fusewright": lambda: weight_norms(vs, gs, [0] * len(vs)),
        "torch": lambda: list(map(torch._weight_norm, vs, gs)),
    }
    grads = [torch.randn_like(v) for v in vs]
    calls = {name: with_backward(function, vs + gs, grads) for name, function in functions.items()}
    yield f"{len(vs)} convolutions, as in `cached_weights`", 0, *times(race(calls, same_weights))


def run():
    if not torch.cuda.is_available():
        print("Nothing was measured: this benchmark needs a CUDA or ROCm device, and torch finds none.")
        return
    if reason := why_not_on(torch.empty(0, device=DEVICE).device, gpu=True):
        raise SystemExit(f"The kernels can't run, because {reason}.")
    import triton

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    main(gpu_chamfer, gpu_large_clouds, gpu_weight_norm)


if __name__ == "__main__":
    run()
