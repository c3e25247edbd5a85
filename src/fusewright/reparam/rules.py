"""How a module's weight is computed from its parameters, and how a new value goes back into them.

A rule holds no tensor and no module, so one rule serves every copy of a layer.
"""

import dataclasses
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.core.dtypes import shapes
from fusewright.core.internals import children_of, lone_parametrization, parameters_of, parametrization_cache
from fusewright.reparam import factors
from fusewright.reparam.caching import current_weight, thaw


def rules_of(module: nn.Module) -> Mapping[str, "Rule"]:
    return getattr(type(module), "_weight_rules", {})


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


@dataclasses.dataclass(frozen=True)
class Rule(ABC):
    name: str

    @abstractmethod
    def source_names(self, module: nn.Module) -> tuple[str, ...]:
        """The parameters that stand for the weight."""

    @abstractmethod
    def compute(self, module: nn.Module) -> Tensor: ...

    @abstractmethod
    def split(self, module: nn.Module, weight: Tensor) -> tuple[Tensor, ...]:
        """Values for those parameters that give `weight`."""

    @abstractmethod
    def record(self) -> tuple[Any, ...]:
        """The rule as plain data, for pickles. `from_record` must read every form that was ever written."""

    @abstractmethod
    def script(self) -> str:
        """`compute`, as a TorchScript expression."""

    def sources(self, module: nn.Module) -> list[Tensor]:
        return [operator.attrgetter(name)(module) for name in self.source_names(module)]

    def parameters(self, module: nn.Module) -> tuple[Any, Any]:
        """`g` and `v`, or None for one that the rule lacks or that is itself computed."""
        return None, None

    def operands(self, module: nn.Module) -> tuple[Any, Any]:
        """The same, but None also where more than their weight norm goes into the weight."""
        return None, None

    def template(self, module: nn.Module) -> Tensor:
        """A tensor with the weight's shape, dtype and device."""
        return self.compute(module)

    @torch.no_grad()
    def assign(self, module: nn.Module, value: Tensor) -> None:
        """Make the weight equal `value`, in the same parameter objects, so that optimisers and ties follow."""
        like = self.template(module)
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.name} is computed, and can only be set to a tensor: got {type(value).__name__}")
        if value.shape != like.shape:
            raise ValueError(
                f"{self.name} has shape {shapes(like)}: got {shapes(value)}. Remove the weight norm to resize it."
            )
        if like.is_meta and not value.is_meta:
            raise ValueError(f"{self.name} is on the meta device and can't hold values. Call to_empty() first?")
        whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
        parts = self.split(module, whole.detach().to(like.device, like.dtype))
        thaw(self.sources(module))
        for source, part in zip(self.sources(module), parts, strict=True):
            _store(source, part.reshape(source.shape))


@dataclasses.dataclass(frozen=True)
class Normalised(Rule):
    dim: int | None

    def source_names(self, module: nn.Module) -> tuple[str, ...]:
        return self.name + "_g", self.name + "_v"

    def parameters(self, module: nn.Module) -> tuple[Any, Any]:
        parameters = parameters_of(module)
        return parameters.get(self.name + "_g"), parameters.get(self.name + "_v")

    operands = parameters

    def compute(self, module: nn.Module) -> Tensor:
        v_name, g_name, parameters = self.name + "_v", self.name + "_g", parameters_of(module)
        # `getattr` first fails to find a parameter, which is slow. fx sees a read only through `__getattr__`.
        read: Any = type(module).__getattr__ if v_name in parameters and g_name in parameters else getattr
        return current_weight(read(module, v_name), read(module, g_name), self.dim)

    def split(self, module: nn.Module, weight: Tensor) -> tuple[Tensor, ...]:
        return factors.split(weight, self.dim)

    def template(self, module: nn.Module) -> Tensor:
        return self.sources(module)[1]

    def record(self) -> tuple[Any, ...]:
        return "weight_norm", self.name, self.dim

    def script(self) -> str:
        v, g = (f"getattr(self, {self.name + suffix!r})" for suffix in ("_v", "_g"))
        return f"scriptable_weight_norm({v}, {g}, {self.dim})"


