"""Memory, for staged code. Offsets and strides count elements, and float16 and bfloat16 come and go as float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from fusewright.core.staging import halves
from fusewright.core.staging.llvm import I1, I32, I64, POINTER, Value, llvm_intrinsic
from fusewright.core.staging.values import HALVES, Index, Number, Staged, computed_in, constant, from_lanes, llvm_type

_WIDEST_SHUFFLE = 3  # up to this stride, loading the gaps too beats loading lane by lane


class Pointer:
    __slots__ = ("builder", "dtype", "value")

    def __init__(self, builder: ir.IRBuilder, value: Value, dtype: torch.dtype) -> None:
        self.builder, self.value, self.dtype = builder, value, dtype

    @classmethod
    def at(cls, address: Staged, dtype: torch.dtype) -> "Pointer":
        return cls(address.builder, address.builder.inttoptr(address.value, POINTER), dtype)

    @classmethod
    def of(cls, builder: ir.IRBuilder, typed: Value, dtype: torch.dtype) -> "Pointer":
        """From one of Numba's, which knows its element's type."""
        opaque = builder.gep(typed, [I64(0)], source_etype=I64)  # llvmlite skips a bitcast between the two kinds
        opaque.type = POINTER
        return cls(builder, opaque, dtype)

    def address(self) -> Staged:
        return Staged(self.builder, self.builder.ptrtoint(self.value, I64), torch.int64)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.builder, self.value, dtype)

    def __add__(self, offset: Index) -> "Pointer":
        if type(offset) is int and offset == 0:
            return self
        index = constant(self.builder, offset).value
        return Pointer(
            self.builder, self.builder.gep(self.value, [index], source_etype=llvm_type(self._stored)), self.dtype
        )

    def __getitem__(self, offset: Index) -> Staged:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Number) -> None:
        (self + offset).store(constant(self.builder, value, computed_in(self.dtype)))

    @property
    def _stored(self) -> torch.dtype:
        return torch.uint8 if self.dtype == torch.bool else torch.int16 if self.dtype in HALVES else self.dtype

    def load(self, lanes: int = 1, stride: Index = 1) -> Staged:
        """It touches nothing before the first element or after the last. A stride of 0 gives a scalar."""
        stored = self._load(lanes, stride)
        if self.dtype in HALVES:
            return stored.holding(halves.widen(self.builder, self.dtype, stored.value), torch.float32)
        return stored.to(self.dtype)

    def _load(self, lanes: int, stride: Index) -> Staged:
        if lanes == 1 or (isinstance(stride, int) and abs(stride) <= _WIDEST_SHUFFLE):
            step = stride if isinstance(stride, int) else 0
            span, first = (lanes - 1) * abs(step) + 1, min(0, (lanes - 1) * step)
            value = self.builder.load(
                (self + first).value, typ=llvm_type(self._stored, span), align=self.dtype.itemsize
            )
            whole = Staged(self.builder, value, self._stored, span)
            return whole if span == 1 or step == 1 else whole.shuffled([lane * step - first for lane in range(lanes)])
        return from_lanes([(self + lane * stride)._load(1, 0) for lane in range(lanes)])

    def store(self, value: Staged, stride: Index = 1) -> None:
        if self.dtype in HALVES:
            value = value.holding(halves.narrow(self.builder, self.dtype, value.value), torch.int16)
        value = value.to(self._stored)
        if value.lanes == 1 or (isinstance(stride, int) and stride == 1):
            self.builder.store(value.value, self.value, align=self.dtype.itemsize)
            return
        for lane in range(value.lanes):
            self.builder.store(value.lane(lane).value, (self + lane * stride).value, align=self.dtype.itemsize)

    def copy_from(self, source: "Pointer", count: Staged) -> None:
        size, is_volatile = count * self.dtype.itemsize, I1(False)
        llvm_intrinsic(
            self.builder, "memcpy.p0.p0.i64", ir.VoidType(), self.value, source.value, size.value, is_volatile
        )

    def prefetch(self) -> None:
        """Into the second-level cache. It may point anywhere."""
        to_read, near, as_data = I32(0), I32(2), I32(1)
        llvm_intrinsic(self.builder, "prefetch.p0", ir.VoidType(), self.value, to_read, near, as_data)


class StridedArray(NamedTuple):
    start: Pointer
    shape: Sequence[Index]
    strides: Sequence[Index]
