"""Running copies of a model, so that nothing about the original or the process changes."""

import contextlib
import copy
import random
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusewright.core.internals import (
    FakeTensor,
    FunctionalTensor,
    buffers_of,
    dynamo_is_imported,
    non_persistent_buffers_of,
    parameters_of,
    read_address,
    uncompiled,
    without_torch_compile,
)

UNCHECKED = "unchecked"
RECORD = "_rescaled"  # the attribute under which a rescaled module has its record

_PLAIN = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set}


class _Running(threading.local):
    """The call of a rescaled module that this thread is in."""

    def __init__(self) -> None:
        self.recheck: Any = None
        self.inside = False  # all that compiled code reads, so that it is not compiled again for each verdict


running = _Running()
verdict_around: ContextVar[Any] = ContextVar("verdict", default=None)  # every guard reads it, and this is quickest


@dataclass(eq=False)
class Stored:
    """One floating-point parameter or buffer, with every name that it is tied under."""

    names: list[str]
    aliases: list[Tensor]
    persistent: bool = False  # part of the state_dict
    wide: bool = False  # its module keeps it in float32 through a cast
    entangled: bool = False  # shares memory in another way than being tied, so it can't change alone

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        return self.aliases[0]


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, or a method of one: got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{name or 'the model'} is TorchScript. Pass the module that it was made from.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet. Load the weights, or run a lazy model once, first.")


def entry(model: nn.Module, method: str) -> Callable[..., Any]:
    return model if method == "forward" else getattr(model, method)


def is_dense_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point() and item.layout is torch.strided and not item.is_nested


def is_concrete(tensor: Tensor) -> bool:
    """Whether it has values of its own, and is no tracer's or transform's."""
    is_traced = isinstance(tensor, FakeTensor | FunctionalTensor)
    return not (is_traced or tensor.is_meta or torch.func.debug_unwrap(tensor) is not tensor)


def sizes(tensor: Tensor) -> list[int]:
    """The sizes of this example, without fixing those that a tracer keeps open."""
    if tensor.is_nested:
        return []
    return [size if isinstance(size, int) else size.node.hint or 2 for size in tensor.shape]


def stand_in(tensor: Tensor) -> Tensor:
    """Ones are valid as an index, a length, a mask and a variance."""
    return torch.ones(sizes(tensor), dtype=tensor.dtype, device=tensor.device)


def stored_tensors(model: nn.Module) -> list[Stored]:
    found: dict[object, Stored] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is None or not is_dense_float(tensor):
                continue
            address = is_concrete(tensor) and read_address(tensor)
            view = (tensor.device, address, tensor.shape, tensor.stride(), tensor.dtype) if address else tensor
            stored = found.setdefault(view, Stored([], []))
            stored.names.append(qualified(path, name))
            stored.aliases.append(tensor)
            stored.wide |= "_apply" in vars(module)
            stored.persistent |= name not in non_persistent_buffers_of(module)

    furthest, end = None, 0
    in_memory = (each for each in found.values() if is_concrete(each.tensor) and each.tensor.numel())
    for stored in sorted(in_memory, key=lambda each: read_address(each.tensor)):
        tensor = stored.tensor
        stored.entangled = extent(tensor) < tensor.numel()
        if furthest and read_address(tensor) < end and tensor.device == furthest.tensor.device:
            stored.entangled = furthest.entangled = True
        if (stop := read_address(tensor) + extent(tensor) * tensor.itemsize) > end:
            furthest, end = stored, stop
    return list(found.values())


def qualified(module: str, attribute: str) -> str:
    return f"{module}.{attribute}" if module else attribute


