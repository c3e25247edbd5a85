"""Arrays: indexing, slicing, and moving vectors in and out."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import make_attribute_wrapper

from fusewright.core import language
from fusewright.core.codegen.rules import ArrayType, Meaning, Type, VectorType, constant, rule, scalar_of
from fusewright.core.internals import cgutils
from fusewright.core.staging.halves import narrow, widen
from fusewright.core.staging.llvm import I8, I32, I64, Value, llvm_intrinsic, mangled, shuffle
from fusewright.core.target import TARGET

make_attribute_wrapper(ArrayType, "shape", "shape")


class View(NamedTuple):
    """An array while code is being emitted. Strides count elements."""

    data: Value
    shape: list[Value]
    strides: list[Value]

    @classmethod
    def unpack(cls, builder: ir.IRBuilder, kind: ArrayType, array: Value) -> "View":
        data, shape, strides = cgutils.unpack_tuple(builder, array, 3)
        return cls(
            builder.bitcast(data, kind.stored.as_pointer()),
            cgutils.unpack_tuple(builder, shape),
            [*cgutils.unpack_tuple(builder, strides)[:-1], I64(1)],
        )

    def pack(self, context: Any, builder: ir.IRBuilder, kind: ArrayType) -> Value:
        data = builder.bitcast(self.data, I8.as_pointer())
        parts = data, cgutils.pack_array(builder, self.shape), cgutils.pack_array(builder, self.strides)
        return cgutils.make_anonymous_struct(builder, parts, context.get_value_type(kind))


def _parts(index: Type) -> list[Type]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _select(context: Any, builder: ir.IRBuilder, kind: ArrayType, array: Value, index_type: Type, index: Value) -> View:
    whole, parts = View.unpack(builder, kind, array), _parts(index_type)
    values = cgutils.unpack_tuple(builder, index, len(parts)) if isinstance(index_type, types.BaseTuple) else [index]
    data, shape, strides = whole.data, [], []
    for part, value, extent, stride in zip(parts, values, whole.shape, whole.strides, strict=False):
        if isinstance(part, types.SliceType):
            bounds = context.make_helper(builder, part, value)
            start, stop = bounds.start, bounds.stop
            shape.append(builder.sub(builder.select(builder.icmp_signed("<", stop, extent), stop, extent), start))
            strides.append(stride)
        else:
            start = context.cast(builder, value, part, types.int64)
        data = builder.gep(data, [builder.mul(start, stride)])
    return View(data, shape + whole.shape[len(parts) :], strides + whole.strides[len(parts) :])


def _rank_left(array: ArrayType, index: Type) -> int:
    parts = _parts(index)
    rank = array.ndim - sum(not isinstance(part, types.SliceType) for part in parts)
    if len(parts) > array.ndim or (rank and len(parts) == array.ndim and not isinstance(parts[-1], types.SliceType)):
        raise TypeError(f"{array} can't be indexed by {index}: a view must keep the last axis")
    return rank


@rule(operator.getitem, (ArrayType, types.Type))
def _get(array: ArrayType, index: Type) -> Meaning:
    rank = _rank_left(array, index)
    result = ArrayType(array.dtype, rank) if rank else array.scalar

    def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value) -> Value:
        view = _select(context, builder, array, value, index, at)
        return view.pack(context, builder, result) if rank else widen(builder, array.dtype, builder.load(view.data))

    return result, emit


@rule(operator.setitem, (ArrayType, types.Type, types.Type))
def _set(array: ArrayType, index: Type, item: Type) -> Meaning:
    def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value, new: Value) -> None:
        stored = narrow(builder, array.dtype, context.cast(builder, new, item, array.scalar))
        builder.store(stored, _select(context, builder, array, value, index, at).data)

    return None if _rank_left(array, index) else (types.none, emit)


def _array_of(like: Type, ndim: int) -> ArrayType:
    return ArrayType(getattr(torch, scalar_of(like).name), ndim)


@rule(language.recast)
def _recast(like: Type, array: ArrayType) -> Meaning:
    return _array_of(like, 1), lambda context, builder, _, value: value


@rule(language.local)
def _local(like: Type, *extents: Type) -> Meaning:
    kind, shape = _array_of(like, len(extents)), [constant(extent) for extent in extents]

    def emit(context: Any, builder: ir.IRBuilder, *_: Value) -> Value:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(kind.stored, math.prod(shape)))
        memory.align = TARGET.vector_bytes
        return _contiguous(builder, memory, list(map(I64, shape))).pack(context, builder, kind)

    return kind, emit


@rule(language.reshape)
def _reshape(array: ArrayType, *extents: Type) -> Meaning:
    kind = ArrayType(array.dtype, len(extents))

    def emit(context: Any, builder: ir.IRBuilder, value: Value, *values: Value) -> Value:
        shape = [context.cast(builder, *extent, types.int64) for extent in zip(values, extents, strict=True)]
        return _contiguous(builder, View.unpack(builder, array, value).data, shape).pack(context, builder, kind)

    return kind, emit


def _contiguous(builder: ir.IRBuilder, data: Value, shape: list[Value]) -> View:
    strides = itertools.accumulate(reversed(shape[1:]), builder.mul, initial=I64(1))
    return View(data, shape, list(strides)[::-1])


class Window:
    """The place of a vector in a one-dimensional array."""

    def __init__(self, builder: ir.IRBuilder, kind: ArrayType, array: Value, start: Value, lanes: int) -> None:
        view = View.unpack(builder, kind, array)
        self.builder, self.vector = builder, ir.VectorType(kind.stored, lanes)
        self.pointer = builder.bitcast(builder.gep(view.data, [start]), self.vector.as_pointer())
        self.room = builder.sub(view.shape[0], start)
        self.itemsize = kind.dtype.itemsize

    def load(self, clipped: bool) -> Value:
        builder = self.builder
        if not clipped:
            return builder.load(self.pointer, align=self.itemsize)
        result = cgutils.alloca_once_value(builder, self.vector(None))
        self._by_room(lambda: builder.store(self.load(False), result), lambda: builder.store(self._load_part(), result))
        return builder.load(result)

    def store(self, value: Value, clipped: bool) -> None:
        if clipped:
            self._by_room(lambda: self.store(value, clipped=False), lambda: self._store_part(value))
        else:
            self.builder.store(value, self.pointer, align=self.itemsize)

    def fits(self) -> Value:
        return self.builder.icmp_signed(">=", self.room, I64(self.vector.count))

    def _by_room(self, whole: Callable[[], object], part: Callable[[], object]) -> None:
        """With no room it does neither: a mask with no lanes is very slow at an address that isn't mapped."""
        builder = self.builder
        with builder.if_else(self.fits(), likely=True) as (fits, short):
            with fits:
                whole()
            with short, builder.if_then(builder.icmp_signed(">", self.room, I64(0))):
                part()

    def _load_part(self) -> Value:
        if TARGET.isa == "avx512" or (TARGET.isa == "avx2" and self.itemsize >= 4):
            name = f"masked.load.{mangled(self.vector)}.p0"
            zeros = self.vector(None)
            return llvm_intrinsic(self.builder, name, self.vector, self.pointer, I32(1), self._mask(), zeros)
        return self._load_halves(self.room, self.vector.count)

    def _store_part(self, value: Value) -> None:
        if TARGET.isa == "avx512":  # AVX2 has a masked store too, but on AMD's processors it costs six plain ones
            name = f"masked.store.{mangled(self.vector)}.p0"
            llvm_intrinsic(self.builder, name, ir.VoidType(), value, self.pointer, I32(1), self._mask())
        else:
            self._store_halves(self.room, value)

    # Without masks, a part is moved in pieces: one for each bit of its count, the largest first.

    def _piece(self, count: Value, lanes: int) -> tuple[Value, Value]:
        """Whether the part has a piece of this many lanes, and where it lies."""
        builder, element = self.builder, self.vector.element
        first = builder.gep(builder.bitcast(self.pointer, element.as_pointer()), [builder.and_(count, I64(-2 * lanes))])
        exists = builder.icmp_unsigned("!=", builder.and_(count, I64(lanes)), I64(0))
        return exists, builder.bitcast(first, ir.VectorType(element, lanes).as_pointer())

    def _load_halves(self, count: Value, lanes: int) -> Value:
        builder, value = self.builder, ir.VectorType(self.vector.element, 1)(None)
        while (half := value.type.count) < lanes:
            exists, pointer = self._piece(count, half)
            without, before = shuffle(builder, value, value.type(None), range(2 * half)), builder.block
            with builder.if_then(exists):
                joined = shuffle(builder, builder.load(pointer, align=self.itemsize), value, range(2 * half))
                inside = builder.block
            value = builder.phi(joined.type)
            value.add_incoming(without, before)
            value.add_incoming(joined, inside)
        return shuffle(builder, value, value, range(lanes))

    def _store_halves(self, count: Value, value: Value) -> None:
        builder, whole = self.builder, 1 << (value.type.count - 1).bit_length()
        value = shuffle(builder, value, value, range(whole))
        while half := value.type.count // 2:
            exists, pointer = self._piece(count, half)
            low, before = shuffle(builder, value, value, range(half)), builder.block
            with builder.if_then(exists):
                builder.store(low, pointer, align=self.itemsize)
                high, inside = shuffle(builder, value, value, range(half, 2 * half)), builder.block
            value = builder.phi(low.type)
            value.add_incoming(low, before)
            value.add_incoming(high, inside)

    def _mask(self) -> Value:
        builder, lanes = self.builder, self.vector.count
        if TARGET.isa == "avx512":
            word = ir.IntType(max(64, lanes))
            bits = builder.sub(builder.shl(word(1), builder.zext(self.room, word)), word(1))
            return builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), ir.VectorType(ir.IntType(1), lanes))
        numbers = ir.VectorType(ir.IntType(8 * self.itemsize), lanes)
        count = builder.insert_element(numbers(None), builder.trunc(self.room, numbers.element), I32(0))
        return builder.icmp_signed("<", numbers(list(range(lanes))), shuffle(builder, count, count, [0] * lanes))


