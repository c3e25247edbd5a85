"""Rules for the operators that torch's `MultiheadAttention` and `TransformerEncoderLayer` become in inference."""

import math
from typing import Any

from fusewright.compiler.frontends.pytorch.layers import layer_norm
from fusewright.compiler.frontends.pytorch.table import Site, require, rule, same_dtype
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.nodes import Value
from fusewright.compiler.graph.ops import layers

_PADDING_MASK = 1  # the `mask_type` of (batch, keys). The others broadcast over the scores as they are.


def _attend(
    c: Site,
    inputs: tuple[Value, Value, Value],
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    mask: Value | None,
    mask_type: int | None,
) -> tuple[Value, Value]:
    """The output, and each head's weights. A mask of floats is not added: it hides whatever is not zero."""
    same_dtype(*inputs, qkv_weight, qkv_bias, proj_weight, proj_bias)
    require(not sizes.symbols_in([heads, *qkv_weight.shape]))
    g, (_, width) = c.g, sizes.fixed(qkv_weight.shape)

    def projected(part: int, x: Value) -> Value:
        y = ops.linear(g, x, *(ops.narrow(g, whole, 0, part * width, width) for whole in (qkv_weight, qkv_bias)))
        return ops.transpose(g, ops.reshape(g, ops.widened(g, y), (*y.shape[:2], heads, width // heads)), 1, 2)

    query, key, value = map(projected, range(3), inputs)
    scores = ops.matmul(g, c.apply("mul", query, (width // heads) ** -0.5), ops.transpose(g, key, 2, 3))
    if mask:
        mask = ops.unsqueeze(g, mask, [1, 2]) if mask_type == _PADDING_MASK else mask
        scores = c.apply("where", c.apply("ne", mask, 0), -math.inf, scores)
    # The softmax's division comes after the product, where there are far fewer values.
    powers = c.apply("exp", c.apply("sub", scores, ops.reduce(g, "max", scores, [3])))
    total = ops.reduce(g, "sum", powers, [3])
    mixed = ops.transpose(g, c.apply("div", ops.matmul(g, powers, value), total), 1, 2)
    y = ops.linear(g, c.cast(ops.reshape(g, mixed, (*mixed.shape[:2], width))), proj_weight, proj_bias)
    return y, c.apply("div", powers, total)


@rule("_native_multi_head_attention")
def _multi_head_attention(
    c: Site,
    query: Value,
    key: Value,
    value: Value,
    embed_dim: int,
    num_head: int,
    need_weights: bool,
    average_attn_weights: bool,
    **attention: Any,
) -> list[Value]:
    y, weights = _attend(c, (query, key, value), num_head, **attention)
    if not need_weights:
        return [y, *(ops.full(c.g, shape, 0, dtype) for dtype, shape in c.results[1:])]
    return [y, c.cast(ops.mean(c.g, weights, [1], keep=False) if average_attn_weights else weights)]


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(
    c: Site,
    src: Value,
    embed_dim: int,
    num_heads: int,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    ffn_weight_1: Value,
    ffn_bias_1: Value,
    ffn_weight_2: Value,
    ffn_bias_2: Value,
    **attention: Any,
) -> Value:
    same_dtype(src, ffn_weight_1, ffn_bias_1, ffn_weight_2, ffn_bias_2)

    def attend(x: Value) -> Value:
        return _attend(c, (x, x, x), num_heads, **attention)[0]

    def feed_forward(x: Value) -> Value:
        hidden = ops.linear(c.g, x, ffn_weight_1, ffn_bias_1)
        hidden = layers.gelu(c.g, hidden) if use_gelu else c.apply("max", hidden, 0)
        return ops.linear(c.g, hidden, ffn_weight_2, ffn_bias_2)

    x = src
    for block, gain, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = c.apply("add", x, block(layer_norm(c, x, [embed_dim], gain, bias, eps)))
        else:
            x = layer_norm(c, c.apply("add", x, block(x)), [embed_dim], gain, bias, eps)
    return x
