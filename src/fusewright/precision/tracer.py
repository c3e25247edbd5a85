"""Runs a copy of a model, and records the range and the exponent of every value."""

import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.core.dtypes import as_float64
from fusewright.core.internals import TorchDispatchMode, dispatch_modes_disabled
from fusewright.precision import rules, saturation
from fusewright.precision.calls import Call, Memory, Result
from fusewright.precision.graph import UNSCALED, Exponent, Graph, Site, Use, Value, Variable
from fusewright.precision.hooks import UserHook, user_hooks
from fusewright.precision.memory import Channels, Weights, covers_storage
from fusewright.precision.ranges import MASK, Range, measure
from fusewright.precision.records import Record, record_of
from fusewright.precision.replicas import (
    Batch,
    Stored,
    entry,
    is_dense_float,
    isolated,
    qualified,
    release,
    replicate,
    tensors_in,
)

# It has float32's range, so no peak is cut off, and as a half type it shows which values the model keeps wider.
STAND_IN = torch.bfloat16

_LARGEST_EPS = 1e-2  # a larger attribute is taken for an eps only if its name says so
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_NO_MERE_VIEWS = {"view_as_complex", "lift_fresh"}


class Tracer(TorchDispatchMode):
    """Traces a copy of `model` as it would run after a cast to `dtype`, or as it is and unmeasured for None.

    Stored tensors and each `eps` have variables. With `runtime_factors`, so have the input and the output of each
    module that is a norm; with `gains`, its `1 + weight`; and with `attributes`, the modules' other numbers.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None,
        method: str = "forward",
        *,
        runtime_factors: bool = False,
        gains: bool = False,
        attributes: bool = False,
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.measuring = dtype is not None
        self.calls: list[nn.Module] = []
        self.numbers: dict[float, Exponent] = {}
        self._dtype, self._method = dtype, method
        self._gains: dict[str, Tensor] = {}  # of each norm with one parameter
        self._arguments: dict[str, Exponent] | None = {} if runtime_factors else None
        self._memory: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._norms: list[tuple[list[Exponent], list[Exponent]]] = []  # possible ones: their eps, and their factors
        self._frames: list[tuple[str, Counter[str]]] = [("", Counter())]

        # In a model that is already cast, what is still wider was left so on purpose.
        self._already_cast = any(parameter.dtype == torch.float16 for parameter in model.parameters())
        self.weights: list[Weights] = []

        def convert(stored: Stored) -> Tensor:
            traced = self._copy(stored, narrow := dtype is not None and self._is_cast(stored))
            self.weights.append(Weights(stored, traced, narrow, self.graph, self._range))
            self._memory[traced.untyped_storage()] = self.weights[-1]
            return traced

        self.model = replicate(model, convert)
        stored = (each.stored for each in self.weights if self.measuring)
        self._originals = {each.tensor.untyped_storage(): each.name for each in stored}
        for name, module in self.model.named_modules():
            for table, key in user_hooks(module) if name and runtime_factors else ():
                table[key] = _Observed(table[key], self)
            module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            eps = self._tag_attributes(name, module, attributes)
            is_norm = bool(eps) and not any(module.children())
            if is_norm and gains and len(parameters := list(module.parameters())) == 1:
                self._gains[name] = parameters[0]
            if is_norm and runtime_factors:
                before, after = (self.graph.variable(Variable(kind, name)) for kind in ("input", "output"))
                self._norms.append((eps, [before, after]))
                module.register_forward_pre_hook(partial(self._scale_input, before))
                module.register_forward_hook(partial(self._scale_output, after))
            module.register_forward_hook(self._leave, always_call=True)

    def trace(self, batch: Batch) -> list[Tensor]:
        """Add one forward pass to the graph, and return the tensors that it returned."""
        traced = batch.copied(STAND_IN if self._dtype else None)
        site = Site("", "input")
        for number, (original, tensor) in enumerate(zip(tensors_in(batch), tensors_in(traced), strict=True)):
            if is_dense_float(tensor):
                here = site._replace(occurrence=number)
                value = Value(here, "input", self.measure(original), _is_narrow(tensor), UNSCALED, anchor=site)
                self._memory[tensor.untyped_storage()] = self.graph.add(value)
        for name, argument in traced.kwargs.items() if self._arguments is not None else ():
            if is_dense_float(argument):
                traced.kwargs[name] = self._scaled(argument, self._argument(name))
        returned = self._run(traced)
        outputs, cache = tensors_in(returned), set(map(id, tensors_in(getattr(returned, "past_key_values", None))))
        for tensor in filter(is_dense_float, outputs):
            value = self.read(tensor)
            value.used(Use())
            reason = "hands it, or a value tied to it, to the caller"
            advice = " in a key-value cache (measure with use_cache=False)" if id(tensor) in cache else ""
            self.graph.pin(value.exponent, Site("", "return"), reason + advice)
        return outputs

    def finish(self) -> Graph:
        """The graph, once the copy is dropped."""
        for weights in self.weights:
            _ = weights.value  # those that never ran are measured too
            weights.close()
        in_use = {variable for exponent in self.graph.equations for variable, _ in exponent.terms}
        for eps, factors in self._norms:
            if in_use.isdisjoint(variable for each in eps for variable, _ in each.terms):  # a slope, or a dropout rate
                self.graph.unavailable += factors
        release(self.model)
        return self.graph

    def measure(self, tensor: Tensor) -> Range:
        return self._range(tensor) if self.measuring else Range()

    def is_mask(self, magnitude: Any) -> Any:
        """Whether a number, or each of a tensor's, stands for infinity."""
        return magnitude > MASK

    def memory(self, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        if storage not in self._memory:  # a constant, which a cast of the model does not reach
            if name := self._originals.get(storage):
                raise ValueError(
                    f"A copy of the model reads the original's {name}, as it does when a `forward` has been replaced "
                    "by a function that closes over the model. Wrap the model after rescaling it."
                )
            site = self._site("constant")
            value = Value(site, "part", self.measure(tensor), False, UNSCALED if tensor.numel() else None, anchor=site)
            self._memory[storage] = self.graph.add(value)
        return self._memory[storage]

    def read(self, tensor: Tensor) -> Value:
        held = self.memory(tensor)
        if isinstance(held, Channels):
            return held.read(tensor, self.graph, self.measure)
        return held.read(tensor) if isinstance(held, Weights) else held

    def tag(self, number: float, variable: Variable) -> float:
        """A few float32 steps from `number`, one of its own that shows where it is used."""
        bits = np.float32(number).view(np.int32) + np.int32(3 + len(self.numbers))
        while (tag := float(bits.view(np.float32))) in self.numbers:
            bits += np.int32(1)
        self.numbers[tag] = self.graph.variable(variable)
        return tag

    def gain(self, tensor: Tensor, offset: float) -> Exponent | None:
        """If `offset + tensor` is the gain of the norm that is running, the exponent of its weight stands for it."""
        weight = self._gains.get(self._frames[-1][0])
        if weight is None or not offset or offset in self.numbers or tensor.numel() != weight.numel():
            return None
        held, source = self.memory(weight), self.read(tensor)
        if not isinstance(held, Weights) or len(held.stored.names) > 1 or (source.origin or source) is not held.value:
            return None
        keeps_bits = tensor.itemsize >= 4 or held.stored.tensor.dtype != torch.bfloat16  # when it runs in float32
        if not keeps_bits or not torch.equal(as_float64(tensor.flatten()), as_float64(weight.flatten())):
            return None
        return held.whole().exponent if self.graph.offsets.setdefault(held.stored.name, offset) == offset else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if is_mere_view(func):
            return func(*args, **kwargs)

        call = Call(self, func, args, kwargs, self._site(name.removesuffix("_")))
        results = rules.apply(call)  # before the operator, which may overwrite what it reads
        uses = saturation.uses(call)
        low = saturation.masked_low(call, self._dtype) if self._dtype and self.measuring else 0.0
        returned = func(*args, **kwargs)

        outputs = filter(is_dense_float, returned if isinstance(returned, tuple | list) else [returned])
        written = [self._write(call, *pair) for pair in zip(outputs, results, strict=False)]
        if low:
            written[0].range = written[0].range._replace(low=min(low, written[0].range.low))
        for tensor in call.updated:
            self._write(call, tensor, self.read(tensor).exponent)
        saturation.connect(call, uses, written[0] if written else None)
        return returned

    def _is_cast(self, stored: Stored) -> bool:
        return stored.tensor.dtype == torch.float16 if self._already_cast else not stored.wide

    def _copy(self, stored: Stored, narrow: bool) -> Tensor:
        return stored.tensor.to(STAND_IN if narrow else stored.tensor.dtype, copy=True)

    def _call(self, batch: Batch) -> Any:
        return entry(self.model, self._method)(*batch.args, **batch.kwargs)

    def _run(self, batch: Batch) -> Any:
        try:
            with isolated(self.model), self:
                return self._call(batch)
        except Exception as error:
            how = ", with its weights and inputs in bfloat16" if self._dtype else ""
            error.add_note(f"fusewright was running a copy of the model{how}.")
            raise

    def _argument(self, name: str) -> Exponent:
        assert self._arguments is not None
        if name not in self._arguments:
            self._arguments[name] = self.graph.variable(Variable("argument", name))
        return self._arguments[name]

    def keep_scale(self, shown: Any, operator: str, reason: str) -> None:
        """Of the tensors that something outside the model sees."""
        with dispatch_modes_disabled():
            for tensor in filter(is_dense_float, tensors_in(shown)):
                self.graph.pin(self.read(tensor).exponent, self._site(operator), reason)

    def _write(self, call: Call, tensor: Tensor, result: Result) -> Value:
        name, counts = self._frames[-1]
        site = Site(name, call.name, counts[call.name])
        counts[call.name] += 1
        found = self.measure(tensor.zero_() if call.name in rules.UNINITIALISED else tensor)
        value = Value(site, "activation", found, _is_narrow(tensor), anchor=call.anchor())

        storage = tensor.untyped_storage()
        held = self._memory.get(storage)
        outlives_call = isinstance(held, Weights) or (isinstance(held, Value) and held.kind == "input")
        if held is not None and (outlives_call or not covers_storage(tensor)):
            # The old and the new share a block, and so an exponent. Readers of either can't be told apart.
            old = held if isinstance(held, Value) else held.whole()
            if isinstance(result, Channels):
                result.attach(tensor, value)
                result = result.whole().exponent
            result = self.graph.equate([old.exponent, result], site)
            old.used(Use())
            value.used(Use())
        if isinstance(result, Channels):
            result.attach(tensor, value)
        else:
            value.exponent = result
        if not outlives_call:
            self._memory[storage] = result if isinstance(result, Channels) else value
        return self.graph.add(value)

    def _range(self, tensor: Tensor) -> Range:
        return measure(tensor, self._dtype) if self._dtype else Range()

    def _site(self, operator: str) -> Site:
        return Site(self._frames[-1][0], operator)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._frames.append((name, Counter()))
        self.calls.append(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._frames.pop()
        for tensor in filter(is_dense_float, output if isinstance(output, tuple) else [output]):
            held = self._memory.get(tensor.untyped_storage())
            if isinstance(held, Value | Channels):
                self.graph.results.append(held if isinstance(held, Value) else held.value)

    def _scale_input(self, factor: Exponent, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        scaled = self._scaled(args[0] if args else None, factor)
        return (scaled, *args[1:]) if args else None

    def _scale_output(self, factor: Exponent, module: nn.Module, args: Any, output: Any) -> Any:
        return self._scaled(output, factor)

    def _scaled(self, item: Any, factor: Exponent) -> Any:
        if not is_dense_float(item):
            self.graph.pin(factor, self._site("forward"), "does not pass a plain tensor")
            return item
        with dispatch_modes_disabled():
            source, scaled = self.read(item), item.clone()
        exponent = None if source.exponent is None else source.exponent + factor
        value = Value(source.site, "part", source.range, source.narrow, exponent)
        source.used(Use(0, 0, value))
        self._memory[scaled.untyped_storage()] = self.graph.add(value)
        return scaled

    def _tag_attributes(self, name: str, module: nn.Module, every: bool) -> list[Exponent]:
        """Returns the variables of those that may be an eps."""
        variables = []
        for kind, attribute, number in list(_attributes(module, every)):
            setattr(module, attribute, tag := self.tag(number, Variable(kind, qualified(name, attribute))))
            variables += [self.numbers[tag]] * (kind == "eps")
        return variables


class _Observed(UserHook):
    def __init__(self, hook: Any, tracer: Tracer) -> None:
        super().__init__(hook)
        self._tracer = tracer

    def __call__(self, module: nn.Module, *shown: Any) -> Any:
        if (returned := self.hook(module, *shown)) is None:
            reason = "shows it to the user (remove the hook, and register it after rescaling)"
            self._tracer.keep_scale(shown, "hook", reason)
        return returned


def is_mere_view(func: Any) -> bool:
    name = func.overloadpacket.__name__
    is_view = func.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags
    return is_view and name not in _NO_MERE_VIEWS and func is not torch.ops.aten.view.dtype


def _attributes(module: nn.Module, every: bool) -> Iterator[tuple[Literal["eps", "attribute"], str, float]]:
    record = record_of(module) or Record()
    for attribute, number in vars(module).items():
        if not isinstance(number, float) or not 0 < number < MASK:
            continue
        if record.of("attribute", attribute):
            yield "attribute", attribute, number
        elif number <= _LARGEST_EPS or "eps" in attribute or record.of("eps", attribute):
            yield "eps", attribute, number
        elif every and number != 1:  # code often asks whether a factor is 1
            yield "attribute", attribute, number
    if isinstance(module, nn.RMSNorm) and module.eps is None:
        yield "eps", "eps", torch.finfo(torch.float32).eps


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.itemsize <= 2