def extent(tensor: Tensor) -> int:
    """How many elements of its storage lie between a tensor's first and last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def replicate(model: nn.Module, convert: Callable[[Stored], Tensor]) -> nn.Module:
    """A deep copy that holds `convert`'s tensors. The original's are never copied, and ties are kept."""
    with torch.inference_mode(False), torch.no_grad():
        # deepcopy refuses computed tensors, such as torch's weight norm leaves behind.
        memo = {id(tensor): tensor.detach().clone() for tensor in held_tensors(model) if not tensor.is_leaf}
        for stored in stored_tensors(model):
            data = convert(stored).detach()
            for alias in stored.aliases:
                memo[id(alias)] = nn.Parameter(data, False) if isinstance(alias, nn.Parameter) else data
        try:
            replica = copy.deepcopy(model, memo)
            for part in replica.modules():
                if without_torch_compile(part) is part:  # torch's wrapper has made itself a new `forward`
                    _uncompile(part, memo)
        except Exception as error:
            error.add_note("fusewright runs a copy of the model, so `copy.deepcopy(model)` must work.")
            raise
    originals = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    if any(id(item) in originals for item in (*replica.modules(), *replica.parameters(), *replica.buffers())):
        raise ValueError("A deep copy of the model shares modules or weights with it, so it can't be run apart.")
    return replica


def _uncompile(module: nn.Module, memo: dict[int, Any]) -> None:
    """A deep copy of a compiled method is still bound to the original."""
    places: list[tuple[Any, str]] = [(module, name) for name, item in vars(module).items() if callable(item)]
    forward: Any = getattr(vars(module).get(RECORD), "guard", None) or vars(module).get("forward")
    while hasattr(forward, "inner"):  # a guard, or another of our wrappers
        places.append((forward, "inner"))
        forward = forward.inner
    for holder, name in places:
        if isinstance(item := getattr(holder, name), FunctionType) and uncompiled(item) is not item:
            setattr(holder, name, copy.deepcopy(uncompiled(item), memo))


def release(replica: nn.Module) -> None:
    """Free a copy's weights now. Hooks form cycles, so the memory would otherwise wait for the collector."""
    for tensor in (*replica.parameters(), *replica.buffers()):
        if is_dense_float(tensor):
            tensor.data = tensor.new_empty(0)


def held_tensors(model: nn.Module) -> list[Tensor]:
    """Parameters, buffers, and whatever else the modules keep as attributes."""
    items = (item for part in model.modules() for name, item in vars(part).items() if name != RECORD)
    return tensors_in([item for item in items if not hasattr(type(item), "__wrapped__")])  # nor is a guard entered


def tensors_in(item: Any) -> list[Tensor]:
    """Every tensor in nested containers and in the attributes of objects, such as a cache. Modules are not entered."""
    found, seen, waiting = [], {}, [item]
    while waiting:
        item = waiting.pop()
        if type(item) in _PLAIN or (type(item) in _CONTAINERS and not item):  # most of a module's attributes
            continue
        if id(item) in seen or isinstance(item, nn.Module | type | FunctionType | MethodType | ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.append(item)
            continue
        inside = list(item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ())
        inside += getattr(item, "__dict__", {}).values()
        inside += [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
        waiting += reversed(inside)
    return found


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self, dtype: torch.dtype | None = None) -> "Batch":
        """A copy that a model may change, with its floating-point tensors in `dtype`."""
        with torch.inference_mode(False):
            memo = {
                id(tensor): (tensor.detach() if is_concrete(tensor) else stand_in(tensor)).to(
                    dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=True
                )
                for tensor in tensors_in(self)
            }
            return copy.deepcopy(self, memo)


def as_batch(inputs: Any) -> Batch:
    if isinstance(inputs, Tensor | PackedSequence):
        return Batch((inputs,), {})
    if isinstance(inputs, tuple):
        return Batch(inputs, {})
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs))
    raise TypeError(
        f"inputs must be a tensor, a tuple of arguments or a dict of keyword arguments: got {type(inputs).__name__}"
    )


def as_batches(inputs: Any) -> list[Batch]:
    if not isinstance(inputs, list):
        return [as_batch(inputs)]
    if not inputs:
        raise ValueError("inputs is an empty list: at least one batch is needed")
    return [as_batch(batch) for batch in inputs]


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """For one forward pass: the same random numbers each time, and each step eager, unfused, unguarded and uncast."""
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.callback(verdict_around.reset, verdict_around.set(UNCHECKED))
        stack.callback(setattr, running, "inside", running.inside)
        running.inside = True
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if dynamo_is_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        with torch.inference_mode(False), torch.no_grad():
            yield
