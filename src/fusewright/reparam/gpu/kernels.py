"""The weight-norm kernel. A program sums over its share, and then reads it again, mostly from cache, to write.

Where a share is cut into parts, a first launch only measures: each part leaves its sums for the second to combine.

The sums are of `u = v * 2 ** power`, which is exact. The power is 0 at first. Only if the norm turns out far from 1
are they taken again with a better one, so that no square, and no product with the gradient, leaves the range.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.core.gpu import kernel
from fusewright.reparam.gpu.shares import LANES, PACK_BYTES, Layout, Share, over_slices, share_of, tile_at


class Job(NamedTuple):
    """Addresses, or 0 for what is absent."""

    v: tl.tensor
    g: tl.tensor
    result: tl.tensor  # the weight, or the gradient of v
    grad: tl.tensor
    grad_g: tl.tensor
    sums: tl.tensor  # (parts, 3, slices): each part's `_Sums`
    wide_g: tl.tensor  # not an address: whether g has the dtype of the arithmetic, and v doesn't


class _Sums(NamedTuple):
    power: tl.tensor
    squares: tl.tensor  # of u
    dot: tl.tensor  # of u with the incoming gradient


class _Factors(NamedTuple):
    scale: tl.tensor
    inverse: tl.tensor
    along: tl.tensor  # this and the last serve the backward pass alone
    gain: tl.tensor
    rest: tl.tensor


_NEAR_ONE = tl.constexpr(32)  # binary orders of magnitude, for a sum of squares
_MOST_ROUNDS = tl.constexpr(3)
_LAYOUT_FIELD = tl.constexpr(1 + len(Job._fields))
_TABLE_WIDTH = tl.constexpr(1 + len(Job._fields) + len(Layout._fields))


@kernel(warps=4)
def normalise(
    first: tl.int64,
    table: tl.int64,
    jobs: tl.int64,
    v: tl.int64,
    g: tl.int64,
    result: tl.int64,
    grad: tl.int64,
    grad_g: tl.int64,
    sums: tl.int64,
    wide_g: tl.int64,
    outer: tl.int64,
    slices: tl.int64,
    inner: tl.int64,
    pack: tl.int64,
    group: tl.int64,
    row_bits: tl.int64,
    along: tl.int64,
    down_steps: tl.int64,
    across_steps: tl.int64,
    parts: tl.int64,
    measuring: tl.int64,
    STORAGE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A lone job comes as arguments, which spares it an upload. Several come as the rows of a table."""
    ARITHMETIC: tl.constexpr = tl.float64 if STORAGE.is_fp64() else tl.float32
    program = first + tl.program_id(0)
    job = Job(v, g, result, grad, grad_g, sums, wide_g)
    layout = Layout(outer, slices, inner, pack, group, row_bits, along, down_steps, across_steps, parts)
    if jobs > 1:
        program, job, layout = _look_up(_pointer(table, tl.int64), jobs, program)
    share = share_of(layout, program)

    if (measuring != 0) | (layout.parts == 1):
        found = _measure(job, share, STORAGE, ARITHMETIC, BACKWARD)
    else:
        found = _combine(_pointer(job.sums, ARITHMETIC), share)
    if measuring != 0:
        own = _pointer(job.sums, ARITHMETIC) + share.part * 3 * layout.slices + share.slice
        for field in tl.static_range(3):
            tl.store(own + field * layout.slices, found[field].to(ARITHMETIC), share.used & (share.rank == 0))
    else:
        _write(job, share, found, STORAGE, ARITHMETIC, BACKWARD)


@triton.jit
def _look_up(table: tl.tensor, jobs: tl.tensor, program: tl.tensor) -> tuple[tl.tensor, Job, Layout]:
    """A row holds a job's first program, the job, and its layout. Returns the program's number within its job."""
    while jobs > 1:
        half = jobs // 2
        table += tl.where(tl.load(table + half * _TABLE_WIDTH) <= program, half * _TABLE_WIDTH, 0)
        jobs -= half
    row = (tl.load(table),)
    for field in tl.static_range(1, _TABLE_WIDTH):
        row += (tl.load(table + field),)  # type: ignore[assignment]
    return program - row[0], Job(*row[1:_LAYOUT_FIELD]), Layout(*row[_LAYOUT_FIELD:])


