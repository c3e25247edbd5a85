"""The class that a layer has while some of its weights are computed.

It is a subclass of the layer's own, with a property for each such weight, so nothing is stored and nothing goes stale.
Layers with the same class and rules share it, and it never changes: adding or removing a rule moves the layer to
another class, which leaves its copies alone. It keeps the layer's class name and module, because torch.fx,
TorchScript's overloads and many initialisers go by those.
"""

import functools
import inspect
import linecache
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from fusewright.core import internals
from fusewright.core.dispatch import transformation
from fusewright.core.internals import parameters_of, version_of
from fusewright.reparam import checkpoints, factors, torch_styles, writes
from fusewright.reparam.caching import current_weight, thaw
from fusewright.reparam.calls import Call, call_that_owns, of_this_thread
from fusewright.reparam.reference import scriptable_weight_norm
from fusewright.reparam.rules import Custom, Normalised, Parametrised, Rule, from_record, is_sharded, rules_of, set_data

PICKLE_FORMAT = 1
LAST_READS = "_last_reads"  # on a layer that had torch's hook: the weights that its last forward pass used
_CHANGED = "."  # among those, under no weight's name: the ones that it changed

# TorchScript compiles a property from its source, and takes only literal attribute names.
_GETTER = """\
def getter(self):
    if torch.jit.is_scripting():
        return {script}
    else:
        return {eager}
"""


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, apart from what this file and torch's parametrisations have added."""
    cls = type(module)
    while _is_overlay(cls):
        cls = cls.__bases__[-1]
    return vars(cls).get("_plain_class", cls)


def set_class(module: nn.Module, plain: type, rules: Iterable[Rule] | None = None) -> None:
    """Put the module on `plain`, with its parametrisations and with `rules`, by default those that it has."""
    rules = tuple(rules_of(module).values() if rules is None else rules)
    base = _wrapped_class(plain, rules, _flat_names(vars(module))) if rules else plain
    module.__class__ = _overlaid(type(module), base, rules)


def _overlaid(cls: type, base: type, rules: tuple[Rule, ...]) -> type:
    """`base`, under copies of the overlays that `cls` has."""
    if not _is_overlay(cls):
        return base
    base = _overlaid(cls.__bases__[-1], base, rules)
    ours = {rule.name: getattr(base, rule.name) for rule in rules if rule.name in vars(cls)}
    return type(cls)(cls.__name__, (*cls.__bases__[:-1], base), {**vars(cls), **ours})


