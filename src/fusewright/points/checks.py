"""From what a user passes to what the operators take, or to an error that says what is wrong."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fusewright.core.dispatch import are_ordinary
from fusewright.core.dtypes import arithmetic_dtype, check_float_tensors, shapes
from fusewright.core.gpu import serves
from fusewright.core.transfers import is_capturing, upload

Lengths: TypeAlias = Tensor | Sequence[int] | int | None

MOST_POINTS = 2**31 - 2  # kernels hold indices as int32, and keep the largest to mean none


class Pair(NamedTuple):
    """Two batches of contiguous clouds in the dtype of the arithmetic, with int64 lengths."""

    x: Tensor
    y: Tensor
    x_lengths: Tensor | None
    y_lengths: Tensor | None


def as_pair(x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None) -> Pair:
    dtype = arithmetic_dtype(x.dtype, y.dtype)
    return Pair(as_batch(x, dtype), as_batch(y, dtype), x_lengths, y_lengths)


def check_pair(x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, norm: int) -> None:
    """Of an operator's arguments."""
    check_clouds(x, y)
    as_norm(norm)
    expected = torch.int64, (x.shape[0] if x.ndim == 3 else 1,)
    for name, lengths in (("x_lengths", x_lengths), ("y_lengths", y_lengths)):
        if lengths is not None and (lengths.dtype, lengths.shape) != expected:
            raise ValueError(f"{name} is {lengths.dtype} {shapes(lengths)}, not {expected[0]} {expected[1]}")


def check_batches(**clouds: Tensor) -> None:
    """For the interfaces that take no single cloud."""
    check_float_tensors(**clouds)
    if any(cloud.ndim != 3 for cloud in clouds.values()):
        raise ValueError(f"{' and '.join(clouds)} must be of shape (N, P, D): got {shapes(*clouds.values())}")


def as_batch(clouds: Tensor, dtype: torch.dtype) -> Tensor:
    if clouds.dtype != dtype:
        clouds = clouds.to(dtype, memory_format=torch.contiguous_format)
    return (clouds if clouds.ndim == 3 else clouds[None]).contiguous()


def check_clouds(x: Tensor, y: Tensor, x_name: str = "x", y_name: str = "y") -> None:
    check_float_tensors(**{x_name: x, y_name: y})
    x_shape, y_shape = x.shape, y.shape
    if len(x_shape) != len(y_shape) or len(x_shape) not in (2, 3):
        raise ValueError(
            f"{x_name} and {y_name} must both be (batch, points, coordinates) or both (points, coordinates): "
            f"got {shapes(x, y)}"
        )
    if x_shape[-1] != y_shape[-1]:
        sides = (x_name, x_shape, y_shape), (y_name, y_shape, x_shape)
        mended = [(own[-1], name) for name, own, other in sides if own[-2] == other[-1]]
        _, suspect = max(mended, default=(0, None))  # of two, the one with more coordinates
        raise ValueError(
            f"{x_name} has {x_shape[-1]} coordinates and {y_name} has {y_shape[-1]}: got {shapes(x, y)}. "
            f"Clouds are (batch, points, coordinates){f'; transpose {suspect}?' if suspect else '.'}"
        )
    if len(x_shape) == 3 and x_shape[0] != y_shape[0]:
        raise ValueError(
            f"{x_name} has a batch of {x_shape[0]} clouds and {y_name} of {y_shape[0]}: got {shapes(x, y)}. "
            "Batches are matched cloud by cloud, so they must be equal."
        )
    if x_shape[-1] == 0:
        raise ValueError(f"points need at least one coordinate: got {shapes(x, y)}")
    if x_shape[-2] > MOST_POINTS or y_shape[-2] > MOST_POINTS:
        raise ValueError(f"a cloud may have at most {MOST_POINTS:,} points: got {shapes(x, y)}")


def check_cloud(name: str, cloud: Tensor) -> None:
    check_float_tensors(**{name: cloud})
    if cloud.ndim not in (2, 3):
        raise ValueError(f"{name} must be (batch, points, coordinates) or (points, coordinates): got {shapes(cloud)}")
    check_clouds(cloud, cloud)


def as_norm(norm: int) -> int:
    if norm not in (1, 2):
        raise ValueError(f"norm must be 2 (squared Euclidean) or 1 (Manhattan): got {norm!r}")
    return int(norm)


def as_count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer: got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1: got {value}")
    return operator.index(value)


def as_lengths(name: str, lengths: Lengths, clouds: Tensor) -> Tensor | None:
    """The values are left to the operator, since a traced or compiled program can't read them yet.

    Those for a GPU are checked here where they can be, since reading them back would make the host wait for it.
    """
    if lengths is None:
        return None
    if not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths, device="cpu")
    if lengths.numel() and (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers: got {lengths.dtype}")
    if clouds.ndim == 2 and lengths.ndim == 0:
        lengths = lengths[None]
    if lengths.ndim != 1 or lengths.shape[0] != (clouds.shape[0] if clouds.ndim == 3 else 1):
        raise ValueError(
            f"{name} needs one length for each cloud: got {shapes(lengths)} for clouds of {shapes(clouds)}"
        )
    if serves(clouds) and are_ordinary((clouds, lengths), gpu=True) and not is_capturing(lengths.device):
        check_length_values(name, lengths, clouds if clouds.ndim == 3 else clouds[None])
    return upload(lengths.long(), clouds.device)


def check_length_values(name: str, lengths: Tensor | None, clouds: Tensor) -> None:
    if lengths is None:
        return
    for cloud, length in enumerate(lengths.tolist()):
        if not 0 <= length <= clouds.shape[1]:
            raise ValueError(
                f"{name}[{cloud}] is {length}, but lengths run from 0 to the padded size, {clouds.shape[1]}: "
                f"the clouds are {shapes(clouds)}"
            )