def _define_access(load: Any, store: Any, clipped: bool) -> None:
    @rule(load)
    def _load(array: ArrayType, start: Type, lanes: Type) -> Meaning:
        result = VectorType(array.scalar, constant(lanes))

        def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value, _: Value) -> Value:
            at = context.cast(builder, at, start, types.int64)
            return widen(builder, array.dtype, Window(builder, array, value, at, result.lanes).load(clipped))

        return (result, emit) if array.ndim == 1 else None

    @rule(store)
    def _store(array: ArrayType, start: Type, vector: VectorType) -> Meaning:
        def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value, new: Value) -> None:
            at = context.cast(builder, at, start, types.int64)
            Window(builder, array, value, at, vector.lanes).store(narrow(builder, array.dtype, new), clipped)

        return (types.none, emit) if array.ndim == 1 and vector.scalar == array.scalar else None


_define_access(language.load, language.store, clipped=False)
_define_access(language.load_clipped, language.store_clipped, clipped=True)


def _define_prefetch(primitive: Any, closeness: int) -> None:
    @rule(primitive)
    def _prefetch(array: ArrayType, index: Type) -> Meaning:
        def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value) -> None:
            address = builder.bitcast(_select(context, builder, array, value, index, at).data, I8.as_pointer())
            to_read, as_data = I32(0), I32(1)
            llvm_intrinsic(builder, "prefetch.p0", ir.VoidType(), address, to_read, I32(closeness), as_data)

        return types.none, emit


_define_prefetch(language.prefetch, closeness=3)
_define_prefetch(language.prefetch_far, closeness=2)