def _flat_names(state: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(state.get("_flat_weights_names", ()))


def _is_overlay(cls: type) -> bool:
    """Whether torch made the class for one module. It expects to find such a class on top, so ours goes beneath."""
    made_over_ours = hasattr(cls, "_plain_class") and "_plain_class" not in vars(cls)
    return made_over_ours or (cls.__module__ == parametrize.__name__ and "__getstate__" in vars(cls))


def replace_parameters(
    module: nn.Module, rules: Iterable[Rule], without: Iterable[str], added: Mapping[str, nn.Parameter]
) -> None:
    """Give the module these rules and parameters. Containers are replaced, never changed, so that this can be undone.

    Sources go last, as in torch and apex, and a weight returns to its first place: optimisers save by position.
    """
    state, rules, without = vars(module), tuple(rules), set(without)
    order = state.pop("_parameter_order", list(parameters_of(module)))
    parameters = {name: value for name, value in parameters_of(module).items() if name not in without} | dict(added)
    state["_parameters"] = {name: parameters[name] for name in order if name in parameters} | parameters
    state.pop(LAST_READS, None)
    definitions = state.pop("_reparameterizations", {})
    if kept := {rule.name: definitions[rule.name] for rule in rules if isinstance(rule, Custom)}:
        state["_reparameterizations"] = kept
    if rules:
        state["_parameter_order"] = order
    set_class(module, plain_class(module), rules)
    if isinstance(module, nn.RNNBase):
        state.pop("_flat_weights", None)
        state["_flat_weight_refs"] = []
        internals.init_flat_weights(module)


def add_rule(module: nn.Module, rule: Rule) -> None:
    replace_parameters(module, [*rules_of(module).values(), rule], (), {})


def drop_rule(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    rules = dict(rules_of(module))
    spent = rules.pop(name).source_names(module)
    replace_parameters(module, rules.values(), spent, {name: weight})


def restore(module: nn.Module, cls: type, state: Mapping[str, Any]) -> None:
    """Undo `replace_parameters`, given the class and a shallow copy of `vars(module)` from before it."""
    module.__class__ = cls
    vars(module).clear()
    vars(module).update(state)


def unpickle(version: int, *description: Any) -> nn.Module:
    """An empty layer for pickle to fill. Pickles name this function, so its name and place are fixed."""
    if version > PICKLE_FORMAT:
        raise ValueError(f"this model was saved by a newer fusewright, in format {version}. Upgrade to open it.")
    plain, records, flat_names = description
    rules = tuple(from_record(*record) for record in records)
    layer = object.__new__(wrapped := _wrapped_class(plain, rules, flat_names))
    if names := [rule.name for rule in rules if isinstance(rule, Parametrised)]:
        internals.add_parametrized_class(layer)  # torch's functions expect their own class on top
        for name in names:
            setattr(type(layer), name, getattr(wrapped, name))
    return layer


class Wrapped(nn.Module):
    _plain_class: ClassVar[type[nn.Module]]
    _weight_rules: ClassVar[dict[str, Rule]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__class__ = self._plain_class  # type: ignore[assignment]  # `type(layer)(...)` makes a plain layer
        type(self).__init__(self, *args, **kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Dynamo needs no `Call`. Changing a weight breaks its graph, and inside `try` that leaves this to Python."""
        if not self._forward_pre_hooks:
            return super()._call_impl(*args, **kwargs)
        if opens := not is_dynamo_compiling():
            of_this_thread.calls = Call(self, torch.is_grad_enabled(), {}, set()), *of_this_thread.calls
        try:
            return super()._call_impl(*args, **kwargs)
        finally:
            if opens:
                call, of_this_thread.calls = of_this_thread.calls[0], of_this_thread.calls[1:]
                if call.changed and call.has_gradients:
                    changed = {name: weight for name, weight in call.weights.items() if name in call.changed}
                    self.__dict__.get(LAST_READS, {})[_CHANGED] = changed

    def __setattr__(self, name: str, value: Any) -> None:
        if (rule := self._weight_rules.get(name)) is None:
            super().__setattr__(name, value)
        elif call := call_that_owns(self, name):
            call.weights[name] = value
            call.changed.add(name)
        elif writes.is_computed(value) and value.computed_by[2] is None and (other := writes.owner(value)) is not None:
            self._tie(rule, other, value)
        elif isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf):
            raise TypeError(
                f"{name} is computed from {' and '.join(rule.source_names(self))}, so it can't be tied to a parameter "
                "or pass it a gradient. Remove the weight norm first, or assign parameter.detach() to copy its values."
            )
        else:
            rule.assign(self, value)

    def _tie(self, rule: Rule, other: nn.Module, weight: writes.ComputedWeight) -> None:
        """`a.weight = b.weight` ties two plain layers, so it does here."""
        theirs = weight.computed_by[1]
        if other is self and theirs == rule:
            return rule.assign(self, weight)
        alike = isinstance(rule, Normalised) and isinstance(theirs, Normalised) and rule.dim == theirs.dim
        if not (alike and weight.shape == rule.template(self).shape):
            raise ValueError(
                f"can't tie {rule.name} to a weight that is computed in another way, or has another shape. "
                "Assign weight.detach() to copy its values."
            )
        for path, source in zip(rule.source_names(self), theirs.sources(other), strict=True):
            holder, _, name = path.rpartition(".")
            setattr(self.get_submodule(holder), name, source)

    def register_parameter(self, name: str, param: Any) -> None:
        """`parametrize.remove_parametrizations` ends by registering the weight: under `no_grad`, as a buffer."""
        if isinstance(self._weight_rules.get(name), Parametrised) and not parametrize.is_parametrized(self, name):
            drop_rule(self, name, param)
        else:
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        if name in self._weight_rules:
            self.register_parameter(name, nn.Parameter(tensor.detach(), requires_grad=False))
        else:
            super().register_buffer(name, tensor, persistent)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        records = [rule.record() for rule in self._weight_rules.values()]
        all_ours = set(getattr(self, "parametrizations", ())) <= set(self._weight_rules)  # else torch refuses
        state = (super() if all_ours else self).__getstate__()
        state = {key: value for key, value in state.items() if key != LAST_READS} if type(state) is dict else state
        return unpickle, (PICKLE_FORMAT, self._plain_class, records, _flat_names(vars(self))), state

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript can't compile torch's weight-norm hook, even the idle one that adoption leaves."""
        vars(self).pop(LAST_READS, None)
        for key, hook in list(self._forward_pre_hooks.items()):
            if isinstance(hook, torch_styles.Hook) and hook.name in self._weight_rules:
                del self._forward_pre_hooks[key]
        return getattr(super(), "__prepare_scriptable__", lambda: self)()

    def extra_repr(self) -> str:
        notes = [
            f"{name}=weight_norm(dim={rule.dim})"
            if isinstance(rule, Normalised)
            else f"{name}={type(Custom(name).definition(self)).__name__}"
            for name, rule in self._weight_rules.items()
        ]
        return ", ".join(filter(None, [super().extra_repr(), *notes]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        *_, errors = rest
        for rule in self._weight_rules.values():
            thaw(rule.sources(self))
            checkpoints.translate(self, rule, state_dict, prefix, metadata.get("assign_to_params_buffers"), errors)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`half()` must not make infinite the norm of a weight that fits."""
        rules = [rule for rule in self._weight_rules.values() if isinstance(rule, Normalised)]
        before = [rule.sources(self)[0].data for rule in rules]
        for rule in rules:
            thaw(rule.sources(self))
        super()._apply(*args, **kwargs)
        for rule, old in zip(rules, before, strict=True):
            g = rule.sources(self)[0]
            if g.dtype != old.dtype and not is_sharded(g) and factors.overflowed(g.data, old):
                set_data(g, factors.narrowed(old, g.dtype).to(g.device))
        return self


class Resettable(Wrapped):
    def reset_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Reset the plain layer, and keep its weights. Recurrent layers would otherwise draw `g` and `v` themselves."""
        cls, state = type(self), dict(vars(self))
        kept = [rule for rule in self._weight_rules.values() if isinstance(rule, Parametrised)]
        rules = [rule for rule in self._weight_rules.values() if rule not in kept]
        sources = [name for rule in rules for name in rule.source_names(self)]
        with torch.no_grad():
            weights = {rule.name: nn.Parameter(rule.compute(self).clone()) for rule in rules}
        try:
            replace_parameters(self, kept, sources, weights)
            plain_class(self).reset_parameters(self, *args, **kwargs)  # type: ignore[attr-defined]
            parameters: dict[str, Any] = dict(self._parameters)
            state |= {key: value for key, value in vars(self).items() if key in state and key != "_parameters"}
        finally:
            restore(self, cls, state)
        for rule in rules:
            rule.assign(self, parameters.pop(rule.name))
        self._parameters.update(parameters)  # some layers reset a parameter by replacing it


class ReadOnly(Resettable):
    """torch's `Linear` and `ConvNd` only read the weight, and watching it for writes costs more than computing it."""

    _torchs_forward: ClassVar[Any]
    bias: Tensor | None

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs or len(args) != 1 or type(args[0]) is not Tensor:
            return super()._call_impl(*args, **kwargs)
        rule: Any = (cls := type(self))._weight_rules["weight"]
        g, v = rule.operands(self)
        if g is None or v is None or cls.forward is not cls._torchs_forward or not internals.has_only_pre_hooks(self):
            return super()._call_impl(*args)
        for hook in (hooks := self._forward_pre_hooks).values():
            if not (isinstance(hook, torch_styles.Hook) and hook.name == "weight"):  # the idle one that adoption leaves
                return super()._call_impl(*args)
        weight, stored = current_weight(v, g, rule.dim), self._parameters.get("bias")
        if hooks:
            self.__dict__[LAST_READS] = {"weight": (weight, stamp)} if (stamp := _stamp(g, v)) else {}
        bias: Any = self.bias if stored is None else stored
        if isinstance(self, nn.Linear):
            return nn.functional.linear(args[0], weight, bias)
        return self._conv_forward(args[0], weight, bias)  # type: ignore[operator]


class Recurrent(Resettable):
    """torch's recurrent layers keep a list of their weights. Here that list is a property too, and needs no upkeep."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._weight_rules and name in vars(self).get("_flat_weights_names", ()):
            nn.Module.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _init_flat_weights(self) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def flatten_parameters(self) -> None:
        pass

    def _replicate_for_data_parallel(self) -> nn.Module:
        return internals.replicate_as_plain_module(self)


def _read(layer: nn.Module, rule: Rule) -> Tensor:
    """What the attribute gives."""
    if not (call := call_that_owns(layer, rule.name)):
        weight = writes.watched(_current(layer, rule), (weakref.ref(layer), rule, None))
        if is_dynamo_compiling() or not internals.is_in_backward():
            return weight
        # A checkpoint inside the last call runs again.
        return layer.__dict__.get(LAST_READS, {}).get(_CHANGED, {}).get(rule.name, weight)
    # It is computed even where the call has one, since a checkpoint must save the same tensors when it runs again.
    with torch.set_grad_enabled(call.has_gradients):
        return call.weights.setdefault(
            rule.name, writes.watched(_current(layer, rule), (weakref.ref(layer), rule, None))
        )


def _current(layer: nn.Module, rule: Rule) -> Tensor:
    """The weight. Under torch's hook it is the very tensor that the last forward pass used, so that one can ask for its
    gradient. After `accelerate` it still is, for as long as that tensor is as good as a new one.
    """
    weight = rule.compute(layer)
    if is_dynamo_compiling() or (reads := layer.__dict__.get(LAST_READS)) is None:
        return weight
    g, v = rule.parameters(layer)
    if not (stamp := _stamp(g, v)):
        return weight
    if rule.name in reads and not transformation((v, g)):
        last, last_stamp = reads[rule.name]
        with writes.Unwatched():
            if last_stamp == stamp and writes.are_equal(weight, last):
                if not internals.is_freed(last.grad_fn):
                    return last
                weight.grad = last.grad if last.retains_grad else None
                return weight
    reads[rule.name] = weight, stamp
    return weight


def _stamp(g: Any, v: Any) -> tuple[Any, ...] | None:
    """What must stay the same for a weight's graph to hold. None where it has no graph."""
    if type(v) is type(g) is nn.Parameter and (v.requires_grad or g.requires_grad) and torch.is_grad_enabled():
        return id(v), id(g), version_of(v), version_of(g), v.requires_grad, g.requires_grad
    return None


def _flat_weights(layer: nn.RNNBase) -> list[Tensor]:
    """The layer only reads these, so they aren't watched."""

    def read(name: str) -> Tensor:
        if (rule := rules_of(layer).get(name)) is None or (
            (call := call_that_owns(layer, name)) and name in call.weights
        ):
            return getattr(layer, name)
        return _current(layer, rule)

    return [read(name) for name in internals.flat_weight_names_of(layer)]


@functools.cache
def _wrapped_class(plain: Any, rules: tuple[Rule, ...], flat_names: tuple[str, ...]) -> type[nn.Module]:
    members: dict[str, Any] = {rule.name: _property(rule.script(), "read(self, rule)", rule=rule) for rule in rules}
    members |= {"_plain_class": plain, "_weight_rules": {rule.name: rule for rule in rules}}
    if issubclass(plain, nn.RNNBase):
        script = ", ".join(f"getattr(self, {name!r})" for name in flat_names)
        members["_flat_weights"] = _property(f"[{script}]", "flat_weights(self)", flat_weights=_flat_weights)
    members |= {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: vars(plain)[name] for name in ("__firstlineno__",) if name in vars(plain)}
    members["__annotations__"] = next(filter(None, map(inspect.get_annotations, plain.__mro__)))
    mixin = (
        Recurrent if issubclass(plain, nn.RNNBase) else Resettable if hasattr(plain, "reset_parameters") else Wrapped
    )
    if "weight" in members and _only_reads(plain):
        mixin, members["_torchs_forward"] = ReadOnly, plain.forward
    metaclass: Any = type(plain)
    return metaclass(plain.__name__, (mixin, plain), members)


def _only_reads(plain: Any) -> bool:
    """Some tools replace the `forward` of torch's classes, under the same name."""
    is_torchs = getattr(plain.forward, "__globals__", {}).get("__name__") == plain.__module__
    return is_torchs and plain in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _property(script: str, eager: str, **names: Any) -> property:
    source = _GETTER.format(script=script, eager=eager)
    filename = f"<fusewright weight {hash(source):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"torch": torch, "read": _read, "scriptable_weight_norm": scriptable_weight_norm, **names}
    exec(compile(source, filename, "exec"), scope)
    return property(scope["getter"])
