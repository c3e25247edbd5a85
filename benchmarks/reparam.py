"""Weight norm against torch's, forward and backward."""

import contextlib
import copy
import functools
import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations

import fusewright as fw
from benchmarks.harness import (
    THREADS,
    Race,
    beside,
    duration,
    freed_memory_kept,
    header,
    main,
    ratio,
    relative_errors,
    threads,
)

OPERATOR = [
    ((1024, 1024), 0, torch.float32),
    ((512, 512, 7), 0, torch.float32),
    ((256, 256, 16), 1, torch.float32),
    ((768, 48, 128), 2, torch.float32),
    ((1024, 1024), None, torch.float32),
    ((1024, 1024), 0, torch.float16),
    ((1024, 1024), 0, torch.bfloat16),
]


SIZES = [
    *(((64, 64), torch.float32), ((63, 67), torch.float32), ((48, 48, 3), torch.float32), ((5000, 11), torch.float32)),
    *(((255, 257), torch.float32), ((129, 2033), torch.float32), ((1024, 1024), torch.float32)),
    *(((1025, 1025), torch.float32), ((2048, 3072), torch.float32), ((2048, 3001), torch.float32)),
    *(((1024, 1024), torch.float16), ((1024, 1024), torch.bfloat16)),
]


def torch_weight_norm(v, g, dim):
    """What both of torch's styles call."""
    return torch._weight_norm(v, g, -1 if dim is None else dim)


def operands(shape, dim, dtype=torch.float32):
    g = torch.rand([size if axis == dim else 1 for axis, size in enumerate(shape)]) + 0.5
    return torch.randn(shape).to(dtype).requires_grad_(), g.to(dtype).requires_grad_(), torch.randn(shape).to(dtype)


def both_ways(function, v, g, grad, dim):
    weight = function(v, g, dim)
    return weight, *torch.autograd.grad(weight, (v, g), grad)


def agree(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        tolerance = max(1e-3, 4 * torch.finfo(found.dtype).eps) * max(1, expected.abs().max().item())
        assert (found - expected).abs().max() <= tolerance


def contenders(step, shape, dim, dtype=torch.float32):
    given = operands(shape, dim, dtype)
    functions = {"ours": fw.weight_norm, "torch": torch_weight_norm}
    return {name: functools.partial(step, function, *given, dim) for name, function in functions.items()}


def columns(calls, allocator=freed_memory_kept):
    for count in THREADS:
        with threads(count), allocator():
            race = Race(calls, agree, seconds=0.8)
        yield from (duration(race.seconds()), ratio(race.speedup()))


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def weight_norm_operator():
    yield header("shape", "dim", "dtype")
    for shape, dim, dtype in OPERATOR:
        yield shape, dim, dtype_name(dtype), *columns(contenders(both_ways, shape, dim, dtype))


def weight_norm_sizes():
    yield header("shape", "dtype", "dim")
    for shape, dtype in SIZES:
        for dim in (0, len(shape) - 1):
            calls = contenders(both_ways, shape, dim, dtype)
            yield shape, dtype_name(dtype), dim, *columns(calls, contextlib.nullcontext)


def hifi_gan():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig())


def small_layers():
    return nn.Sequential(*(nn.Conv1d(32, 32, 3) for _ in range(100)))


def weighted_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d)]


class Consumer(torch.autograd.Function):
    """Stands for the layers that use the weights, at next to no cost: it hands each a gradient that is ready."""

    @staticmethod
    def forward(ctx, grads, *weights):
        ctx.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        return None, *ctx.grads


def model_steps(plain, cached):
    """Ours and torch's: every layer's weight, and the gradients of every `g` and `v`."""
    ours, theirs = fw.apply_weight_norm(copy.deepcopy(plain)), copy.deepcopy(plain)
    for layer in weighted_layers(theirs):
        parametrizations.weight_norm(layer)
    grads = [torch.randn_like(layer.weight) for layer in weighted_layers(plain)]

    def stepper(model, block):
        layers, sources = weighted_layers(model), [value for value in model.parameters() if value.ndim > 1]

        def step():
            with block(model):
                return torch.autograd.grad(Consumer.apply(grads, *[layer.weight for layer in layers]), sources)

        return step

    ours_block = fw.cached_weights if cached else contextlib.nullcontext
    return {"ours": stepper(ours, ours_block), "torch": stepper(theirs, contextlib.nullcontext)}


