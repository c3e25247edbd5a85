"""Carries in-place writes on a computed weight, such as `nn.init.normal_(layer.weight)`, back to its parameters.

The weight and its views are a tensor subclass, which sees every torch function that is called on them.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusewright.core import internals
from fusewright.core.dispatch import is_exporting, is_jit_tracing
from fusewright.reparam.caching import thaw
from fusewright.reparam.calls import call_that_owns
from fusewright.reparam.factors import has_values
from fusewright.reparam.rules import Rule, rules_of

Unwatched = internals.subclass_functions_disabled

# The layer, its rule, and the whole weight if this is a view. The reference is weak, or a layer that keeps a weight
# would keep itself alive.
Origin = tuple["weakref.ref[nn.Module]", Rule, Tensor | None]

_WRITERS = {
    *(f"__{name}__" for name in ("set", "setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")),
    *("broadcast", "all_reduce", "reduce", "recv"),  # of torch.distributed
}


class _AkinToParameter(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        # `torch.testing.assert_close` compares two tensors only if one is an instance of the other's type.
        return type(instance) is nn.Parameter or issubclass(type(instance), cls)


class ComputedWeight(Tensor, metaclass=_AkinToParameter):
    """A computed weight, or a view of one. Results that share no memory with it are plain tensors."""

    computed_by: Origin

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        writes, may_view = _effects(func)
        if (writes or kwargs) and (targets := _targets(writes, args, kwargs)):
            if is_dynamo_compiling():
                internals.break_graph("an in-place write to a computed weight, such as a normalised one")
            return _write(targets, func, args, kwargs)
        if len(types) > 1 and not all(issubclass(cls, kind) for kind in types):  # another subclass gets its turn
            args, kwargs = internals.tree_map_only(is_computed, _plain, (args, kwargs))
            return func(*args, **kwargs)
        with Unwatched():
            result = func(*args, **kwargs)
            return _watch_views(result, args[0], may_view) if args and type(args[0]) is cls else result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain(self).detach(), memo)

    @property
    def _is_param(self) -> bool:
        # A compiled function runs first under a dispatch mode that refuses every tensor subclass but parameters.
        # `__torch_function__` is off in there.
        return type(self) is ComputedWeight and not internals.torch_function_is_enabled()

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """`nn.Parameter(weight)` marks its result so, and training that must not move g and v."""
        del self.computed_by
        self.__class__ = nn.Parameter if type(self) is ComputedWeight else type(self).__bases__[1]  # type: ignore[assignment]
        self._is_param = True


def is_computed(value: Any) -> bool:
    return issubclass(type(value), ComputedWeight)


def owner(tensor: ComputedWeight) -> nn.Module | None:
    """The layer, while it still computes this weight."""
    reference, rule, _ = tensor.computed_by
    module = reference()
    return module if module is not None and rules_of(module).get(rule.name) == rule else None


def watched(tensor: Any, origin: Origin) -> Tensor:
    """The same tensor, whose writes will reach the layer."""
    if type(tensor) is Tensor and is_dynamo_compiling():
        tensor = tensor.view_as(tensor).as_subclass(ComputedWeight)  # Dynamo can't retype `weight.T` itself
    elif type(tensor) is Tensor:
        tensor.__class__ = ComputedWeight  # unlike `as_subclass`, this adds no node to the graph
    elif not is_dynamo_compiling() and (kind := _watched_class(tensor.__class__)):
        tensor.__class__ = kind
    else:
        return tensor
    tensor.computed_by = origin
    return tensor


@functools.cache
def _watched_class(kind: Any) -> type | None:
    """For a weight that is a subclass already: a DTensor under FSDP2, or a fake tensor under `torch.export`."""
    if issubclass(kind, ComputedWeight):
        return kind
    if getattr(kind, "__torch_dispatch__", Tensor.__torch_dispatch__) is Tensor.__torch_dispatch__:
        return None

    def to_local(self: ComputedWeight, **kwargs: Any) -> Any:
        return _watch_views(kind.to_local(self, **kwargs), self, True)

    members = {"to_local": to_local} if hasattr(kind, "to_local") else {}
    return _AkinToParameter(kind.__name__, (ComputedWeight, kind), members)


@functools.lru_cache(1024)
def _effects_by_name(name: str) -> tuple[bool, bool]:
    name = name.partition(".")[0]  # an overload, such as `mul_.Tensor`
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    views = any(getattr(packet, overload).is_view for overload in getattr(packet, "overloads", list)())
    writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    return writes, views or name in ("__get__", "__getitem__")


@internals.constant_under_dynamo
def _effects(func: Any) -> tuple[bool, bool]:
    """Whether a function writes to its first argument, and whether it may return a view of it."""
    return _effects_by_name(getattr(func, "__name__", ""))


def _targets(writes: bool, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The computed weights that a call changes."""
    found = kwargs.get("out")
    if kwargs.get("max_norm") is not None and len(args) > 1:  # an embedding renormalises its rows
        found = args[1]
    elif found is None and (writes or kwargs.get("inplace")):
        found = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return [item for item in (found if isinstance(found, tuple | list) else [found]) if is_computed(item)]


