"""Fourier transforms. Short ones are a product with a table of waves, and a few long ones two. The rest call torch."""

import functools
import math

import torch
from torch import Tensor

from fusewright.compiler.frontends.onnx import integers
from fusewright.compiler.frontends.onnx.cases import Cases
from fusewright.compiler.frontends.onnx.table import converts
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Value
from fusewright.compiler.graph.ops import apply
from fusewright.compiler.graph.sizes import Size

_MOST_DIRECT_FOURIER = 512  # samples in a frame; past that, two stages save more than they cost
# Past either of these, torch's fast transform saves more than the call into it costs.
_LARGEST_FACTORS = 160  # of a frame's length, added up
_MOST_STAGED_SAMPLES = 1 << 14  # in all the frames


@converts("DFT")
def dft(
    g: Cases, signal: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = ops.axis_of(axis, signal.rank)
    if axis == signal.rank - 1:
        raise ValueError("the last axis holds the real and imaginary parts, and is no signal")
    x = ops.transpose(g, ops.widened(g, signal), axis, -2)
    given, parts = x.shape[-2], g.value_of(x.shape[-1], 2)
    size = integers.read_one(g, length) if length else 2 * (given - 1) if inverse and onesided else given
    for bound in (size - 1, parts - 1, parts - 2 if inverse and onesided else 0):
        g.check(bound, "DFT can't take a length of {} from {} values of {} parts", size, given, parts)
    x = ops.pad(g, ops.assume(g, x, (*x.shape[:-1], parts), "DFT"), -2, 0, sizes.maximum(size - given, 0))
    if not inverse:
        y = _transform(g, ops.narrow(g, x, -2, 0, size), size // 2 + 1 if onesided else size)
    elif onesided:
        y = ops.narrow(g, _inverse(g, _whole_spectrum(g, x, size)), -1, 0, 1)
    else:
        y = _inverse(g, ops.narrow(g, x, -2, 0, size))
    return ops.cast(g, ops.transpose(g, y, axis, -2), signal.dtype)


@converts("DFT", since=20)
def dft_along(
    g: Cases, signal: Value, length: Value | None = None, axis: Value | None = None, inverse: int = 0, onesided: int = 0
) -> Value:
    signed = integers.read_one(g, axis or -2)
    along = g.value_of(signed + signal.rank * sizes.less(signed, 0), signal.rank - 2)
    return dft(g, signal, length, axis=along, inverse=inverse, onesided=onesided)


def _transform(g: Cases, x: Value, bins: Size) -> Value:
    """The first bins of `(..., samples, parts)`."""
    *batch, size, parts = x.shape
    if isinstance(size, int) and isinstance(parts, int) and size <= _MOST_DIRECT_FOURIER:
        return _directly(g, x, bins)
    factor = _balanced_factor(size) if isinstance(size, int) and isinstance(parts, int) else None

    def side(is_staged: bool) -> list[Value]:
        if is_staged and factor:
            return [_in_two_stages(g, x, sizes.estimate(bins), factor, sizes.estimate(size) // factor)]
        return [ops.narrow(g, ops.opaque(g, "fourier", [x], [(x.dtype, (*batch, size, 2))])[0], -2, 0, bins)]

    return g.either(sizes.less(sizes.product(batch) * size, _MOST_STAGED_SAMPLES + 1) if factor else 0, side)[0]


def _balanced_factor(size: int) -> int | None:
    factors = (n for n in range(2, _LARGEST_FACTORS) if size % n == 0 and n + size // n <= _LARGEST_FACTORS)
    return min(factors, key=lambda n: abs(n - math.sqrt(size)), default=None)


def _directly(g: Builder, x: Value, bins: Size) -> Value:
    batch, (size, parts) = x.shape[:-2], sizes.fixed(x.shape[-2:])
    real = _wave_table(size, x.dtype)[: 2 * sizes.estimate(bins)].view(-1, 2, size)
    imaginary = torch.stack([-real[:, 1], real[:, 0]], 1)
    table = torch.stack([real, imaginary][:parts], -1).view(-1, size * parts)
    return ops.reshape(
        g, ops.linear(g, ops.reshape(g, x, (*batch, size * parts)), g.constant(table)), (*batch, bins, 2)
    )


def _in_two_stages(g: Builder, x: Value, bins: int, first: int, second: int) -> Value:
    """Cooley and Tukey's step. Sample `a * second + b` goes to bin `c + first * d`: `a` becomes `c`, and `b` then `d`.

    The second stage has a table for each `c`, which takes in the twiddle factors.
    """
    *batch, _, parts = x.shape
    frames, count = sizes.product(batch), -(-bins // first)
    inner = _directly(g, ops.transpose(g, ops.reshape(g, x, (frames, first, second, parts)), 1, 2), first)
    inner = ops.reshape(g, ops.permute(g, inner, [2, 0, 1, 3]), (first, frames, 2 * second))
    waves = torch.fft.fft(torch.eye(second, first * second, dtype=torch.float64, device="cpu"))
    waves = waves[:, : count * first].unflatten(1, (count, first)).permute(2, 0, 1)
    table = torch.view_as_real(torch.stack([waves, waves * 1j], 2)).reshape(first, 2 * second, 2 * count)
    y = ops.reshape(g, ops.matmul(g, inner, g.constant(table.to(x.dtype))), (first, frames, count, 2))
    return ops.narrow(g, ops.reshape(g, ops.permute(g, y, [1, 2, 0, 3]), (*batch, count * first, 2)), -2, 0, bins)


def _inverse(g: Cases, x: Value) -> Value:
    size, conjugate = x.shape[-2], g.constant(torch.tensor([1, -1], dtype=x.dtype, device="cpu"))
    y = _transform(g, apply(g, "mul", x, conjugate) if x.shape[-1] == 2 else x, size)
    return apply(g, "div", apply(g, "mul", y, conjugate), ops.as_value(g, size, x.dtype))


def _whole_spectrum(g: Builder, half: Value, size: Size) -> Value:
    """A real signal's bins past the middle mirror those before it, with the imaginary part negated."""
    mirrored = ops.flip(g, ops.narrow(g, half, -2, 1, (size - 1) // 2), -2)
    conjugate = g.constant(torch.tensor([1, -1], dtype=half.dtype, device="cpu"))
    parts = ops.narrow(g, half, -2, 0, size // 2 + 1), apply(g, "mul", mirrored, conjugate)
    return ops.assume(g, ops.concat(g, parts, -2), (*half.shape[:-2], size, 2), "DFT")


@converts("STFT")
def stft(
    g: Cases, signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    """torch exports a real signal without its last axis, and runtimes take it."""
    x = ops.widened(g, ops.unsqueeze(g, signal, [2]) if signal.rank == 2 else signal)
    (batch, samples, parts), hop = x.shape, integers.read_one(g, step)
    size = window.shape[0] if window else integers.read_one(g, length) if length else samples
    bins = size // 2 + 1 if onesided else size
    taper = (
        ops.assume(g, ops.widened(g, window), [size], "STFT's window") if window else ops.full(g, [size], 1, x.dtype)
    )
    for bound in (hop - 1, size - 1, samples - size, parts - 1, 2 - parts):
        g.check(bound, "STFT can't take frames of {}, {} apart, from [{}, {}, {}]", size, hop, *x.shape)
    if parts == 1 and isinstance(hop, int) and isinstance(size, int) and size <= _MOST_DIRECT_FOURIER:
        waves = apply(g, "mul", _waves(g, size, sizes.estimate(bins), x.dtype), taper)
        y = ops.conv(
            g, ops.transpose(g, x, 1, 2), ops.unsqueeze(g, waves, [1]), None, ops.Sliding([hop], [1], [0], [0])
        )
        return ops.cast(g, ops.reshape(g, ops.transpose(g, y, 1, 2), (batch, y.shape[2], bins, 2)), signal.dtype)
    starts = apply(g, "mul", ops.iota(g, (samples - size) // hop + 1, 0, 2), hop)
    frames = apply(
        g, "mul", ops.take(g, x, apply(g, "add", starts, ops.iota(g, size)), 1), ops.unsqueeze(g, taper, [1])
    )
    return ops.cast(g, _transform(g, frames, bins), signal.dtype)


def _waves(g: Builder, size: int, bins: int, dtype: torch.dtype) -> Value:
    """For each bin a row of cosines, and one of negated sines."""
    return g.constant(_wave_table(size, dtype)[: 2 * bins])


@functools.lru_cache(4)
def _wave_table(size: int, dtype: torch.dtype) -> Tensor:
    # The transform of each impulse, which has exact zeros where a rounded sine would not.
    return (
        torch.view_as_real(torch.fft.fft(torch.eye(size, dtype=torch.float64, device="cpu")))
        .permute(1, 2, 0)
        .flatten(0, 1)
        .to(dtype)
    )
