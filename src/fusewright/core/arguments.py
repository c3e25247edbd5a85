"""An operator's arguments: their names, and the tensors among them."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from fusewright.core.placeholders import Placeholder

Results: TypeAlias = tuple[Any, ...]
Gradients: TypeAlias = Mapping[str, Any]  # by the argument's name; a list of tensors has a list


class Blank:
    """Marks where a tensor was, in arguments that must not keep it alive."""


TENSORS = (Tensor, Placeholder, Blank)


class Saved(NamedTuple):
    """What a backward pass gets: tensors, or their placeholders."""

    inputs: Any  # the arguments, by name
    outputs: Sequence[Any]  # the results that carry no gradient
    grads: Sequence[Any]  # of the other results; None where one went unused
    wanted: Any  # by name, whether an argument needs a gradient; a list of tensors has a list

    def flags(self) -> list[bool]:
        """`wanted`, for each tensor among the arguments."""
        return beside_tensors(self.inputs, self.wanted)

    def in_order(self, gradients: Gradients) -> list[Any]:
        """One for each wanted tensor."""
        if unknown := gradients.keys() - set(self.inputs._fields):
            raise ValueError(f"a backward pass gave gradients for {sorted(unknown)}, which are not among the arguments")
        named = [gradients.get(name) for name in self.inputs._fields]
        return those(beside_tensors(self.inputs, named), self.flags())


class Schema:
    """The parameters and results of an operator. `outputs` is None where their number varies."""

    def __init__(self, parameters: str, outputs: int | None, differentiable: int | None, saves: bool) -> None:
        pairs = [parameter.split() for parameter in parameters.split(",")]
        if "=" in parameters or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"each parameter must be a type and a name, with no default: got {parameters!r}")
        self.types, self.names = [kind for kind, _ in pairs], [name for _, name in pairs]
        self.outputs, self.differentiable, self.saves = outputs, differentiable, saves
        self._by_name: Any = collections.namedtuple("Arguments", self.names)  # type: ignore[misc]

    def flag(self, needs_gradient: bool) -> tuple[bool, ...]:
        """What follows the arguments of a forward pass."""
        return (needs_gradient,) if self.saves else ()

    def split(self, results: Sequence[Any]) -> tuple[Results, Results]:
        """Into those that carry a gradient, and those that are saved."""
        count = len(results) if self.differentiable is None else self.differentiable
        return tuple(results[:count]), tuple(results[count:])

    def saved(
        self, arguments: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any], flags: Sequence[bool]
    ) -> Saved:
        wanted = mapped(lambda item: item if isinstance(item, TENSORS) else False, arguments)
        return Saved(self._by_name(*arguments), tuple(outputs), tuple(grads), self._by_name(*filled(wanted, flags)))


def mapped(function: Callable[[Any], Any], nest: Iterable[Any]) -> list[Any]:
    return [mapped(function, item) if isinstance(item, (list, tuple)) else function(item) for item in nest]


def tensors_in(nest: Iterable[Any]) -> list[Any]:
    found = []
    for item in nest:
        if isinstance(item, TENSORS):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found


def beside_tensors(nest: Sequence[Any], twin: Sequence[Any] | None) -> list[Any]:
    """The items of `twin` in the places where `nest` has tensors. None stands for a whole list of None."""
    found = []
    for position, item in enumerate(nest):
        if isinstance(item, TENSORS):
            found.append(twin[position] if twin else None)
        elif isinstance(item, (list, tuple)):
            found += beside_tensors(item, twin[position] if twin else None)
    return found


def filled(nest: Iterable[Any], values: Sequence[Any]) -> list[Any]:
    """With the first of `values` in the places of its tensors."""
    remaining = list(values)[::-1]
    return mapped(lambda item: remaining.pop() if isinstance(item, TENSORS) else item, nest)


def blanked(nest: Iterable[Any]) -> list[Any]:
    return mapped(lambda item: Blank() if isinstance(item, TENSORS) else item, nest)


def those(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, keep in zip(items, chosen, strict=False) if keep]


def spread(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The reverse of `those`, with None in the gaps."""
    remaining = list(items)[::-1]
    return [remaining.pop() if keep else None for keep in chosen]
