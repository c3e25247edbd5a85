"""Rules for products, convolutions, pooling, norms and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.compiler.frontends.pytorch.elementwise import times
from fusewright.compiler.frontends.pytorch.reductions import safe_softmax
from fusewright.compiler.frontends.pytorch.table import Site, Untranslatable, require, rule, same_dtype
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.nodes import Value
from fusewright.compiler.graph.ops import layers

# Products


def _product(c: Site, a: Value, b: Value) -> Value:
    same_dtype(a, b)
    return ops.matmul(c.g, a, b)


rule("matmul")(lambda c, x, other: _product(c, x, other))
rule("mm bmm")(lambda c, x, mat2: _product(c, x, mat2))
rule("mv")(lambda c, x, vec: _product(c, x, vec))
rule("dot")(lambda c, x, tensor: _product(c, x, tensor))


@rule("einsum")
def _einsum(c: Site, equation: str, tensors: Sequence[Value], path: Any) -> Value:
    same_dtype(*tensors)
    return ops.einsum(c.g, equation, tensors)


@rule("linear")
def _linear(c: Site, x: Value, weight: Value, bias: Value | None) -> Value:
    same_dtype(x, weight, bias)
    return ops.linear(c.g, x, weight, bias)


@rule("addmm")
def _add_product(c: Site, x: Value, mat1: Value, mat2: Value, beta: Any, alpha: Any) -> Value:
    product = times(c, _product(c, mat1, mat2), alpha)
    return product if beta == 0 else c.apply("add", product, times(c, x, beta))


rule("baddbmm")(lambda c, x, batch1, batch2, beta, alpha: _add_product(c, x, batch1, batch2, beta, alpha))


@rule("scaled_dot_product_attention")
def _attention(
    c: Site,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    same_dtype(query, key, value)
    require(not dropout_p and not (is_causal and attn_mask))
    query, key, value = (ops.widened(c.g, part) for part in (query, key, value))
    if enable_gqa:
        heads = c.apply("div", c.apply("mul", ops.iota(c.g, query.shape[-3]), key.shape[-3]), query.shape[-3])
        key, value = (ops.take(c.g, part, heads, -3) for part in (key, value))
    factor = c.apply("pow", c.cast(query.shape[-1], query.dtype), -0.5) if scale is None else c.cast(scale, query.dtype)
    scores = c.apply("mul", ops.matmul(c.g, query, ops.transpose(c.g, key, -1, -2)), factor)
    if is_causal:
        attn_mask = c.apply("le", ops.iota(c.g, scores.shape[-1]), ops.iota(c.g, scores.shape[-2], 0, 2))
    if attn_mask and attn_mask.dtype == torch.bool:
        attn_mask = c.apply("where", attn_mask, c.cast(0, scores.dtype), -math.inf)
    if attn_mask:
        scores = c.apply("add", scores, c.cast(attn_mask, scores.dtype))
    weights = safe_softmax(c, scores, -1) if attn_mask and not is_causal else layers.softmax(c.g, scores, [-1])
    return c.cast(ops.matmul(c.g, weights, value))


# Windows. Each takes an input with or without a batch axis.


def _each_axis(setting: Sequence[Any], count: int) -> list[Any]:
    return list(setting) * (count // len(setting))


def _batched(c: Site, x: Value, space: int) -> Value:
    require(x.dtype.is_floating_point)
    return ops.unsqueeze(c.g, x, range(space + 2 - x.rank))


@rule("convolution _convolution conv1d conv2d conv3d")
def _convolution(
    c: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Any,
    dilation: Sequence[int],
    groups: int,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
    **_: Any,
) -> Value:
    same_dtype(x, weight, bias)
    require(not sizes.symbols_in([*stride, *dilation, groups]))
    space = weight.rank - 2
    strides, dilations = _each_axis(stride, space), _each_axis(dilation, space)
    if isinstance(padding, str):
        totals = [
            (size - 1) * step * (padding == "same") for size, step in zip(weight.shape[2:], dilations, strict=True)
        ]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = _each_axis(padding, space)
        extras = _each_axis(output_padding if transposed else [0], space)
        after = [amount - extra for amount, extra in zip(before, extras, strict=True)]
    slide = ops.conv_transpose if transposed else ops.conv
    y = slide(c.g, _batched(c, x, space), weight, bias, ops.Sliding(strides, dilations, before, after), groups)
    return ops.reshape(c.g, y, c.shape)


rule("conv_transpose1d conv_transpose2d conv_transpose3d")(functools.partial(_convolution, transposed=True))


def _register_pools(space: int) -> None:
    def sliding(window: Sequence[int], stride: Any, padding: Any, dilation: Any) -> tuple[list[int], ops.Sliding]:
        require(not sizes.symbols_in([*window, *stride]))
        settings = (_each_axis(setting, space) for setting in (stride or window, dilation, padding, padding))
        return _each_axis(window, space), ops.Sliding(*settings)

    @rule(f"max_pool{space}d")
    def max_pool(
        c: Site, x: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Value:
        y = ops.max_pool(c.g, _batched(c, x, space), *sliding(kernel_size, stride, padding, dilation), ceil_mode)
        return ops.reshape(c.g, y, c.shape)

    @rule(f"avg_pool{space}d")
    def average_pool(
        c: Site,
        x: Value,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Value:
        require(divisor_override is None)
        window = sliding(kernel_size, stride, padding, [1])
        return ops.reshape(
            c.g, ops.average_pool(c.g, _batched(c, x, space), *window, ceil_mode, count_include_pad), c.shape
        )

    @rule(f"adaptive_avg_pool{space}d _adaptive_avg_pool{space}d")
    def adaptive_pool(c: Site, x: Value, output_size: Any) -> Value:
        for axis in range(x.rank - space, x.rank):
            length, count = x.shape[axis], c.shape[axis]
            require(length % count == 0)
            x = ops.reshape(c.g, x, (*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]))
            x = ops.mean(c.g, x, [axis + 1], keep=False)
        return x


for _space in (1, 2, 3):
    _register_pools(_space)

# Norms


def _affine(c: Site, y: Value, weight: Value | None, bias: Value | None, trailing: int = 0) -> Value:
    for function, term in (("mul", weight), ("add", bias)):
        if term:
            y = c.apply(function, y, ops.reshape(c.g, c.cast(term, y.dtype), (*term.shape, *[1] * trailing)))
    return c.cast(y)


def _normalised(c: Site, x: Value, axes: Sequence[int], eps: float, weight: Value | None, centre: bool = True) -> Value:
    wide = ops.widened(c.g, x)
    same_dtype(wide, weight and ops.widened(c.g, weight))
    return layers.normalise(c.g, wide, axes, eps, centre)


@rule("layer_norm")
def layer_norm(c: Site, x: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Value:
    return _affine(c, _normalised(c, x, range(-len(normalized_shape), 0), eps, weight), weight, bias)


@rule("rms_norm")
def _rms_norm(c: Site, x: Value, normalized_shape: Any, weight: Any, eps: float | None) -> Value:
    eps = torch.finfo(ops.widened(c.g, x).dtype).eps if eps is None else eps
    return _affine(c, _normalised(c, x, range(-len(normalized_shape), 0), eps, None, centre=False), weight, None)


@rule("group_norm")
def _group_norm(c: Site, x: Value, num_groups: int, weight: Any, bias: Any, eps: float, **_: Any) -> Value:
    grouped = ops.reshape(c.g, x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = _normalised(c, grouped, range(2, grouped.rank), eps, weight)
    return _affine(c, ops.reshape(c.g, y, x.shape), weight, bias, x.rank - 2)


@rule("batch_norm instance_norm")
def _channel_norm(
    c: Site,
    x: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
    **_: Any,
) -> Value:
    if training or use_input_stats:
        if running_mean:  # torch's schema doesn't say that it writes to them
            raise Untranslatable("a norm in training mode updates its statistics")
        return _affine(
            c, _normalised(c, x, [*[0] * training, *range(2, x.rank)], eps, weight), weight, bias, x.rank - 2
        )
    wide, mean, variance = (ops.widened(c.g, part) for part in (x, running_mean, running_var))
    same_dtype(wide, mean)
    scale = c.apply("pow", c.apply("add", variance, eps), -0.5)
    scale = c.apply("mul", scale, c.cast(weight, scale.dtype)) if weight else scale
    shift = c.apply("sub", c.cast(bias or 0, scale.dtype), c.apply("mul", mean, scale))
    return _affine(c, wide, scale, shift, x.rank - 2)


# What `run_decompositions` leaves in an exported program


@rule("_native_batch_norm_legit_no_training")
def _decomposed_batch_norm(c: Site, x: Value, **settings: Any) -> list[Value]:
    return [_channel_norm(c, x, **settings), *(ops.full(c.g, shape, 0, dtype) for dtype, shape in c.results[1:])]


@rule("native_layer_norm")
def _decomposed_layer_norm(c: Site, x: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> list[Value]:
    axes, wide = range(-len(normalized_shape), 0), ops.widened(c.g, x)
    mean = ops.mean(c.g, wide, axes)
    scale = c.apply(
        "pow", c.apply("add", ops.mean(c.g, c.apply("pow", c.apply("sub", wide, mean), 2), axes), eps), -0.5
    )
    return [
        layer_norm(c, x, normalized_shape, weight, bias, eps),
        *(c.cast(part, c.results[1].dtype) for part in (mean, scale)),
    ]


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(c: Site, x: Value, p: float, train: bool) -> Value:
    require(not train or not p)
    return x
