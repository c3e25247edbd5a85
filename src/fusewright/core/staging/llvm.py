"""LLVM's types and intrinsics, for staged code and for the kernel language alike."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, POINTER = ir.FloatType(), ir.DoubleType(), ir.PointerType()


def shaped_like(value: Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def mangled(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def shuffle(builder: ir.IRBuilder, a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """These lanes of `a` followed by `b`."""
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def call_symbol(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def llvm_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    return call_symbol(builder, f"llvm.{name}", result, *arguments)
