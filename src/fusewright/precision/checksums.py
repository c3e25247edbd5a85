"""Telling a tensor from any other, whichever floating-point type it has been cast to since."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.core.internals import dispatch_modes_disabled

_NEAR_THE_MEAN = 2**-7  # of a column's typical entry, which covers a half type's rounding
_LEAST_HALF = 2**-24  # which covers it among the subnormals
_CPU_BLOCK, _GPU_BLOCK = 1 << 17, 1 << 24  # entries summed at once: what stays in the cache, and what hides a launch


class Checksum(NamedTuple):
    """Pickles name this class. Each row has a sum of its own, since an embedding may gain or lose rows."""

    shape: tuple[int, ...]
    sums: tuple[bytes, ...]  # for each of `_casts`. Whatever looks for a model's tensors and arrays passes over bytes.

    @classmethod
    def of(cls, tensor: Tensor) -> "Checksum":
        with dispatch_modes_disabled():
            sums = torch.cat([torch.stack([*map(_row_sums, _casts(block))]) for block in _blocks(tensor)], 1)
            return cls(tuple(tensor.shape), tuple(map(_folded, sums)))

    def matches(self, tensor: Tensor) -> bool:
        """Whether `tensor` has these entries, or what casts have left of them. Its last rows may be gone."""
        if tensor.ndim != len(self.shape) or tensor.shape[1:] != self.shape[1:]:
            return False
        with dispatch_modes_disabled():
            old, new = torch.atleast_1d(tensor.detach()).tensor_split([math.prod(self.shape[:1])])
            found = _folded(torch.cat([*map(_row_sums, _blocks(old))]))
            return any(sums.startswith(found) for sums in self.sums) and _are_means(new, old)


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Matrices of whole rows, in float32."""
    width, entries = math.prod(tensor.shape[1:]), _CPU_BLOCK if tensor.is_cpu else _GPU_BLOCK
    for rows in torch.atleast_1d(tensor.detach()).split(max(entries // max(width, 1), 1)):
        yield rows.reshape(len(rows), width).float().contiguous()


def _casts(block: Tensor) -> tuple[Tensor, ...]:
    half, bfloat = block.half(), block.bfloat16()
    return block, half, bfloat, half.bfloat16(), bfloat.half()


def _row_sums(block: Tensor) -> Tensor:
    """Of the entries' bits, each times an odd number that its column has, so that no change to one entry is lost."""
    bits = block.float().view(torch.int32)
    terms = bits * torch.from_numpy(_multipliers(bits.shape[1])).to(bits.device)
    terms = pad(terms, (0, 1)) if terms.shape[1] % 2 else terms
    # A change of scale touches the high bits only. In pairs, half of the terms keep their carries.
    return terms.view(-1).view(torch.int64).view(len(terms), terms.shape[1] // 2).sum(1)


@functools.lru_cache(16)
def _multipliers(count: int) -> np.ndarray:
    """Stored sums depend on these, and NumPy has frozen this generator's stream."""
    return np.random.RandomState(0).randint(1 << 31, size=count, dtype=np.int32) | 1


def _folded(sums: Tensor) -> bytes:
    return np.bitwise_xor.reduce(sums.cpu().numpy().view(np.int32).reshape(-1, 2), 1).tobytes()


def _are_means(new: Tensor, old: Tensor) -> bool:
    """The rows that `resize_token_embeddings` adds have the old ones' scale only if they are their mean."""
    if not new.numel() or not old.numel():
        return not new.numel()
    mean = old.mean(0, dtype=torch.float32)
    typical = sum(block.abs().sum(0) for block in _blocks(old)) / len(old)
    return bool(((new - mean).reshape(len(new), -1).abs() <= _NEAR_THE_MEAN * typical + _LEAST_HALF).all())
