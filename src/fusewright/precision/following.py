"""Following known exponents through one call of a rescaled module.

A copy that shares the weights is traced as for a repair, and the equations are then checked, not solved. What they
leave open are the arguments' exponents. Those, and the results', are what a caller's values must be converted by.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.core.internals import dispatch_modes_disabled, has_other_views, tree_leaves
from fusewright.precision.changes import owner
from fusewright.precision.forms import is_cache
from fusewright.precision.gains import gains_of
from fusewright.precision.graph import Exponent, Site, Value, Variable, describe_module
from fusewright.precision.hooks import user_hooks
from fusewright.precision.memory import covers_storage
from fusewright.precision.ranges import MASK, Range
from fusewright.precision.records import Record, record_of, recorded_changes
from fusewright.precision.replicas import (
    Batch,
    Stored,
    held_tensors,
    is_concrete,
    is_dense_float,
    qualified,
    release,
    stand_in,
    tensors_in,
)
from fusewright.precision.tracer import Tracer

Exponents = tuple[int, ...]  # of a tree's leaves

_FLOAT16_END = 64_000, 65_504
_FINITENESS = ("isinf", "isnan")  # models ask only to mend an overflow
_WAY_OUT = (
    "Undo the plan and rescale again with such a call among the inputs. An adapter must be merged before "
    "rescaling, or be rescaled with the model."
)


class Boundary(NamedTuple):
    """The exponents of what goes into a module and of what comes out."""

    args: Exponents
    kwargs: Exponents
    result: Exponents


@dataclass
class Verdict:
    boundary: Boundary
    reached: set[nn.Module]
    hooked: dict[nn.Module, Boundary] = field(default_factory=dict)  # where a later hook would see scaled values
    zeros: list[str] = field(default_factory=list)  # tensors that fit only as long as they are zero
    scales_cache: bool = False
    written: list[str] = field(default_factory=list)  # buffers that the call changes, as a batch norm does in training
    unreached: set[nn.Module] = field(default_factory=set)  # guarded modules that other values might lead to
    depends_on_values: bool = False  # Python read a float or its comparison, so the next call may go another way


def follow(module: nn.Module, batch: Batch, method: str = "forward") -> Verdict:
    """Raises a `ValueError` if the call would not give what it gave before rescaling."""
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError(
            "A rescaled model whose weights are offloaded can't check its calls. Write it with `save_pretrained`, "
            "and offload the model that loads from that."
        )
    follower = _Follower(module, method)
    try:
        return follower.judge(batch)
    finally:
        release(follower.model)


class _Follower(Tracer):
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module = module
        self._is_half = any(parameter.dtype == torch.float16 for parameter in module.parameters())
        super().__init__(module, None, method, runtime_factors=True)
        self._known: dict[int, float] = {}
        self._mixed: dict[int, str] = {}
        self._zeros: dict[int, str] = {}
        self._seen: list[tuple[str, list[list[Exponent | None]]]] = []
        self._comparisons: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._depends_on_values = False

        own = (record_of(module) or Record()).hooks
        for name, part in self.model.named_modules():
            # The outermost module's hooks run outside its guard. Later ones must not fire for this rehearsal.
            hooks = [(table, key) for table, key in user_hooks(part) if not name or key not in own]
            for table, key in hooks:
                del table[key]
            if hooks and name:
                part.register_forward_hook(partial(self._note, name), with_kwargs=True)
            for gain in gains_of(part):
                gain.factor = self.tag(gain.factor, Variable("gain", qualified(name, gain.weight)))

    def judge(self, batch: Batch) -> Verdict:
        batch = batch.copied()
        held = [tensor for tensor in held_tensors(self.model) if self._open(tensor)]
        for leaf in tree_leaves(batch):
            for tensor in tensors_in(leaf) if isinstance(leaf, Tensor) or is_cache(leaf) else ():
                self._open(tensor)
        arguments = [self._exponents(part) for part in batch]
        kept = {tensor: self.read(tensor).exponent for tensor in held}

        returned = self._run(batch)
        for tensor in kept.keys() & set(held_tensors(self.model)):  # what the call replaced is the model's state
            self._known |= {variable: 0 for variable, _ in (kept[tensor] or Exponent()).terms}
        results, caches = self._exponents(returned), []
        for leaf in tree_leaves(returned):
            for tensor in filter(is_dense_float, () if isinstance(leaf, Tensor) else tensors_in(leaf)):
                if is_cache(leaf):
                    caches.append(self.read(tensor).exponent)
                else:
                    reason = f"hands it to the caller inside a {type(leaf).__name__}, where it can't be scaled back"
                    self.graph.pin(self.read(tensor).exponent, Site("", "return"), reason)

        self._solve()
        names = {part: name for name, part in self.model.named_modules()}
        return Verdict(
            Boundary(*map(self._at, (*arguments, results))),
            {self._module, *(self._module.get_submodule(names[part]) for part in self.calls)},
            self._hooked([(name, Boundary(*map(self._at, sides))) for name, sides in self._seen]),
            [name for variable, name in self._zeros.items() if self._known.get(variable)],
            any(self._at(caches)),
            self._written_buffers(),
            depends_on_values=self._depends_on_values,
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = super().__torch_dispatch__(func, types, args, kwargs)
        is_truth = isinstance(returned, Tensor) and returned.dtype == torch.bool
        if (is_truth or isinstance(returned, bool | float)) and not _asks_if_finite(func, args):
            operands = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.layout is torch.strided)
            if any(x.is_floating_point() or x.untyped_storage() in self._comparisons for x in operands):
                if is_truth:
                    self._comparisons.add(returned.untyped_storage())
                else:
                    self._depends_on_values = True
        return returned

    def is_mask(self, magnitude: Any) -> Any:
        """In float16 a mask is near the end of the range, as is the bound to which some models then clamp."""
        return (magnitude > MASK) | ((magnitude >= _FLOAT16_END[0]) & (magnitude <= _FLOAT16_END[1]) & self._is_half)

    def _copy(self, stored: Stored, narrow: bool) -> Tensor:
        tensor = stored.tensor
        if not is_concrete(tensor):
            return stand_in(tensor)
        is_alone = covers_storage(tensor) or not has_other_views(tensor)
        can_share = isinstance(tensor, nn.Parameter) and is_alone and not tensor.is_inference()
        return tensor.detach() if can_share and not stored.entangled else tensor.detach().clone()

    def _call(self, batch: Batch) -> Any:
        """The module's own forward, beneath its guard and whatever has wrapped that since."""
        record = record_of(self.model)
        if self._method == "forward" and record and record.guard:
            return record.guard.forward(*batch.args, **batch.kwargs)
        return super()._call(batch)

    def _open(self, tensor: Tensor) -> bool:
        """Give a tensor that comes from outside the call an unknown exponent."""
        if not is_dense_float(tensor) or tensor.untyped_storage() in self._memory or not tensor.numel():
            return False
        value = Value(Site("", "input"), "activation", Range(), False, self.graph.variable(Variable("argument")))
        self._memory[tensor.untyped_storage()] = value
        return True

    def _exponents(self, tree: Any) -> list[Exponent | None]:
        return [self.read(leaf).exponent if is_dense_float(leaf) else None for leaf in tree_leaves(tree)]

    def _written_buffers(self) -> list[str]:
        copies = dict(self.model.named_buffers(remove_duplicate=False))
        return [
            name
            for name, buffer in self._module.named_buffers(remove_duplicate=False)
            if is_dense_float(buffer) and is_concrete(buffer) and not (name in copies and copies[name].equal(buffer))
        ]

    def _note(self, name: str, module: nn.Module, *sides: Any) -> None:
        with dispatch_modes_disabled():
            self._seen.append((name, [self._exponents(side) for side in sides]))

    def _hooked(self, seen: list[tuple[str, Boundary]]) -> dict[nn.Module, Boundary]:
        found: dict[str, Boundary] = {}
        for name, boundary in seen:
            if found.setdefault(name, boundary) != boundary and any(map(any, (*boundary, *found[name]))):
                raise ValueError(
                    f"A hook on {describe_module(name)} would see scaled values, since the rescaled model calls that "
                    "module at several scales. Hook another module, or the model before rescaling."
                )
        return {self._module.get_submodule(name): each for name, each in found.items() if any(map(any, each))}

    def _solve(self) -> None:
        """Each equation with one unknown settles it. Where none is left, the next argument stays as it is."""
        self._known |= dict(self._recorded())
        waiting = list(self.graph.equations.items())
        while waiting:
            rest = [(exponent, why) for exponent, why in waiting if not self._settle(exponent, why.site, why.reason)]
            if len(rest) == len(waiting):
                self._known[min(self._unknown(rest[0][0]))[0]] = 0
            waiting = rest

    def _settle(self, exponent: Exponent, site: Site, reason: str) -> bool:
        unknown = self._unknown(exponent)
        if len(unknown) > 1:
            return False
        total = self._total(exponent)
        if unknown and total % unknown[0][1] == 0:
            self._known[unknown[0][0]] = -total / unknown[0][1]
        elif total:
            raise ValueError(
                f"This call would be wrong on the rescaled model: a value is scaled by 2^{total:g}, and {site} "
                f"{reason or 'combines it with one of another scale'}. {_WAY_OUT}"
            )
        return True

    def _unknown(self, exponent: Exponent) -> list[tuple[int, int]]:
        return [term for term in exponent.terms if term[0] not in self._known]

    def _total(self, exponent: Exponent) -> float:
        if name := next((self._mixed[variable] for variable, _ in exponent.terms if variable in self._mixed), None):
            raise ValueError(
                f"This call would be wrong on the rescaled model: it reads {name} whole, and the parts of that have "
                f"different scales. {_WAY_OUT}"
            )
        return sum(power * self._known.get(variable, 0) for variable, power in exponent.terms)

    def _at(self, exponents: list[Exponent | None]) -> Exponents:
        return tuple(round(self._total(exponent)) if exponent else 0 for exponent in exponents)

    def _recorded(self) -> Iterator[tuple[int, float]]:
        """The variables whose values the records give."""
        totals: dict[tuple[str, str], int] = {}
        for name, change in recorded_changes(self._module):
            totals[change.kind, name] = totals.get((change.kind, name), 0) + change.exponent
        stored = {weights.stored.name: weights.stored for weights in self.weights}
        for index, variable in enumerate(self.graph.variables):
            if variable.kind == "tensor":
                found = self._tensor_exponents(stored[variable.name], variable)
                if len(found) > 1:
                    self._mixed[index] = variable.name
                if found == [0] and fits_any(stored[variable.name].tensor):
                    self._zeros[index] = variable.name
                else:
                    yield index, found[0]
            elif variable.kind not in ("half", "argument"):
                yield index, totals.get((variable.kind, variable.name), 0)

    def _tensor_exponents(self, stored: Stored, variable: Variable) -> list[int]:
        """The distinct exponents in the part of a tensor that a variable stands for."""
        places = (owner(self._module, name) for name in stored.names)
        lists = ((record_of(module) or Record()).of("tensor", name) for module, name in places)
        changes, shape = next(filter(None, lists), []), stored.tensor.shape
        axes = {change.axis for change in changes}
        exponents = np.zeros([size if axis in axes else 1 for axis, size in enumerate(shape)], np.int64)
        for change in changes:
            if change.axis is None:
                exponents += change.exponent
            for start, stop in change.ranges:
                exponents.swapaxes(0, change.axis or 0)[start:stop] += change.exponent
        if variable.indices is not None and variable.axis in axes:
            exponents = exponents.take(variable.indices, variable.axis)
        return np.unique(exponents).tolist()


def _asks_if_finite(func: Any, args: Any) -> bool:
    """Torch's `isfinite` compares a value with itself, and with infinity."""
    is_comparison = len(args) == 2 and (args[0] is args[1] or (isinstance(args[1], float) and math.isinf(args[1])))
    return is_comparison or func.overloadpacket.__name__ in _FINITENESS


def fits_any(tensor: Tensor) -> bool:
    """Whether it holds only zeros and masks."""
    if not is_concrete(tensor) or not tensor.numel():
        return False
    mask = min(MASK, torch.finfo(tensor.dtype).max)
    chunks = tensor.detach().reshape(-1).tensor_split([1 << 12])  # the first one nearly always decides
    return all(bool((chunk.eq(0) | chunk.abs().ge(mask)).all()) for chunk in chunks)
