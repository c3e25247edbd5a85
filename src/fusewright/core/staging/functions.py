"""Modules, functions, variables and control flow, for staged code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from fusewright.core import machine_code
from fusewright.core.staging.llvm import I8, I32, I64, POINTER, call_symbol
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, Number, Staged, constant, llvm_type
from fusewright.core.target import TARGET
from fusewright.core.threads import POOL_SYMBOL

Argument: TypeAlias = Pointer | Index
Parameter: TypeAlias = torch.dtype | type[int]  # a pointer to elements of this dtype, or an int64


class Variable:
    """It lives in a register."""

    def __init__(self, code: "Code", first: Staged) -> None:
        self._like, self._slot = first, code.allocate(first.value.type)
        self.set(first)

    def get(self) -> Staged:
        return self._like.holding(self._like.builder.load(self._slot, typ=self._like.value.type))

    def set(self, value: Number) -> None:
        like = self._like
        like.builder.store(constant(like.builder, value, like.dtype, like.lanes).value, self._slot)


class Code:
    """The place where instructions are being added."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, number: Any, dtype: torch.dtype = torch.int64, lanes: int = 1) -> Staged:
        return constant(self.builder, number, dtype, lanes)

    def variable(self, first: Index) -> Variable:
        return Variable(self, first if isinstance(first, Staged) else self.constant(first))

    def allocate(self, kind: ir.Type) -> Any:
        at_entry = ir.IRBuilder()
        at_entry.position_at_start(self.builder.function.entry_basic_block)
        slot = at_entry.alloca(kind)
        slot.type = POINTER
        self.builder.position_at_end(self.builder.block)
        return slot

    def array(self, dtype: torch.dtype, count: Index) -> Pointer:
        """Unset memory on the stack."""
        if isinstance(count, Staged):
            return Pointer.of(self.builder, self.builder.alloca(llvm_type(dtype), count.value), dtype)
        slot = self.allocate(ir.ArrayType(llvm_type(dtype), count))
        slot.align = TARGET.vector_bytes if dtype.is_floating_point else dtype.itemsize
        return Pointer(self.builder, slot, dtype)

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Over `range(start, stop, step)`, for a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index.holding(self.builder.add(index.value, I64(step), flags=["nsw"])))

    @contextlib.contextmanager
    def loops(self, counts: Sequence[Index]) -> Iterator[list[Index]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(0, count)) for count in counts]

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Staged]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def branch(
        self,
        condition: Staged | bool,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
        likely: bool | None = None,
    ) -> None:
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        *arms, end = (self.builder.append_basic_block() for _ in range(3))
        jump = self.builder.cbranch(condition.value, *arms)
        if likely is not None:
            jump.set_weights([99, 1] if likely else [1, 99])
        for block, emit in zip(arms, (then, otherwise), strict=True):
            self.builder.position_at_end(block)
            emit()
            if not self.builder.block.is_terminated:
                self.builder.branch(end)
        self.builder.position_at_end(end)

    def call(self, function: str | Staged, *arguments: Argument) -> Staged:
        """By name, or by address. Every staged function returns an int64."""
        values = [self._value(argument) for argument in arguments]
        if isinstance(function, str):
            return Staged(self.builder, call_symbol(self.builder, function, I64, *values), torch.int64)
        kind = ir.FunctionType(I64, [value.type for value in values]).as_pointer()
        return Staged(self.builder, self.builder.call(self.builder.inttoptr(function.value, kind), values), torch.int64)

    def data(self, name: str) -> Pointer:
        """Bytes that another module defines."""
        module = self.builder.module
        symbol = module.globals.get(name) or ir.GlobalVariable(module, I8, name)
        return Pointer.of(self.builder, symbol, torch.uint8)

    def words(self, arguments: Sequence[Argument], room: int = 0) -> Pointer:
        """Integers and addresses, side by side on the stack."""
        words = self.array(torch.int64, max(len(arguments), room, 1))
        for position, argument in enumerate(arguments):
            words[position] = argument.address() if isinstance(argument, Pointer) else argument
        return words

    def call_in_parallel(self, function: str, tasks: Staged, *arguments: Argument) -> None:
        """`function(*arguments, task, tasks)` for each task, on torch's pool."""
        name = f"{function}.tasks"
        with define(self.builder.module, name, [int, int, torch.int64]) as (inside, (first, last, words)):
            *received, count = (
                Pointer.at(words[at], argument.dtype) if isinstance(argument, Pointer) else words[at]
                for at, argument in enumerate((*arguments, tasks))
            )
            with inside.loop(first, last) as task:
                inside.call(function, *received, task, count)
        callback = self.builder.bitcast(self.builder.module.globals[name], POINTER)
        closure = self.words([*arguments, tasks]).value
        call_symbol(self.builder, POOL_SYMBOL, I32, I64(0), tasks.value, I64(1), callback, closure)

    def leave(self, result: Index) -> None:
        self.builder.ret(self._value(result))

    def _value(self, argument: Argument) -> Any:
        return I64(argument) if isinstance(argument, int) else argument.value


class Module:
    def __init__(self) -> None:
        self._module = ir.Module()

    def __str__(self) -> str:
        return str(self._module)

    def define(
        self, name: str, parameters: Sequence[Parameter], *attributes: str
    ) -> contextlib.AbstractContextManager[tuple[Code, list[Any]]]:
        """A function, whose pointers must not overlap where it writes. It may already have been called."""
        return define(self._module, name, parameters, *attributes)

    def compile(self, exported: Sequence[str]) -> bytes:
        with machine_code.compiling:
            machine, module = TARGET.machine(), llvm.parse_assembly(str(self))
            machine_code.optimise(module, exported, machine, unroll=False)
            return machine.emit_object(module)


@contextlib.contextmanager
def define(
    module: ir.Module, name: str, parameters: Sequence[Parameter], *attributes: str
) -> Iterator[tuple[Code, list[Any]]]:
    kind = ir.FunctionType(I64, [I64 if parameter is int else POINTER for parameter in parameters])
    function = module.globals.get(name) or ir.Function(module, kind, name)
    for attribute in ("nounwind", *attributes):
        function.attributes.add(attribute)
    builder, arguments = ir.IRBuilder(function.append_basic_block()), list[Any]()
    for parameter, value in zip(parameters, function.args, strict=True):
        if isinstance(parameter, torch.dtype):
            value.add_attribute("noalias")
        arguments.append(
            Pointer(builder, value, parameter)
            if isinstance(parameter, torch.dtype)
            else Staged(builder, value, torch.int64)
        )
    yield Code(builder), arguments
    if not builder.block.is_terminated:
        builder.ret(I64(0))
