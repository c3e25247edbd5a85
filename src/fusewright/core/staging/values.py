"""Numbers that the emitted code will compute: scalars and vectors, with Python's operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Union

import torch
from llvmlite import ir

from fusewright.core.staging import halves
from fusewright.core.staging.llvm import F32, F64, I1, I32, Value, call_symbol, llvm_intrinsic, mangled, shuffle

Number: TypeAlias = Union["Staged", float]
Index: TypeAlias = Union["Staged", int]

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = tuple(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = frozenset({torch.bool, torch.float32, torch.float64, *HALVES, *INTEGERS})


@functools.cache
def llvm_type(dtype: torch.dtype, lanes: int = 1) -> ir.Type:
    element = {torch.float32: F32, torch.float64: F64, torch.bool: I1}.get(dtype) or ir.IntType(8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _operator(floats: str, signed: str, unsigned: str = "", neutral: int | None = None, mirrored: bool = False) -> Any:
    """`neutral` is the operand that changes no integer. Leaving it out keeps index arithmetic short."""

    def method(self: "Staged", other: Number) -> "Staged":
        if type(other) is int and other == neutral and not self.dtype.is_floating_point:
            return self
        a, b = alike(other, self) if mirrored else alike(self, other)
        name = floats if a.dtype.is_floating_point else signed if a.dtype.is_signed else unsigned or signed
        return a.holding(getattr(a.builder, name)(a.value, b.value))

    return method


def _comparison(relation: str) -> Any:
    def method(self: "Staged", other: Number) -> "Staged":
        a, b = alike(self, other)
        on_floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        name = on_floats if a.dtype.is_floating_point else "icmp_signed" if a.dtype.is_signed else "icmp_unsigned"
        return a.holding(getattr(a.builder, name)(relation, a.value, b.value), torch.bool)

    return method


class Staged:
    """A scalar beside a vector fills its lanes, and a Python number takes the other operand's type.

    Integers wrap, and `/` and `%` round toward zero. It also takes the kernel language's vector primitives, so that a
    function such as `sigmoid` is written once for both.
    """

    __slots__ = ("builder", "dtype", "lanes", "value")

    def __init__(self, builder: ir.IRBuilder, value: Value, dtype: torch.dtype, lanes: int = 1) -> None:
        self.builder, self.value, self.dtype, self.lanes = builder, value, dtype, lanes

    def holding(self, value: Value, dtype: torch.dtype | None = None) -> "Staged":
        return Staged(self.builder, value, dtype or self.dtype, self.lanes)

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known yet: use `where` or `when`")

    __add__ = __radd__ = _operator("fadd", "add", neutral=0)
    __mul__ = __rmul__ = _operator("fmul", "mul", neutral=1)
    __sub__, __rsub__ = _operator("fsub", "sub", neutral=0), _operator("fsub", "sub", mirrored=True)
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv", "udiv"), _operator("fdiv", "sdiv", "udiv", mirrored=True)
    __mod__, __rmod__ = _operator("frem", "srem", "urem"), _operator("frem", "srem", "urem", mirrored=True)
    # For counts, which are never negative.
    __floordiv__, __rfloordiv__ = _operator("", "udiv", neutral=1), _operator("", "udiv", mirrored=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Staged":
        return self.holding(self.builder.fneg(self.value)) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> "Staged":
        return self ^ (1 if self.dtype == torch.bool else -1)

    def __abs__(self) -> "Staged":
        return self.intrinsic("fabs") if self.dtype.is_floating_point else (self < 0).where(-self, self)

    def intrinsic(self, name: str, *others: Number) -> "Staged":
        first, *rest = alike(self, *others)
        kind = first.value.type
        return first.holding(
            llvm_intrinsic(self.builder, f"{name}.{mangled(kind)}", kind, *(x.value for x in (first, *rest)))
        )

    def from_c_library(self, name: str, *others: Number) -> "Staged":
        """A function of `math.h`, lane by lane."""
        operands, symbol = alike(self, *others), name + "f" * (self.dtype == torch.float32)
        calls = (
            call_symbol(self.builder, symbol, llvm_type(self.dtype), *(x.lane(lane).value for x in operands))
            for lane in range(operands[0].lanes)
        )
        return from_lanes([Staged(self.builder, value, self.dtype) for value in calls])

    def where(self, a: Number, b: Number) -> "Staged":
        """`a` where this mask is true, and `b` elsewhere."""
        x, y = alike(a, b) if isinstance(a, Staged) or isinstance(b, Staged) else alike(constant(self.builder, a), b)
        lanes = max(self.lanes, x.lanes)
        x, y = x.spread(lanes), y.spread(lanes)
        return x.holding(self.builder.select(self.value, x.value, y.value))

    def to(self, dtype: torch.dtype) -> "Staged":
        """The same numbers. Half precision rounds, and stays float32."""
        builder, source = self.builder, self.dtype
        if dtype in HALVES:
            narrow = halves.narrow(builder, dtype, self.to(torch.float32).value)
            return self.holding(halves.widen(builder, dtype, narrow), torch.float32)
        if dtype == source:
            return self
        if dtype == torch.bool:
            return self != 0
        kind = llvm_type(dtype, self.lanes)
        if source.is_floating_point and not dtype.is_floating_point:  # a plain conversion is undefined out of range
            wide = dtype if dtype.itemsize == 8 or dtype == torch.uint32 else torch.int32
            kind = llvm_type(wide, self.lanes)
            name = f"fpto{'s' if wide.is_signed else 'u'}i.sat.{mangled(kind)}.{mangled(self.value.type)}"
            return self.holding(llvm_intrinsic(builder, name, kind, self.value), wide).to(dtype)
        grows = source == torch.bool or dtype.itemsize > source.itemsize
        if source.is_floating_point:
            name = "fpext" if grows else "fptrunc"
        elif dtype.is_floating_point:
            name = "sitofp" if source.is_signed else "uitofp"
        else:
            name = ("sext" if source.is_signed else "zext") if grows else "trunc"
        return self.holding(getattr(builder, name)(self.value, kind), dtype)

    def view(self, dtype: torch.dtype) -> "Staged":
        """The same bits."""
        return self.holding(self.builder.bitcast(self.value, llvm_type(dtype, self.lanes)), dtype)

    # Lanes

    def spread(self, lanes: int) -> "Staged":
        """A scalar in each lane. A vector stays as it is."""
        if lanes == self.lanes:
            return self
        vector = ir.VectorType(self.value.type, lanes)
        first = self.builder.insert_element(vector(ir.Undefined), self.value, I32(0))
        value = self.builder.shuffle_vector(first, vector(ir.Undefined), ir.VectorType(I32, lanes)(None))
        return Staged(self.builder, value, self.dtype, lanes)

    def lane(self, lane: int) -> "Staged":
        return (
            self
            if self.lanes == 1
            else Staged(self.builder, self.builder.extract_element(self.value, I32(lane)), self.dtype)
        )

    def shuffled(self, lanes: Sequence[int], other: "Staged | None" = None) -> "Staged":
        """These lanes, of this vector followed by the other."""
        if other is None and len(lanes) == 1:
            return self.lane(lanes[0])
        value = shuffle(self.builder, self.value, (self if other is None else other).value, lanes)
        return Staged(self.builder, value, self.dtype, len(lanes))

    def across_lanes(self, combine: Callable[["Staged", "Staged"], "Staged"]) -> "Staged":
        """All lanes combined in a fixed tree."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        total = combine(self.shuffled(range(half)), self.shuffled(range(half, 2 * half))).across_lanes(combine)
        return combine(total, self.lane(2 * half)) if self.lanes % 2 else total

    # The kernel language's primitives

    def fma(self, b: Number, c: Number) -> "Staged":
        return self.intrinsic("fmuladd", b, c) if self.dtype.is_floating_point else self * b + c

    def minimum(self, b: Number) -> "Staged":
        return (self < b).where(self, b)

    def maximum(self, b: Number) -> "Staged":
        return (self > b).where(self, b)

    def lane_bits(self) -> int:
        return 8 * self.dtype.itemsize

    def nearest_whole(self) -> "Staged":
        no_fraction_fits = 1.5 * 2 ** (23 if self.dtype == torch.float32 else 52)
        return self + no_fraction_fits - no_fraction_fits

    def power_of_two(self) -> "Staged":
        mantissa, bias, integer = (23, 127, torch.int32) if self.dtype == torch.float32 else (52, 1023, torch.int64)
        return ((self + float(2**mantissa + bias)).view(integer) << mantissa).view(self.dtype)

    def primitive(self, name: str, operands: Sequence[Number]) -> Any:
        first, *rest = alike(*operands)
        return getattr(first, name)(*rest)


