"""Runs the awkward uses of weight norm on ours and on torch's two styles, and reports what happens.

A case takes a style, and returns whether the result is right. An exception is reported by its type.
"""

import copy
import io
import pickle
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fusewright as fw
from benchmarks.harness import main


class Style(NamedTuple):
    apply: Callable
    remove: Callable
    g: str
    v: str

    def layer(self, dim=0):
        return self.apply(nn.Linear(4, 3), "weight", dim)

    def factors(self, layer):
        return layer.get_parameter(self.g), layer.get_parameter(self.v)

    def weight(self, layer):
        """What `g` and `v` say, for dim 0."""
        g, v = (factor.double() for factor in self.factors(layer))
        return g * v / v.norm(dim=1, keepdim=True)


STYLES = {
    "fusewright": Style(fw.apply_weight_norm, fw.remove_weight_norm, "weight_g", "weight_v"),
    "torch's hook": Style(nn.utils.weight_norm, nn.utils.remove_weight_norm, "weight_g", "weight_v"),
    "torch's parametrisation": Style(
        parametrizations.weight_norm,
        parametrize.remove_parametrizations,
        "parametrizations.weight.original0",
        "parametrizations.weight.original1",
    ),
}
CASES = {}


def case(title):
    return lambda function: CASES.setdefault(title, function)


def close(a, b):
    return torch.allclose(a.double(), b.double(), rtol=1e-3, atol=1e-5)


def same_output(a, b):
    x = torch.randn(2, 4)
    return close(a(x), b(x))


def with_weight(weight):
    layer = nn.Linear(*reversed(weight.shape), dtype=weight.dtype)
    layer.weight = nn.Parameter(weight.clone())
    return layer


@case("second derivative")
def second_derivative(style):
    layer, x = style.layer().double(), torch.randn(2, 4, dtype=torch.float64)

    def output(g, v):
        return torch.func.functional_call(layer, {style.g: g, style.v: v}, x)

    return torch.autograd.gradgradcheck(output, style.factors(layer), raise_exception=False)


@case("a zero filter keeps the output, and trains")
def zero_filter(style):
    plain = with_weight(torch.randn(3, 4) * torch.tensor([[1], [0], [1]]))
    layer = style.apply(copy.deepcopy(plain), "weight")
    kept = same_output(layer, plain)
    layer(torch.randn(4)).sum().backward()
    return kept and bool(style.factors(layer)[0].grad.abs().min() > 0)


@case("float16 weight with a norm above 65504")
def large_half(style):
    weight = torch.full((3, 4), 6e4, dtype=torch.float16)
    return close(style.apply(with_weight(weight), "weight").weight, weight)


@case("float32 weight near 1e-25")
def tiny_float(style):
    weight = torch.randn(3, 4)
    return close(style.apply(with_weight(weight * 1e-25), "weight").weight * 1e25, weight)


@case("`g` of the wrong shape is refused")
def wrong_g(style):
    layer = style.apply(nn.Linear(2, 2), "weight", 1)
    style.factors(layer)[0].data = torch.ones(2, 1)
    try:
        layer(torch.ones(2))
    except (RuntimeError, ValueError):
        return True
    return False


@case("`deepcopy`")
def deep_copy(style):
    layer = style.layer()
    return same_output(copy.deepcopy(layer), layer)


@case("removal from a copy leaves the original")
def removal_from_a_copy(style):
    layer = style.layer()
    with torch.no_grad():
        layer(torch.ones(4))  # lets the hook's layer be copied at all
    return same_output(style.remove(copy.deepcopy(layer), "weight"), layer)


@case("pickle of the whole model")
def pickled(style):
    layer = style.layer()
    return same_output(pickle.loads(pickle.dumps(layer)), layer)


@case("pickle after removal")
def pickled_after_removal(style):
    layer = style.remove(style.layer(), "weight")
    return same_output(pickle.loads(pickle.dumps(layer)), layer)


def loads(style, source):
    layer = style.layer()
    layer.load_state_dict(source.state_dict())
    return same_output(layer, source)


case("checkpoint with `weight_g` and `weight_v`")(lambda style: loads(style, STYLES["torch's hook"].layer()))
case("checkpoint with `original0` and `original1`")(
    lambda style: loads(style, STYLES["torch's parametrisation"].layer())
)
case("checkpoint with a plain `weight`")(lambda style: loads(style, nn.Linear(4, 3)))


@case("`layer.weight` after an optimiser step")
def after_a_step(style):
    layer = style.layer()
    layer(torch.randn(4)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    return close(layer.weight, style.weight(layer))


def takes_effect(style, change):
    plain, layer = nn.Linear(4, 3), style.layer()
    for each in (plain, layer):
        torch.manual_seed(1)
        change(each)
    return close(style.weight(layer), plain.weight)


def assign(layer):
    weight = torch.randn(3, 4)
    layer.weight = nn.Parameter(weight) if isinstance(layer.weight, nn.Parameter) else weight


case("`layer.weight = tensor`")(lambda style: takes_effect(style, assign))
case("`reset_parameters()`")(lambda style: takes_effect(style, lambda layer: layer.reset_parameters()))
case("`nn.init.normal_(layer.weight)`")(lambda style: takes_effect(style, lambda layer: nn.init.normal_(layer.weight)))
case("`layer.weight.data.normal_()`")(lambda style: takes_effect(style, lambda layer: layer.weight.data.normal_()))


@case("tied weights stay tied in training")
def tied(style):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    for layer in model:
        style.apply(layer, "weight")
    model(torch.randn(4)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    return close(*map(style.weight, model))


@case("a frozen weight stays frozen")
def frozen(style):
    layer = style.apply(nn.Linear(4, 3).requires_grad_(False), "weight")
    return not any(parameter.requires_grad for parameter in layer.parameters())


@case("removal under `no_grad` gives a parameter")
def removal_without_gradients(style):
    layer = style.layer()
    with torch.no_grad():
        style.remove(layer, "weight")
    return isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad


@case("`MultiheadAttention.out_proj` trains")
def attention(style):
    model, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    style.apply(model.out_proj, "weight")
    for _ in range(2):
        model(x, x, x)[0].sum().backward()
    return all(factor.grad is not None for factor in style.factors(model.out_proj))


@case("`torch.jit.script`")
def scripted(style):
    layer = style.layer()
    return same_output(torch.jit.load(io.BytesIO(torch.jit.script(layer).save_to_buffer())), layer)


@case("`torch.jit.trace`")
def traced(style):
    layer = style.layer()
    return same_output(torch.jit.trace(layer, torch.randn(2, 4)), layer)


@case("`torch.compile(fullgraph=True)`")
def compiled(style):
    layer = style.layer()
    return same_output(torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)


def outcome(run, style):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            return "right" if run(style) else "silently wrong"
    except Exception as error:
        return f"`{type(error).__name__}`"


def weight_norm_cases():
    yield f"case (torch {torch.__version__.partition('+')[0]})", *STYLES
    for title, run in CASES.items():
        yield title, *(outcome(run, style) for style in STYLES.values())


if __name__ == "__main__":
    main(weight_norm_cases)
