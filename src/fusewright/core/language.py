"""The language of CPU kernels: the Python that Numba compiles, plus the types and primitives declared here.

A kernel never allocates, raises or checks an index. It sees tensors as `Array`s and computes on `Vector`s.
`codegen` gives these declarations their meaning, and is imported, with Numba, only when something must be compiled.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, TypeVarTuple

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Arguments = ParamSpec("_Arguments")
_Shared = TypeVarTuple("_Shared")

Array: TypeAlias = Any
"""A tensor outside a kernel. Inside, a view with `.shape`, indexed by integers and plain slices.

The last axis is contiguous. Negative indices don't wrap. float16 and bfloat16 are read and written as float32.
"""

Vector: TypeAlias = Any
"""A fixed number of lanes, with Python's operators. One wider than a register occupies several.

A scalar operand takes the vector's type. A comparison gives a mask, and is false for NaN.
"""


class Const(int):
    """An integer that is compiled into the kernel: loops over it unroll, and it may be a number of lanes."""

    __slots__ = ()


NATIVE_FUNCTIONS: set[Callable[..., Any]] = set()


def native(function: _Function) -> _Function:
    """Let kernels call `function`, or take it as an argument. It stays an ordinary function too."""
    NATIVE_FUNCTIONS.add(function)
    return function


def inline(function: _Function) -> _Function:
    """Like `native`, for a function that must melt into its caller, as all that take or return vectors should."""
    vars(function)["always_inline"] = True
    return native(function)


def staged(emit: Callable[Concatenate[Any, _Arguments], None]) -> Callable[_Arguments, None]:
    """Let kernels call `emit(code, *arguments)`, which is `staging` code, without its first argument.

    It gets arrays as `StridedArray`s, literals and `Const`s as integers, and other integers as staged values.
    """

    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        _primitive()

    vars(function)["emit"] = emit
    return native(function)


def _on_staged(name: str, *operands: Any) -> Any:
    """Outside a kernel, the primitives that vector functions need also take the values of `staging`."""
    staged = [operand for operand in operands if hasattr(operand, "primitive")]
    return staged[0].primitive(name, operands) if staged else _primitive()


def _primitive() -> Any:
    raise RuntimeError("primitives exist only inside kernels")


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def share(count: int, task: int, tasks: int) -> tuple[int, int]:
    """The start and stop of one task's even share of `range(count)`."""
    return count * task // tasks, count * (task + 1) // tasks


# Memory


def load(array: Array, start: int, lanes: int) -> Vector:
    """`array[start : start + lanes]`, all of which must exist."""
    return _primitive()


def store(array: Array, start: int, vector: Vector) -> None:
    """The reverse of `load`."""
    _primitive()


def load_clipped(array: Array, start: int, lanes: int) -> Vector:
    """Like `load`, with zeros in the lanes past the array's end, so that a loop needs no tail."""
    return _primitive()


def store_clipped(array: Array, start: int, vector: Vector) -> None:
    """Like `store`, dropping the lanes past the array's end."""
    _primitive()


def store_streaming(array: Array, start: int, vector: Vector) -> None:
    """Like `store_clipped`, but aligned vectors go straight to memory, so their old contents are never read."""
    _primitive()


def finish_streaming() -> None:
    """Make this thread's streaming stores visible to the others."""
    _primitive()


def local(like: Any, *shape: int) -> Array:
    """An unset array of constant shape on the stack. It lives in registers if unrolled loops are all that index it.

    Here and below, `like` is a NumPy scalar type, or an array or vector whose arithmetic type is wanted.
    """
    return _primitive()


def reshape(array: Array, *shape: int) -> Array:
    """The array's memory, which must be contiguous, in another shape. Constant extents make addresses cheaper."""
    return _primitive()


def recast(like: Any, array: Array) -> Array:
    """The memory of a one-dimensional array, as elements of another type. Only `reshape` can say how many."""
    return _primitive()


def prefetch(array: Array, index: int) -> None:
    """Start to bring `array[index]` into the cache. The index may be out of range."""
    _primitive()


def prefetch_far(array: Array, index: int) -> None:
    """Like `prefetch`, but only as near as the second-level cache, for data that isn't needed soon."""
    _primitive()


# Vectors


def full(like: Any, value: float, lanes: int) -> Vector:
    return _primitive()


def lane_numbers(lanes: int) -> Vector:
    """0, 1, 2, ... as int32."""
    return _primitive()


def convert(like: Any, value: Any) -> Any:
    """The same numbers in another type, for a vector or a scalar. A float must fit the integer that it is cut to."""
    return _primitive()


def reinterpret(like: Any, value: Any) -> Any:
    """The same bits in another type of their size, for a vector or a scalar."""
    return _primitive()


def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c`, rounded once where the processor can. Nothing else is ever fused or reordered."""
    return _on_staged("fma", a, b, c)


def where(mask: Vector, a: Vector, b: Vector) -> Vector:
    return _primitive()


def minimum(a: Vector, b: Vector) -> Vector:
    """`where(a < b, a, b)`, which is one instruction. NaN comes through from `b` alone."""
    return _on_staged("minimum", a, b)


def maximum(a: Vector, b: Vector) -> Vector:
    """`where(a > b, a, b)`."""
    return _on_staged("maximum", a, b)


def square_root(value: Any) -> Any:
    """Of a vector or a scalar."""
    return _primitive()


def power_of_two(exponent: Vector) -> Vector:
    """`2 ** exponent`, for whole floats from the type's least normal exponent to one above its greatest."""
    return _on_staged("power_of_two", exponent)


def nearest_whole(vector: Vector) -> Vector:
    """Rounded to whole floats, for magnitudes below a million."""
    return _on_staged("nearest_whole", vector)


def leading_bits(vector: Vector) -> Vector:
    """The top 32 bits of each float, as int32. Floats that aren't negative keep their order, or become equal."""
    return _primitive()


def lane_bits(like: Any) -> int:
    """The constant 32 or 64."""
    return _on_staged("lane_bits", like)


def lanes_in(registers: int, like: Any) -> int:
    """How many lanes fill a constant number of registers, as a `Const`."""
    return _primitive()


# Across lanes


def sum_lanes(vector: Vector) -> Any:
    """Added in a fixed tree."""
    return _primitive()


def min_lanes(vector: Vector) -> Any:
    return _primitive()


def max_lanes(vector: Vector) -> Any:
    return _primitive()


def even_lanes(a: Vector, b: Vector) -> Vector:
    """Lanes 0, 2, 4, ... of `a` followed by `b`."""
    return _primitive()


def odd_lanes(a: Vector, b: Vector) -> Vector:
    return _primitive()


def mask_bits(mask: Vector) -> int:
    """An integer with bit i set where lane i is."""
    return _primitive()


def lowest_bit(bits: int) -> int:
    """The position of the lowest set bit. There must be one."""
    return _primitive()


def count_bits(bits: int) -> int:
    return _primitive()


# Threads


def parallel_for(tasks: int, body: Callable[[int, *_Shared], None], *shared: *_Shared) -> None:
    """Run `body(task, *shared)` for each task on torch's pool, and wait for all. One task runs on the calling thread.

    A task gets the same thread, and so the same cache, in every call. But tasks may run one after another, as they
    do in a nested call, so none may wait for another.
    """
    _primitive()


def parallel_queue(workers: int, items: int, body: Callable[[int, int, *_Shared], None], *shared: *_Shared) -> None:
    """Run `body(worker, item, *shared)` for each item, on whichever worker is free. This balances uneven work."""
    _primitive()
