"""The types that kernels add to Numba's, and the one way in which a primitive is given its meaning."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model

from fusewright.core.internals import AbstractTemplate, Conversion, infer_global
from fusewright.core.staging.llvm import F32, F64, I8, I16, I32, I64, Value

Type: TypeAlias = Any  # Numba's
Emit: TypeAlias = Callable[..., Value]
Meaning: TypeAlias = tuple[Type, Emit] | None

# For each dtype of a tensor: how it is stored, and how a kernel sees it.
_ELEMENTS = {
    torch.float16: (I16, types.float32),
    torch.bfloat16: (I16, types.float32),
    torch.float32: (F32, types.float32),
    torch.float64: (F64, types.float64),
    torch.uint8: (I8, types.uint8),
    torch.int32: (I32, types.int32),
    torch.int64: (I64, types.int64),
}


class VectorType(types.Type):
    def __init__(self, scalar: Type, lanes: int) -> None:
        self.scalar, self.lanes = scalar, lanes
        super().__init__(f"Vector[{scalar}, {lanes}]")


class ArrayType(types.Type):
    def __init__(self, dtype: torch.dtype, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        self.stored, self.scalar = _ELEMENTS[dtype]
        super().__init__(f"Array[{dtype}, {ndim}]")


class ConstType(types.Type):
    """Unlike Numba's literals, it keeps its value through calls and records."""

    def __init__(self, value: int) -> None:
        self.literal_value = value
        super().__init__(f"Const[{value}]")

    def can_convert_to(self, context: Any, other: Type) -> Any:
        return Conversion.promote if other == types.int64 else None


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@register_model(ArrayType)
class _ArrayModel(models.StructModel):
    def __init__(self, manager: Any, array: ArrayType) -> None:
        extents = types.UniTuple(types.int64, array.ndim)
        super().__init__(manager, array, [("data", types.voidptr), ("shape", extents), ("strides", extents)])


register_model(ConstType)(models.OpaqueModel)


@lower_cast(ConstType, types.Integer)
def _constant_value(context: Any, builder: ir.IRBuilder, source: ConstType, target: Type, value: Value) -> Value:
    return context.get_constant(target, source.literal_value)


def rule(function: Any, *patterns: tuple[Type, ...]) -> Callable[[Callable[..., Meaning]], Callable[..., Meaning]]:
    """Give `function` a meaning in kernels.

    The decorated rule takes the arguments' types. It returns None where it does not apply, and otherwise the
    result's type and `emit(context, builder, *values)`. For an operator that Numba also defines, `patterns` name the
    classes of operands that are ours.
    """

    def register(meaning_of: Callable[..., Meaning]) -> Callable[..., Meaning]:
        def applies(arguments: Sequence[Type]) -> bool:
            return not patterns or any(
                len(pattern) == len(arguments) and all(map(isinstance, arguments, pattern)) for pattern in patterns
            )

        class Template(AbstractTemplate):
            key = function
            prefer_literal = True

            def generic(self, arguments: Sequence[Type], keywords: dict[str, Type]) -> Any:
                meaning = meaning_of(*arguments) if applies(arguments) and not keywords else None
                return meaning and meaning[0](*arguments)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]) -> Value:
            meaning = meaning_of(*signature.args)
            assert meaning is not None
            result = meaning[1](context, builder, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

        infer_global(function, types.Function(Template))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        return meaning_of

    return register


def constant(kind: Type) -> int:
    if not isinstance(kind, ConstType | types.IntegerLiteral):
        raise TypeError(f"expected a Const or an integer literal: got {kind}")
    return kind.literal_value


def scalar_of(like: Type) -> Type:
    """The arithmetic type of an array, a vector, a scalar or a NumPy scalar type."""
    if isinstance(like, ArrayType | VectorType):
        return like.scalar
    if isinstance(like, ConstType):
        return types.int64
    return like.instance_type if isinstance(like, types.NumberClass) else types.unliteral(like)


def call_natively(
    context: Any, builder: ir.IRBuilder, function: Type, argument_types: Sequence[Type], arguments: Sequence[Value]
) -> None:
    """Call a native function from a C function of our own, which has no caller to hand an error code to."""
    signature = context.typing_context.resolve_function_type(function, tuple(argument_types), {})
    # Numba's calls pass errors up by its own convention, so one function in that convention stands between.
    kind = context.call_conv.get_function_type(types.none, argument_types)
    between = ir.Function(builder.module, kind, builder.module.get_unique_name("between"))
    between.linkage = "internal"
    between.attributes.add("alwaysinline")
    inner = ir.IRBuilder(between.append_basic_block())
    received = context.call_conv.decode_arguments(inner, argument_types, between)
    passed = [context.cast(inner, *cast) for cast in zip(received, argument_types, signature.args, strict=True)]
    context.get_function(function, signature)(inner, passed)
    context.call_conv.return_native_none(inner)
    context.call_conv.call_function(builder, between, types.none, argument_types, arguments)