def _watch_views(result: Any, of: ComputedWeight, may_view: bool) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_watch_views(item, of, may_view) for item in result])
    if isinstance(result, Tensor):
        has_memory = type(of) is ComputedWeight and not is_dynamo_compiling()
        if not is_computed(result) and (internals.is_alias_of(result, of) if has_memory else may_view):
            module, rule, whole = of.computed_by
            return watched(result, (module, rule, of if whole is None else whole))
    elif isinstance(base := getattr(result, "base", None), Tensor) and internals.is_alias_of(base, of):
        result.flags.writeable = False  # we would not see NumPy's writes
    return result


def _plain(tensor: Tensor) -> Tensor:
    with Unwatched():
        return tensor.view_as(tensor)


def _write(targets: list[ComputedWeight], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call that changes `targets` in place, and assign each changed weight to its layer."""
    attribute = func.__self__.__name__ if func.__name__ == "__set__" else None
    pending = []
    with Unwatched():
        for target in targets:
            module, (_, rule, whole) = owner(target), target.computed_by
            if module is None:
                continue
            if call := call_that_owns(module, rule.name):
                call.changed.add(rule.name)
                thaw(rule.sources(module))  # the next call must not get this tensor
            elif attribute == "requires_grad" or func.__name__ == "requires_grad_":
                for source in rule.sources(module) if whole is None else ():
                    source.requires_grad_(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
                if whole is None and not target.is_leaf:
                    return target
            elif attribute == "data" and whole is None:
                _assign_if_changed(module, rule, _before_writing(module, rule), args[1])
            elif attribute is None:
                before, values = _before_writing(module, rule), (target if whole is None else whole).data
                values.copy_(before)  # the parameters may have moved since this was read
                pending.append((module, rule, before, values))
        result = func(*args, **kwargs)
        for change in pending:
            _assign_if_changed(*change)
    return result


@torch.no_grad()
def _before_writing(module: nn.Module, rule: Rule) -> Tensor:
    if is_jit_tracing() or is_exporting():
        raise RuntimeError(
            f"{rule.name} is computed from other parameters, so a traced or exported graph can't write to it. "
            "Remove the weight norm first."
        )
    thaw(rule.sources(module))
    return rule.compute(module).clone()


def _assign_if_changed(module: nn.Module, rule: Rule, before: Tensor, after: Tensor) -> None:
    # A layer that masks its weight in every forward must not invalidate the graph of the forward before.
    # Zeros are always assigned, because fresh memory often holds them, in a `v` that would never train.
    if not (are_equal(before, after) and after.any()):
        rule.assign(module, after)


def are_equal(known: Tensor, other: Any) -> bool:
    alike = isinstance(other, Tensor) and type(known.data) is type(other.data) and other.device == known.device
    return alike and has_values(known) and known.dtype == other.dtype and torch.equal(known, other)
