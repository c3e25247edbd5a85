"""Scaling a norm that multiplies by `1 + weight`, where no weight gives a power of two times that exactly."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.core.dtypes import as_float64
from fusewright.precision.forwards import own_forward, set_own_forward
from fusewright.precision.replicas import is_dense_float


class Gain:
    """The norm's `forward`. It runs in float32, so that its result fits until it is scaled. Pickles name this class."""

    def __init__(self, norm: nn.Module, weight: str, inner: Any) -> None:
        self.norm, self.weight, self.inner, self.factor = norm, weight, inner, 1.0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        dtypes = [item.dtype for item in (*args, *kwargs.values()) if is_dense_float(item)]
        args, kwargs = tuple(map(_widened, args)), {name: _widened(item) for name, item in kwargs.items()}
        output = self.inner(*args, **kwargs) if self.inner else type(self.norm).forward(self.norm, *args, **kwargs)
        return (output * self.factor).to(dtypes[0])


def gains_of(norm: nn.Module) -> Iterator[Gain]:
    forward = own_forward(norm)
    while forward is not None:
        if isinstance(forward, Gain):
            yield forward
        forward = getattr(forward, "inner", None)


def scale_gain(norm: nn.Module, weight: str, exponent: int) -> None:
    """The gain goes beneath a guard, which then converts its result like any other."""
    forward = own_forward(norm)
    gain = forward if isinstance(forward, Gain) else Gain(norm, weight, forward)
    gain.factor *= 2.0**exponent
    set_own_forward(norm, gain.inner if gain.factor == 1 else gain)


def folded(weight: Tensor, offset: float, exponent: int) -> Tensor:
    """The weight that gives a plain norm the scaled gain, in float64. A narrower dtype rounds it."""
    return (as_float64(weight.detach()) + offset) * 2.0**exponent - offset


def _widened(item: Any) -> Any:
    return item.to(torch.promote_types(item.dtype, torch.float32)) if is_dense_float(item) else item