@triton.jit
def _measure(job: Job, share: Share, STORAGE: tl.constexpr, ARITHMETIC: tl.constexpr, BACKWARD: tl.constexpr) -> _Sums:
    """A sum within the range tells the right power. One outside it moves the power half of the way to its limit."""
    better, again = tl.zeros([LANES], tl.int32), 1
    found = _Sums(better, tl.zeros([LANES], ARITHMETIC), tl.zeros([LANES], ARITHMETIC))
    for _ in range(_MOST_ROUNDS):
        if again != 0:
            found = _sum(job, share, better, STORAGE, ARITHMETIC, BACKWARD)
            order = _exponent(found.squares)
            better = _normal(better - tl.where(share.used & (tl.abs(order) > _NEAR_ONE), order // 2, 0), ARITHMETIC)
            again = tl.max(tl.abs(better - found.power))
    return found


@triton.jit
def _sum(
    job: Job, share: Share, power: tl.tensor, STORAGE: tl.constexpr, ARITHMETIC: tl.constexpr, BACKWARD: tl.constexpr
) -> _Sums:
    scale = _two_to(power, ARITHMETIC)
    if share.layout.pack == 1:
        squares, dot = _sum_lanes(job, share, scale, STORAGE, 1, BACKWARD)
    else:
        squares, dot = _sum_lanes(job, share, scale, STORAGE, PACK_BYTES // STORAGE.itemsize, BACKWARD)
    return _Sums(power, over_slices(share, squares, "sum"), over_slices(share, dot, "sum") if BACKWARD else dot)


@triton.jit
def _sum_lanes(
    job: Job, share: Share, scale: tl.tensor, STORAGE: tl.constexpr, PACK: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    squares, dot = tl.zeros_like(scale), tl.zeros_like(scale)
    for step in range(share.first_step, share.stop_step):
        offsets, inside = tile_at(share, step, PACK)
        u = _load(job.v, offsets, inside, STORAGE, scale.dtype) * scale[None, :, None]
        squares += tl.sum(tl.sum(u * u, 2), 0)
        if BACKWARD:
            dot += tl.sum(tl.sum(u * _load(job.grad, offsets, inside, STORAGE, scale.dtype), 2), 0)
    return squares, dot


@triton.jit
def _combine(sums: tl.tensor, share: Share) -> _Sums:
    """The parts' sums, brought to the least of their powers and added. Every part gets the same bits."""
    slices, parts, zeros = share.layout.slices, share.layout.parts, tl.zeros([LANES], sums.dtype.element_ty)
    sums += share.slice
    power = zeros + zeros.dtype.exponent_bias
    for start in range(0, parts, share.peers):
        part = start + share.rank
        power = tl.minimum(power, tl.load(sums + part * 3 * slices, share.used & (part < parts), power))
    power = over_slices(share, power, "min")

    squares, dot = zeros, zeros
    for start in range(0, parts, share.peers):
        part = start + share.rank
        cell, exists = sums + part * 3 * slices, share.used & (part < parts)
        ratio = _two_to((power - tl.load(cell, exists, power)).to(tl.int32), zeros.dtype)
        squares += tl.load(cell + slices, exists, 0) * ratio * ratio
        dot += tl.load(cell + 2 * slices, exists, 0) * ratio
    return _Sums(power.to(tl.int32), over_slices(share, squares, "sum"), over_slices(share, dot, "sum"))


@triton.jit
def _write(
    job: Job, share: Share, found: _Sums, STORAGE: tl.constexpr, ARITHMETIC: tl.constexpr, BACKWARD: tl.constexpr
) -> None:
    scale, inverse = _two_to(found.power, ARITHMETIC), tl.where(found.squares == 0, 0, _inverse_root(found.squares))
    along = found.dot * inverse
    if job.wide_g != 0:
        g = _exchange_g(job, share, along, ARITHMETIC, BACKWARD)
    else:
        g = _exchange_g(job, share, along, STORAGE, BACKWARD)
    # g / ‖v‖ is one factor where it is within the range. Taken apart, it would lose values far below the norm.
    gain = g * scale * inverse
    whole = _is_moderate(g * scale) & _is_moderate(gain)
    if BACKWARD:
        factors = _Factors(scale, inverse, along, tl.where(whole, gain, inverse * g), tl.where(whole, 1, scale))
    else:
        scale, inverse = tl.where(whole, 1, scale), tl.where(whole, 1, inverse)
        factors = _Factors(scale, inverse, along, tl.where(whole, gain, g), scale)

    if job.result != 0:
        if share.layout.pack == 1:
            _write_lanes(job, share, factors, STORAGE, 1, BACKWARD)
        else:
            _write_lanes(job, share, factors, STORAGE, PACK_BYTES // STORAGE.itemsize, BACKWARD)


@triton.jit
def _write_lanes(
    job: Job, share: Share, by: _Factors, STORAGE: tl.constexpr, PACK: tl.constexpr, BACKWARD: tl.constexpr
) -> None:
    for done in range(share.stop_step - share.first_step):
        offsets, inside = tile_at(share, share.stop_step - 1 - done, PACK)  # what was read last is likeliest in cache
        v = _load(job.v, offsets, inside, STORAGE, by.scale.dtype)
        unit = v * by.scale[None, :, None] * by.inverse[None, :, None]
        if BACKWARD:  # only the part of the gradient across v changes the weight
            across = _load(job.grad, offsets, inside, STORAGE, v.dtype) - unit * by.along[None, :, None]
            result = across * by.gain[None, :, None] * by.rest[None, :, None]
        else:
            result = unit * by.gain[None, :, None]
        tl.store(_aligned(job.result, STORAGE) + offsets, result.to(STORAGE), inside)


@triton.jit
def _exchange_g(job: Job, share: Share, grad_g: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tensor:
    """Read `g`, and in the backward pass write its gradient."""
    if BACKWARD:
        reports = share.used & (share.rank == 0) & (share.part == 0)
        tl.store(_pointer(job.grad_g, DTYPE) + share.slice, grad_g.to(DTYPE), reports)
    return tl.load(_pointer(job.g, DTYPE) + share.slice, share.used, 0.0).to(grad_g.dtype)


@triton.jit
def _exponent(x: tl.tensor) -> tl.tensor:
    """Zero has one below the least normal number's. Infinity and NaN have one above the greatest's."""
    bits = x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True) >> x.dtype.fp_mantissa_width
    return (bits.to(tl.int32) & 2 * x.dtype.exponent_bias + 1) - x.dtype.exponent_bias


@triton.jit
def _is_moderate(x: tl.tensor) -> tl.tensor:
    return tl.abs(_exponent(x)) < x.dtype.exponent_bias


@triton.jit
def _normal(power: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(power, 1 - DTYPE.exponent_bias), DTYPE.exponent_bias)


@triton.jit
def _two_to(power: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    biased = (_normal(power, DTYPE) + DTYPE.exponent_bias).to(tl.int64 if DTYPE.is_fp64() else tl.int32)
    return (biased << DTYPE.fp_mantissa_width).to(DTYPE, bitcast=True)


@triton.jit
def _inverse_root(x: tl.tensor) -> tl.tensor:
    """In float32 the plain root and quotient are only approximate."""
    return 1 / tl.sqrt(x) if x.dtype.is_fp64() else tl.div_rn(tl.full(x.shape, 1, x.dtype), tl.sqrt_rn(x))


@triton.jit
def _load(
    address: tl.tensor, offsets: tl.tensor, inside: tl.tensor, STORAGE: tl.constexpr, ARITHMETIC: tl.constexpr
) -> tl.tensor:
    return tl.load(_aligned(address, STORAGE) + offsets, inside, 0.0).to(ARITHMETIC)


@triton.jit
def _aligned(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The host sees to it for weights and their gradients."""
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), PACK_BYTES)


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(DTYPE))
