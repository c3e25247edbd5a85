"""The code of `map`'s functions, on scalars and vectors alike, so that a loop's tail gives the same bits."""

import operator
from collections.abc import Callable

import torch

from fusewright.core.staging.functions import Code
from fusewright.core.staging.values import Staged
from fusewright.linalg import elementary, functions


def _minimum(a: Staged, b: Staged) -> Staged:
    return (a != a).where(a, a.minimum(b)) if a.dtype.is_floating_point else a.minimum(b)


def _maximum(a: Staged, b: Staged) -> Staged:
    return (a != a).where(a, a.maximum(b)) if a.dtype.is_floating_point else a.maximum(b)


def _harmless(divisor: Staged) -> Staged:
    """The processor traps on 0, which a check has refused, and on -1 under the least integer."""
    return ((divisor == 0) | (divisor == -1) if divisor.dtype.is_signed else divisor == 0).where(1, divisor)


def _divide(a: Staged, b: Staged) -> Staged:
    if a.dtype.is_floating_point:
        return a / b
    return (b == -1).where(-a, a / _harmless(b)) if a.dtype.is_signed else a / _harmless(b)


def _fmod(a: Staged, b: Staged) -> Staged:
    return a.from_c_library("fmod", b) if a.dtype.is_floating_point else a % _harmless(b)


def _remainder(a: Staged, b: Staged) -> Staged:
    rest = _fmod(a, b)
    return ((rest != 0) & ((rest < 0) ^ (b < 0))).where(rest + b, rest)


_OF_ANY_DTYPE: dict[str, Callable[..., Staged]] = {
    **{name: getattr(operator, name) for name in ("sub", "mul", "neg", "abs", "xor", "eq", "ne", "lt", "le")},
    **{name: operator.methodcaller("intrinsic", name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "add": lambda a, b: a | b if a.dtype == torch.bool else a + b,
    "div": _divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "min": _minimum,
    "max": _maximum,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Staged.where,
    "round": operator.methodcaller("intrinsic", "nearbyint"),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
}
_OF_FLOAT32: dict[str, Callable[[Staged], Staged]] = {
    name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "erf")
}


def cast(x: Staged, dtype: torch.dtype) -> Staged:
    """LLVM converts floats to integers lane by lane. A short integer can instead be read from a float's low bits."""
    if x.dtype != torch.float32 or dtype not in (torch.uint8, torch.int8, torch.int16):
        return x.to(dtype)
    return (x.intrinsic("trunc").maximum(-(2.0**22)).minimum(2.0**22) + 1.5 * 2**23).view(torch.int32).to(dtype)


def apply(code: Code, function: str, x: Staged, *others: Staged) -> Staged:
    if function in _OF_ANY_DTYPE:
        return _OF_ANY_DTYPE[function](x, *others)
    if x.dtype == torch.float32 and function in _OF_FLOAT32:
        return _OF_FLOAT32[function](x)
    if x.dtype == torch.float32 and function in ("sin", "cos"):
        return elementary.sine(code, x, is_cosine=function == "cos")
    return x.from_c_library(function, *others)


def combine(code: Code, reduction: str, a: Staged, b: Staged) -> Staged:
    return apply(code, {"sum": "add", "prod": "mul"}.get(reduction, reduction), a, b)