def weight_norm_models():
    yield header("weights", "how")
    generator, small = hifi_gan(), small_layers()
    as_it_comes = columns(model_steps(generator, cached=True), contextlib.nullcontext)
    yield "HiFi-GAN generator, default allocator", "`cached_weights`", *as_it_comes
    for label, model, cached in (
        ("HiFi-GAN generator", generator, False),
        ("HiFi-GAN generator", generator, True),
        ("100 of (32, 32, 3)", small, False),
        ("100 of (32, 32, 3)", small, True),
    ):
        how = "`cached_weights`" if cached else "one by one"
        yield label, how, *columns(model_steps(model, cached))


def weight_norm_floor():
    yield "threads", "HiFi-GAN with `cached_weights`", "streaming", "ours over streaming"
    generator = hifi_gan()
    size = sum(layer.weight.numel() for layer in weighted_layers(generator))
    v, grad, weight, grad_v = (torch.randn(size) for _ in range(4))
    calls = {
        "ours": model_steps(generator, cached=True)["ours"],
        "streaming": lambda: (torch.mul(v, 2.0, out=weight), torch.add(v, grad, out=grad_v)),
    }
    for count in THREADS:
        with threads(count), freed_memory_kept():
            race = Race(calls, agree=lambda ours, theirs: None, seconds=1.5)
        yield count, duration(race.seconds()), duration(race.seconds("streaming")), f"{1 / race.speedup():.2f}×"


def small_convolutions():
    return nn.Sequential(*(layer for _ in range(40) for layer in (nn.Conv1d(48, 48, 3, padding=1), nn.LeakyReLU())))


def training_steps(plain, shape, style):
    """A forward pass, a backward pass and an optimiser step, after `accelerate` and without it."""
    x = torch.randn(shape)

    def stepper(change):
        model = copy.deepcopy(plain)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            for layer in weighted_layers(model):
                style(layer)
        optimiser = torch.optim.AdamW(change(model).parameters(), 1e-5, fused=True)

        def step():
            optimiser.zero_grad()
            (y := model(x)).sub(0.5).square().mean().backward()
            optimiser.step()
            return (y,)

        return step

    return {"ours": stepper(fw.accelerate), "torch": stepper(lambda model: model)}


def weight_norm_training():
    yield header("model, input", "torch's style")
    for label, model, shape in (
        ("HiFi-GAN generator, 32 frames", hifi_gan(), (1, 32, 80)),
        ("40 of Conv1d(48, 48, 3), (1, 48, 32)", small_convolutions(), (1, 48, 32)),
        ("40 of Conv1d(48, 48, 3), (8, 48, 256)", small_convolutions(), (8, 48, 256)),
    ):
        for name, style in (("hook", nn.utils.weight_norm), ("parametrisation", parametrizations.weight_norm)):
            yield label, name, *columns(training_steps(model, shape, style), contextlib.nullcontext)


def layer_steps(make, shape, trains):
    plain, x = make(), torch.randn(shape)

    def step(layer):
        with torch.set_grad_enabled(trains):
            y = layer(x)
        return torch.autograd.grad(y.sum(), list(layer.parameters())) if trains else (y,)

    styles = {"ours": fw.apply_weight_norm, "torch": parametrizations.weight_norm}
    return {name: functools.partial(step, style(copy.deepcopy(plain))) for name, style in styles.items()}


def weight_norm_layers():
    yield header("layer, input", "pass")
    for label, make, shape in (
        ("Linear(3, 4), (1, 3)", lambda: nn.Linear(3, 4), (1, 3)),
        ("Conv1d(32, 32, 3), (1, 32, 50)", lambda: nn.Conv1d(32, 32, 3), (1, 32, 50)),
        ("Linear(512, 512), (8, 512)", lambda: nn.Linear(512, 512), (8, 512)),
    ):
        for trains in (True, False):
            yield label, "both" if trains else "forward", *columns(layer_steps(make, shape, trains))


def weight_norm_error():
    yield "shape", "dim", "dtype", "weight", "torch's", "gradients", "torch's"
    for shape, dim, dtype in OPERATOR:
        given = operands(shape, dim, dtype)
        truth = both_ways(torch_weight_norm, *(tensor.detach().double().requires_grad_() for tensor in given), dim)
        ours, theirs = (
            relative_errors(both_ways(how, *given, dim), truth) for how in (fw.weight_norm, torch_weight_norm)
        )
        errors = *beside(ours[0], theirs[0], "{:.1e}"), *beside(max(ours[1:]), max(theirs[1:]), "{:.1e}")
        yield shape, dim, dtype_name(dtype), *errors


if __name__ == "__main__":
    main(
        weight_norm_sizes,
        weight_norm_training,
        weight_norm_operator,
        weight_norm_models,
        weight_norm_floor,
        weight_norm_layers,
        weight_norm_error,
    )
