"""How far a model's outputs are from those that it gives in float32."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fusewright.precision.checking import Closeness, relative_errors
from fusewright.precision.search import TOLERATED_EXCESS

Outputs = list[list[Tensor]]  # of each batch

ACCURATE = 0.01  # an error that is always accepted
LOOSEST = 0.05  # up to here, so is one that is no worse than bfloat16's

_MOST_KEPT = 1 << 20  # elements of one output. A large vocabulary's logits would rival the weights.


def thinned(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Evenly spaced rows of each. NaN in any row shows in them all."""
    kept = []
    for output in outputs:
        if output.ndim > 1 and output.numel() > _MOST_KEPT:
            rows = output.flatten(0, -2)
            output = rows[:: math.ceil(output.numel() / _MOST_KEPT)].clone()
            if output.is_floating_point() and rows.max().isnan():
                output.fill_(math.nan)
        kept.append(output)
    return kept


class Reference:
    """`run` gives the unrepaired model's outputs in a dtype."""

    def __init__(self, run: Callable[[torch.dtype], Outputs]) -> None:
        self._run, self._truth = run, run(torch.float32)
        if not all(self._truth):
            raise ValueError("the model returns no tensor, so a repair could not be checked")
        if any(tensor.isnan().any() for outputs in self._truth for tensor in outputs):
            raise ValueError("the model returns NaN even in float32: `fusewright audit` shows where it starts")

    def error(self, outputs: Outputs) -> float:
        """Of the worst output, relative to its size."""
        return max(self._errors(outputs))

    def closeness(self, outputs: Outputs) -> Closeness:
        """Its excess is tolerated just where every output's error is accepted."""
        errors = self._errors(outputs)
        limits = [ACCURATE] * len(errors)
        if ACCURATE / TOLERATED_EXCESS < max(errors) < math.inf:  # only then is a run in bfloat16 worth its time
            limits = [*map(_accepted, self._bfloat16_errors)]
        share = max(error / limit for error, limit in zip(errors, limits, strict=True))
        return Closeness(TOLERATED_EXCESS * share, max(errors))

    def beside_bfloat16(self, outputs: Outputs) -> tuple[float, float]:
        """The error of the output that is furthest beyond what is accepted, or nearest to it, and bfloat16's."""
        pairs = zip(self._errors(outputs), self._bfloat16_errors, strict=True)
        return max(pairs, key=lambda pair: pair[0] / _accepted(pair[1]))

    def divergence(self, outputs: Outputs) -> float:
        """The mean KL divergence from float32, where the first output is logits."""
        each = []
        for (found, *_), (expected, *_) in zip(outputs, self._truth, strict=True):
            p, q = (logits.double().log_softmax(-1) for logits in (expected, found))
            each.append((p.exp() * (p - q)).where(p > -math.inf, 0).sum(-1).flatten())
        return float(torch.cat(each).mean().nan_to_num(math.inf, math.inf))

    @cached_property
    def _bfloat16_errors(self) -> list[float]:
        return self._errors(self._run(torch.bfloat16))

    def _errors(self, outputs: Outputs) -> list[float]:
        return [error for pair in zip(outputs, self._truth, strict=True) for error in _errors(*pair)]


def _accepted(bfloat16_error: float) -> float:
    return min(max(ACCURATE, bfloat16_error), LOOSEST)


def _errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """A model that returns only integers is scored by the share of them that changes."""
    if any(tensor.is_floating_point() for tensor in expected):
        return relative_errors(found, expected)
    pairs = zip(found, expected, strict=True)
    return [float(a.ne(b).sum() / max(a.numel(), 1)) if a.shape == b.shape else math.inf for a, b in pairs]