@dataclasses.dataclass(frozen=True)
class Parametrised(Normalised):
    """torch's parametrisation, adopted. `g` and `v` stay in its chain, to which the user may append more."""

    def source_names(self, module: nn.Module) -> tuple[str, ...]:
        return f"parametrizations.{self.name}.original0", f"parametrizations.{self.name}.original1"

    def chain(self, module: Any) -> Any:
        return children_of(children_of(module)["parametrizations"])[self.name]

    def parameters(self, module: nn.Module) -> tuple[Any, Any]:
        parameters = parameters_of(self.chain(module))
        return parameters.get("original0"), parameters.get("original1")

    def operands(self, module: nn.Module) -> tuple[Any, Any]:
        parameters = lone_parametrization(module, self.name)
        return parameters.get("original0"), parameters.get("original1")

    def compute(self, module: nn.Module) -> Tensor:
        chain = self.chain(module)
        if (cache := parametrization_cache()) is not None:
            return cache[key] if (key := (id(module), self.name)) in cache else cache.setdefault(key, chain())
        g, v = self.operands(module)
        if g is None or v is None:  # else calling it would only take time
            return chain()
        read = type(chain).__getattr__
        return current_weight(read(chain, "original1"), read(chain, "original0"), self.dim)

    def split(self, module: nn.Module, weight: Tensor) -> tuple[Tensor, ...]:
        for step in reversed(self.chain(module)):
            if not hasattr(step, "right_inverse"):
                raise RuntimeError(f"can't set {self.name}: {type(step).__name__} has no right_inverse")
            weight = step.right_inverse(weight)
        return tuple(weight)

    def template(self, module: nn.Module) -> Tensor:
        return self.compute(module) if len(self.chain(module)) > 1 else self.sources(module)[1]

    def record(self) -> tuple[Any, ...]:
        return "parametrisation", self.name, self.dim

    def script(self) -> str:
        return f"self.parametrizations.{self.name}()"  # torch's chain says that it can't be scripted


@dataclasses.dataclass(frozen=True)
class Custom(Rule):
    """Defers to a user's object with apex's interface. That has state, so each module keeps its own, by name."""

    def definition(self, module: nn.Module) -> Any:
        return vars(module)["_reparameterizations"][self.name]

    def source_names(self, module: nn.Module) -> tuple[str, ...]:
        return tuple(self.definition(module).reparameterization_names)

    def compute(self, module: nn.Module) -> Tensor:
        return self.definition(module).compute_weight(module, self.name)

    def split(self, module: nn.Module, weight: Tensor) -> tuple[Tensor, ...]:
        definition = self.definition(module)
        _, parts = definition.reparameterize(self.name, nn.Parameter(weight.clone()), definition.dim)
        if shapes(*parts) != shapes(*self.sources(module)):
            raise ValueError(f"{self.name} is made of {shapes(*self.sources(module))}: its new value, {shapes(*parts)}")
        return tuple(part.detach() for part in parts)

    def record(self) -> tuple[Any, ...]:
        return "custom", self.name

    def script(self) -> str:
        return f"self._reparameterizations[{self.name!r}]"  # TorchScript refuses this, and names the object's type


def from_record(kind: str, *fields: Any) -> Rule:
    return {"weight_norm": Normalised, "parametrisation": Parametrised, "custom": Custom}[kind](*fields)


def widen(parameter: Tensor, value: Tensor) -> None:
    """Give `parameter` the dtype of `value`, if its own would overflow."""
    if value.dtype != parameter.dtype and factors.overflowed(value.to(parameter.dtype), value):
        set_data(parameter, parameter.data.to(factors.narrowed(value, parameter.dtype).dtype))


def set_data(parameter: Tensor, data: Tensor) -> None:
    grad, parameter.grad = parameter.grad, None
    parameter.data = data
    parameter.grad = None if grad is None else grad.to(data)


def _store(parameter: Any, value: Tensor) -> None:
    if is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
    else:
        widen(parameter, value)
    parameter.copy_(value)
