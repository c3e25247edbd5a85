"""Trying changes out on copies of a model, before any is made."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.core.dtypes import as_float64
from fusewright.core.internals import TorchDispatchMode
from fusewright.precision.alignment import aligned_copy
from fusewright.precision.changes import Change, by_tensor, change_modules, scale_tensor
from fusewright.precision.ranges import MASK
from fusewright.precision.replicas import Batch, Stored, entry, held_tensors, isolated, release, replicate, tensors_in

_ROUNDINGS = 4  # an error of this many of the dtype's steps is always as good as can be expected
_LOOSEST = 0.02  # however badly bfloat16 does, a relative error above this is not


class Closeness(NamedTuple):
    """Of the worst output. An `excess` of 1 or less is what rounding alone explains."""

    excess: float
    error: float


class Checker:
    """Holds the model's own outputs, and compares those of changed copies with them."""

    def __init__(self, model: nn.Module, method: str, batches: Sequence[Batch], dtype: torch.dtype) -> None:
        self._model, self._method, self.batches, self._dtype = model, method, list(batches), dtype
        self._keeps_state = False
        self._exact = self._run((), None, also_eval=True)
        if self._keeps_state:  # only the next call shows what reads the tensors that one leaves behind
            self.batches.append(batches[-1])
            self._exact = self._run((), None, also_eval=True)
        is_coarse = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
        self._truth = self._run((), torch.float32) if is_coarse else self._exact[: len(self.batches)]
        self._expected_errors: list[list[float]] = []
        if not all(self._truth):
            raise ValueError("The model returns no tensor, so a repair could not be checked.")
        if any(tensor.isnan().any() for outputs in self._truth for tensor in outputs):
            raise ValueError(
                "The model returns NaN for these inputs even before a cast. `audit` shows where it starts."
            )

    def calibrate(self, bfloat16_outputs: Sequence[Tensor]) -> None:
        """Learn from the next batch's run in bfloat16 how much this model magnifies rounding errors."""
        errors = relative_errors(bfloat16_outputs, self._truth[len(self._expected_errors)])
        self._expected_errors.append([expected_error(self._dtype, error) for error in errors])

    def keeps_bits(self, changes: Sequence[Change]) -> bool:
        return all(
            len(outputs) == len(expected) and all(map(_same_bits, outputs, expected))
            for outputs, expected in zip(self._run(changes, None, also_eval=True), self._exact, strict=True)
        )

    def closeness(self, changes: Sequence[Change]) -> Closeness:
        found = [Closeness(0.0, 0.0)]
        for outputs, truth, expected in zip(
            self._run(changes, self._dtype), self._truth, self._expected_errors, strict=True
        ):
            found += [
                Closeness(error / bound, error)
                for error, bound in zip(relative_errors(outputs, truth), expected, strict=True)
            ]
        return Closeness(max(each.excess for each in found), max(each.error for each in found))

    def _run(self, changes: Sequence[Change], dtype: torch.dtype | None, also_eval: bool = False) -> list[list[Tensor]]:
        grouped = by_tensor(changes)

        def convert(stored: Stored) -> Tensor:
            tensor = stored.tensor.detach()
            if stored.name in grouped or not isinstance(stored.tensor, nn.Parameter):  # a pass may update a buffer
                tensor = scale_tensor(aligned_copy(tensor), grouped.get(stored.name, ()))
            return tensor.to(dtype) if dtype and not stored.wide else tensor

        replica = replicate(self._model, convert)
        change_modules(replica, changes)
        held = {id(tensor): tensor for tensor in held_tensors(replica)}
        results = [outputs_of(replica, batch.copied(dtype), changes, self._method) for batch in self.batches]
        self._keeps_state = any(id(tensor) not in held for tensor in held_tensors(replica))
        if also_eval and is_training(replica):
            results.append(outputs_of(replica.eval(), self.batches[0].copied(dtype), changes, self._method))
        release(replica)
        return results


def is_training(model: nn.Module) -> bool:
    return any(module.training for module in model.modules())


def expected_error(dtype: torch.dtype, bfloat16_error: float = 0.0) -> float:
    """What rounding explains. The error in bfloat16 shows how much a model magnifies it."""
    return max(_ROUNDINGS * torch.finfo(dtype).eps, min(bfloat16_error / 2, _LOOSEST))


def outputs_of(model: nn.Module, batch: Batch, changes: Sequence[Change] = (), method: str = "forward") -> list[Tensor]:
    for change in changes:
        if change.kind == "argument" and isinstance(batch.kwargs.get(change.name), Tensor):
            batch.kwargs[change.name] = batch.kwargs[change.name] * 2.0**change.exponent
    with isolated(model), _SameNoise():
        return [tensor.detach() for tensor in tensors_in(entry(model, method)(*batch.args, **batch.kwargs))]


class _SameNoise(TorchDispatchMode):
    """Draws random numbers in float32, because torch's differ from dtype to dtype."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("rand", "rand_like", "randn", "randn_like", "uniform_", "normal_") and result.is_floating_point():
            noise = torch.empty(result.shape, dtype=torch.float32, device="cpu")
            fill = noise.normal_ if name.startswith(("randn", "normal")) else noise.uniform_
            result.copy_(fill(*args[1:] if name.endswith("_") else (), generator=self._generator))
        return result


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first.eq(second) | (first.isnan() & second.isnan())).all())


def relative_errors(outputs: Sequence[Tensor], truth: Sequence[Tensor]) -> list[float]:
    """The relative error of each output in the 2-norm. Integers and data-dependent shapes may differ by rounding."""
    if len(outputs) != len(truth):
        return [math.inf] * len(truth)
    errors = []
    for output, expected in zip(outputs, truth, strict=True):
        if not expected.is_floating_point() or output.shape != expected.shape:
            errors.append(math.inf if output.isnan().any() else 0.0)
            continue
        is_number = expected.abs() <= MASK
        difference, size = (
            float(as_float64(values.where(is_number, 0)).norm()) for values in (output.float() - expected, expected)
        )
        errors.append(difference / (size or 1.0) if math.isfinite(difference) else math.inf)
    return errors
