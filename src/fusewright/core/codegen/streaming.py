"""Stores that bypass the caches."""

from typing import Any

from llvmlite import ir
from numba import types

from fusewright.core import language
from fusewright.core.codegen.arrays import Window
from fusewright.core.codegen.rules import ArrayType, Meaning, Type, VectorType, rule
from fusewright.core.staging.halves import narrow
from fusewright.core.staging.llvm import I32, I64, Value, llvm_intrinsic, shuffle
from fusewright.core.target import TARGET


@rule(language.store_streaming)
def _store_streaming(array: ArrayType, start: Type, vector: VectorType) -> Meaning:
    def emit(context: Any, builder: ir.IRBuilder, value: Value, at: Value, new: Value) -> None:
        window = Window(builder, array, value, context.cast(builder, at, start, types.int64), vector.lanes)
        stored, alignment = narrow(builder, array.dtype, new), min(TARGET.cache_line, vector.lanes * window.itemsize)
        misplaced = builder.and_(builder.ptrtoint(window.pointer, I64), I64(alignment - 1))
        suits = builder.and_(window.fits(), builder.icmp_unsigned("==", misplaced, I64(0)))
        with builder.if_else(suits, likely=True) as (past_the_caches, as_usual):
            with past_the_caches:
                _store_by_lines(builder, stored, window.pointer, alignment, alignment // window.itemsize)
            with as_usual:
                window.store(stored, clipped=True)

    return (types.none, emit) if array.ndim == 1 and vector.scalar == array.scalar else None


def _store_by_lines(builder: ir.IRBuilder, vector: Value, pointer: Value, size: int, lanes: int) -> None:
    """Where LLVM splits a wide store itself, it can lose the hint."""
    for line, first in enumerate(range(0, vector.type.count, lanes)):
        part = shuffle(builder, vector, vector, range(first, first + lanes))
        place = builder.gep(builder.bitcast(pointer, part.type.as_pointer()), [I64(line)])
        builder.store(part, place, align=size).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@rule(language.finish_streaming)
def _finish_streaming() -> Meaning:
    def emit(context: Any, builder: ir.IRBuilder) -> None:
        if TARGET.triple.startswith("x86"):  # elsewhere they are ordered like any other store
            llvm_intrinsic(builder, "x86.sse.sfence", ir.VoidType())

    return types.none, emit