def constant(builder: ir.IRBuilder, number: Any, dtype: torch.dtype = torch.int64, lanes: int = 1) -> Staged:
    if isinstance(number, Staged):
        return number.spread(lanes)
    kind = llvm_type(dtype, lanes)
    if isinstance(number, Sequence):
        return Staged(builder, kind(list(number) if lanes > 1 else number[0]), dtype, lanes)
    scalar = llvm_type(dtype)(float(number) if dtype.is_floating_point else int(number))
    return Staged(builder, scalar if lanes == 1 else kind([scalar] * lanes), dtype, lanes)


def alike(*operands: Number) -> list[Staged]:
    staged = [operand for operand in operands if isinstance(operand, Staged)]
    lanes = max(operand.lanes for operand in staged)
    return [constant(staged[0].builder, operand, staged[0].dtype, lanes) for operand in operands]


def from_lanes(scalars: Sequence[Staged]) -> Staged:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    vector = ir.VectorType(first.value.type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = first.builder.insert_element(vector, scalar.value, I32(lane))
    return Staged(first.builder, vector, first.dtype, len(scalars))


# For indices, which are often known before the code runs.


def choose(condition: Staged | bool, a: Index, b: Index) -> Index:
    return condition.where(a, b) if isinstance(condition, Staged) else a if condition else b


def smaller(a: Index, b: Index) -> Index:
    return choose(a < b, a, b)


def larger(a: Index, b: Index) -> Index:
    return choose(a > b, a, b)


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    pairs = [pair for pair in zip(indices, strides, strict=True) if not any(type(x) is int and x == 0 for x in pair)]
    return sum(index * stride for index, stride in pairs)
