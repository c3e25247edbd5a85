"""The one way to launch. A short call is mostly Python, so all that depends on layouts is worked out once.

A planner gets a `Plan`, and its arguments with a `Placeholder` for each tensor. It lists results and launches, and the
plan becomes one straight function, such as:

    def run(arguments):
        match arguments:
            case [a0, a1, None] if guard(a0, a1) and thread_count() == 2 and grad_is_enabled() is False:
                r0 = empty((8, 64), (64, 1), torch.float32)
                launch(a0, a1, r0)
                return (r0,)
        return NotImplemented

A plan holds no values of its arguments, so it never goes stale.
"""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from fusewright.core import internals, memory
from fusewright.core.frames import Frame, address_of
from fusewright.core.placeholders import Placeholder, Storage
from fusewright.core.threads import thread_count

if TYPE_CHECKING:  # a machine with only a GPU needs no LLVM
    from fusewright.core.kernel import Kernel

Run: TypeAlias = Callable[[Sequence[Any]], Any]

PLAIN = (Tensor, torch.nn.Parameter)

_SIZES_KEPT = 256  # plans are filed by the sizes of their first two arguments
_KEPT_FOR_A_SIZE = 16  # these are tried one by one


class Plan:
    """The guard, the results and the launches of every call that is laid out like the one with these arguments.

    Arguments are CPU tensors, settings, and lists or tuples of those. Settings are compared by type and value.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.threads = thread_count()
        self._constants: list[Any] = []
        self._conditions: list[str] = []
        self._steps: list[str] = []
        self._arguments: dict[Storage, Tensor] = {}
        self._tensors: dict[Storage, tuple[str, Placeholder]] = {}  # the variable that holds each, and all of it
        self._bound: dict[int, Storage] = {}
        self._scratch: dict[Storage, int] = {}
        self._scratch_bytes, self._shares_scratch, self._scratch_is_exposed = 0, True, False
        self._variables, self._fixed = 0, list[Any]()
        self.arguments, self._pattern = self._bind(arguments)

    def needs_gradient(self, argument: Placeholder) -> bool:
        tensor = self._arguments.get(argument.storage)
        return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Placeholder:
        """A tensor that each call allocates. It may be returned whole."""
        result = Placeholder(Storage(), dtype, shape, strides)
        layout = tuple(result.shape), result.strides, dtype
        allocation = self._expression_of_call(internals.empty_strided_cpu, *map(self._constant, layout))
        if result.nbytes >= memory.HUGE_BYTES:
            allocation = self._expression_of_call(memory.on_huge_pages, allocation)
        self._tensors[result.storage] = (name := self._variable()), result
        self._steps.append(f"{name} = {allocation}")
        return result

    def empty_like(self, tensor: Placeholder, dtype: torch.dtype | None = None) -> Placeholder:
        return self.empty(tensor.shape, dtype or tensor.dtype, tensor.dense_strides())

    def contiguous(self, tensor: Placeholder, dtype: torch.dtype | None = None) -> Placeholder:
        """The tensor where it is contiguous and of that dtype already, and otherwise a copy."""
        if tensor.is_contiguous() and dtype in (None, tensor.dtype):
            return tensor.view(*tensor.shape)
        return self.copy(self.empty(tensor.shape, dtype or tensor.dtype), tensor)

    def copy(self, target: Placeholder, source: Placeholder) -> Placeholder:
        self.call(Tensor.copy_, target, source)
        return target

    def launch(self, kernel: "Kernel[...]", *arguments: Any) -> None:
        """The arrays among the arguments are placeholders, or tensors that never move."""
        bases: dict[str, int] = {}

        def locate(array: Placeholder) -> tuple[int | None, int]:
            if not array.numel():
                return None, 0
            address, offset = self._locate(array.storage)
            return bases.setdefault(address, len(bases)), offset

        frame = Frame(arguments, locate)
        self._steps.append(self._expression_of_call(kernel.bind(frame), *bases))
        self._fixed += frame.tensors
        self._shares_scratch &= not self._scratch_is_exposed

    def call(self, function: Callable[..., object], *arguments: Any, detached: bool = True) -> None:
        """Have each call run a Python function here, with real tensors for the placeholders."""
        self._steps.append(self._expression_of_call(function, *(self._expression(a, detached) for a in arguments)))
        self._scratch_is_exposed = bool(self._scratch)  # it may run another plan, between two launches of this one

    def finish(self, results: Any) -> Run:
        """The function that returns `results` for arguments that fit the plan, and `NotImplemented` for others."""
        names = [self._tensors[storage][0] for storage in self._arguments]
        conditions = [
            *self._conditions,
            self._expression_of_call(internals.tensor_guard(*self._arguments.values()), *names),
            f"{self._expression_of_call(torch.get_num_threads)} == {self._constant(torch.get_num_threads())}",
            f"{self._expression_of_call(torch.is_grad_enabled)} is {torch.is_grad_enabled()}",
        ]
        body = [*self._prologue(), *self._steps, f"return {self._expression(results, detached=False)}"]
        lines = [
            f"def bind({', '.join(f'c{number}' for number in range(len(self._constants)))}):",
            "  def run(arguments):",
            "    match arguments:",
            f"      case {self._pattern} if {' and '.join(conditions)}:",
            *(f"        {line}" for line in body),
            "    return NotImplemented",
            "  return run",
        ]
        run: Run = _compiled("\n".join(lines))(*self._constants)
        vars(run)["fixed"] = self._fixed  # frames hold the addresses of these tensors
        return run

    def _bind(self, value: Any) -> tuple[Any, str]:
        """What the planner sees of an argument, and the pattern that it matches."""
        if value is None:
            return None, "None"
        if isinstance(value, list | tuple):
            bound = [self._bind(item) for item in value]
            items = getattr(type(value), "_make", type(value))([item for item, _ in bound])
            return items, f"[{', '.join(pattern for _, pattern in bound)}]"
        name = self._variable()
        if not isinstance(value, Tensor):
            planned = self._constant(value)
            exact = ".hex()" if isinstance(value, float) else ""  # `==` takes -0.0 for 0.0, and never holds for NaN
            alike = f"type({name}) is type({planned}) and {name}{exact} == {planned}{exact}"
            self._conditions.append(f"({name} is {planned} or {alike})")
            return value, name
        if id(value) in self._bound:  # the guard takes each tensor once
            first, placeholder = self._tensors[self._bound[id(value)]]
            self._conditions.append(f"{name} is {first}")
            return placeholder, name
        if not value.is_cpu or value.is_neg():
            raise ValueError(f"a kernel can't read a tensor that is negated lazily, or on {value.device}")
        placeholder = Placeholder(Storage(), value.dtype, value.shape, value.stride())
        self._arguments[placeholder.storage], self._bound[id(value)] = value, placeholder.storage
        self._tensors[placeholder.storage] = name, placeholder
        return placeholder, name

    def _locate(self, storage: Storage) -> tuple[str, int]:
        """An expression for a tensor or an address, and the bytes from there."""
        if storage in self._tensors:
            name, _ = self._tensors[storage]
            return name if internals.TENSORS_ARE_HANDLES else self._expression_of_call(address_of, name), 0
        if not storage.nbytes:
            raise TypeError("a placeholder belongs to another plan")
        if storage not in self._scratch:
            self._scratch[storage] = self._scratch_bytes
            self._scratch_bytes += memory.in_whole_lines(storage.nbytes)
        return "block.address", self._scratch[storage]

    def _prologue(self) -> list[str]:
        if not self._scratch:
            return []
        size = self._constant(self._scratch_bytes)
        if not self._shares_scratch:
            return [f"block = {self._expression_of_call(memory.Block, size)}"]
        grown = self._expression_of_call(memory.larger_block, size)
        return [f"block = {self._constant(memory.of_this_thread)}.block", f"if block.size < {size}: block = {grown}"]

    def _expression(self, value: Any, detached: bool) -> str:
        if isinstance(value, list | tuple):
            items = "".join(f"{self._expression(item, detached)}, " for item in value)
            if type(value) in (list, tuple):
                return f"[{items}]" if type(value) is list else f"({items})"
            return self._expression_of_call(getattr(type(value), "_make", type(value)), f"({items})")
        if not isinstance(value, Placeholder):
            return "None" if value is None else self._constant(value)
        if value.storage not in self._tensors:
            raise TypeError("only kernels can see working memory: make a tensor with `empty`")
        name, whole = self._tensors[value.storage]
        tensor = f"{name}.detach()" if detached and self.needs_gradient(value) else name
        if (value.shape, value.strides, value.offset) == (whole.shape, whole.strides, 0):
            return tensor
        shape, strides, offset = map(self._constant, (value.shape, value.strides, value.offset))
        return f"{tensor}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset})"

    def _expression_of_call(self, function: Callable[..., object], *arguments: str) -> str:
        return f"{self._constant(function)}({', '.join(arguments)})"

    def _constant(self, value: Any) -> str:
        """No value enters the source, so plans that differ only in sizes share their bytecode."""
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Callable[..., Run]:
    names: dict[str, Any] = {}
    exec(compile(source, "<fusewright plan>", "exec"), names)
    return names["bind"]


def _no_plan(arguments: Sequence[Any]) -> Any:
    return NotImplemented


class Plans:
    """Calls `planner(plan, *arguments)` once for each layout of the arguments, and then runs its plan.

    `check(*arguments)` comes before the planner, and sees the real tensors. Threads may share this.
    """

    def __init__(self, planner: Callable[..., Any], check: Callable[..., object] | None = None) -> None:
        self._planner, self._check = planner, check
        self._by_size: dict[int, tuple[Run, ...]] = {}
        self.last: Run = _no_plan
        _all_plans.add(weakref.ref(self, _all_plans.discard))

    def __call__(self, *arguments: Any) -> Any:
        if (results := self.last(arguments)) is NotImplemented and (
            results := self.replay(arguments)
        ) is NotImplemented:
            return self._add(arguments)(arguments)
        return results

    def replay(self, arguments: Sequence[Any]) -> Any:
        """The results of a plan that fits, or `NotImplemented`."""
        for run in self._by_size.get(_size(arguments), ()):
            if (results := run(arguments)) is not NotImplemented:
                self.last = run
                return results
        return NotImplemented

    def forget(self) -> None:
        self._by_size, self.last = {}, _no_plan

    def _add(self, arguments: Sequence[Any]) -> Run:
        if self._check:
            self._check(*arguments)
        plan, size = Plan(arguments), _size(arguments)
        self.last = run = plan.finish(self._planner(plan, *plan.arguments))
        self._by_size[size] = run, *self._by_size.pop(size, ())[: _KEPT_FOR_A_SIZE - 1]
        for oldest in list(self._by_size)[:-_SIZES_KEPT]:
            self._by_size.pop(oldest, None)
        return run


def _size(arguments: Sequence[Any]) -> int:
    size = 0
    for value in arguments[:2]:
        while isinstance(value, (list, tuple)) and value:
            value = value[0]
        if type(value) in PLAIN:
            size = (size << 32) + value.numel()
    return size


_all_plans: set[weakref.ref[Plans]] = set()


def forget_plans() -> None:
    """For a change that no guard sees."""
    for reference in list(_all_plans):
        if plans := reference():
            plans.forget()


if hasattr(os, "register_at_fork"):  # a child has one thread, whatever torch says
    os.register_at_fork(after_in_child=forget_plans)
