"""Vectors: operators, conversions, and work across lanes. Their arithmetic is that of staged values."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types

from fusewright.core import language
from fusewright.core.codegen.rules import ConstType, Meaning, Type, VectorType, constant, rule, scalar_of
from fusewright.core.staging.llvm import I1, I32, I64, Value, llvm_intrinsic, mangled, shuffle
from fusewright.core.staging.values import Staged, llvm_type
from fusewright.core.target import TARGET

_SCALARS = (types.Number, ConstType)
_BINARY = [(VectorType, VectorType), *((VectorType, s) for s in _SCALARS), *((s, VectorType) for s in _SCALARS)]


def _as_vector(context: Any, builder: ir.IRBuilder, value: Value, kind: Type, vector: VectorType) -> Value:
    if isinstance(kind, VectorType):
        return value
    scalar = context.cast(builder, context.cast(builder, value, kind, scalar_of(kind)), scalar_of(kind), vector.scalar)
    first = builder.insert_element(context.get_value_type(vector)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * vector.lanes)


def _lanewise(compute: Callable[..., Staged], result: Callable[[Any], Type] = lambda vector: vector) -> Any:
    """The rule for `compute(*staged)` on vectors of one type, and on scalars beside them."""

    def meaning(*operands: Type) -> Meaning:
        vectors = {operand for operand in operands if isinstance(operand, VectorType)}
        if len(vectors) != 1:
            return None
        (vector,) = vectors

        def emit(context: Any, builder: ir.IRBuilder, *values: Value) -> Value:
            dtype, lanes = getattr(torch, vector.scalar.name), vector.lanes
            whole = (_as_vector(context, builder, *pair, vector) for pair in zip(values, operands, strict=True))
            # A staged value of one lane is a scalar, hence the casts.
            staged = (Staged(builder, builder.bitcast(x, llvm_type(dtype, lanes)), dtype, lanes) for x in whole)
            return builder.bitcast(compute(*staged).value, context.get_value_type(result(vector)))

        return result(vector), emit

    return meaning


def _every_other(first: int) -> Callable[[Staged, Staged], Staged]:
    return lambda a, b: a.shuffled(range(first, 2 * a.lanes, 2), b)


def _across_lanes(combine: Callable[[Staged, Staged], Staged]) -> Any:
    return _lanewise(lambda vector: vector.across_lanes(combine), scalar_of)


for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"):
    for _form in (f"__{_name}__", f"__i{_name}__"):
        rule(getattr(operator, _form), *_BINARY)(_lanewise(getattr(operator, _form)))
for _relation in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq):
    rule(_relation, *_BINARY)(_lanewise(_relation, lambda vector: VectorType(types.boolean, vector.lanes)))
for _unary in (operator.neg, operator.invert, abs):
    rule(_unary, (VectorType,))(_lanewise(_unary))
for _name in ("fma", "minimum", "maximum", "nearest_whole", "power_of_two"):
    rule(getattr(language, _name))(_lanewise(getattr(Staged, _name)))
rule(language.even_lanes)(_lanewise(_every_other(0)))
rule(language.odd_lanes)(_lanewise(_every_other(1)))
rule(language.sum_lanes)(_across_lanes(operator.add))
rule(language.min_lanes)(_across_lanes(Staged.minimum))
rule(language.max_lanes)(_across_lanes(Staged.maximum))


@rule(language.square_root)
def _square_root(value: Type) -> Meaning:
    return value, lambda _, builder, x: llvm_intrinsic(builder, f"sqrt.{mangled(x.type)}", x.type, x)


@rule(language.where)
def _where(mask: VectorType, a: Type, b: Type) -> Meaning:
    vector = a if isinstance(a, VectorType) else b

    def emit(context: Any, builder: ir.IRBuilder, chosen: Value, x: Value, y: Value) -> Value:
        return builder.select(chosen, *(_as_vector(context, builder, *side, vector) for side in ((x, a), (y, b))))

    return vector, emit


@rule(language.full)
def _full(like: Type, value: Type, lanes: Type) -> Meaning:
    vector = VectorType(scalar_of(like), constant(lanes))
    return vector, lambda context, builder, _, scalar, __: _as_vector(context, builder, scalar, value, vector)


@rule(language.lane_numbers)
def _lane_numbers(lanes: Type) -> Meaning:
    count = constant(lanes)
    return VectorType(types.int32, count), lambda *_: ir.VectorType(I32, count)(list(range(count)))


@rule(language.leading_bits)
def _leading_bits(vector: VectorType) -> Meaning:
    bits, integer = vector.scalar.bitwidth, torch.int64 if vector.scalar.bitwidth == 64 else torch.int32
    result = VectorType(types.int32, vector.lanes)
    return _lanewise(lambda x: (x.view(integer) >> bits - 32).to(torch.int32), lambda _: result)(vector)


@rule(language.lane_bits)
def _lane_bits(like: Type) -> Meaning:
    return types.int64, lambda *_: I64(scalar_of(like).bitwidth)


@rule(language.lanes_in)
def _lanes_in(registers: Type, like: Type) -> Meaning:
    lanes = constant(registers) * TARGET.vector_bytes * 8 // scalar_of(like).bitwidth
    return ConstType(lanes), lambda context, *_: context.get_dummy_value()


def _retyped(like: Type, value: Type) -> Type:
    return VectorType(scalar_of(like), value.lanes) if isinstance(value, VectorType) else scalar_of(like)


@rule(language.convert)
def _convert(like: Type, value: Type) -> Meaning:
    result, source, target = _retyped(like, value), scalar_of(value), scalar_of(like)
    grows = target.bitwidth > source.bitwidth
    instruction = {
        (True, True): "fpext" if grows else "fptrunc",
        (True, False): "fptosi",
        (False, True): "sitofp",
        (False, False): "sext" if grows else "trunc",
    }[isinstance(source, types.Float), isinstance(target, types.Float)]
    return result, lambda context, builder, _, x: getattr(builder, instruction)(x, context.get_value_type(result))


@rule(language.reinterpret)
def _reinterpret(like: Type, value: Type) -> Meaning:
    result = _retyped(like, value)
    return result, lambda context, builder, _, x: builder.bitcast(x, context.get_value_type(result))


@rule(language.mask_bits)
def _mask_bits(mask: VectorType) -> Meaning:
    return types.int64, lambda _, builder, value: builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), I64)


@rule(language.lowest_bit)
def _lowest_bit(bits: Type) -> Meaning:
    return types.int64, lambda _, builder, value: builder.cttz(value, I1(True))


@rule(language.count_bits)
def _count_bits(bits: Type) -> Meaning:
    return types.int64, lambda _, builder, value: builder.ctpop(value)
