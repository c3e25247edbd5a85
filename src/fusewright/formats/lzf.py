"""LZF decompression, for PCD."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fusewright.core import language
from fusewright.core.dispatch import WHY_NO_KERNELS
from fusewright.core.kernel import Kernel
from fusewright.formats.source import Array, at_offset

_LITERAL_CODES = 32
_LONG_MATCH = 7
_MAX_EXPANSION = 88  # Three bytes stand for at most 264.
_BLOCK = 32  # Bytes copied at once, whatever a run's length. Both arrays end in this many to spare.


def decompress(packed: bytes, size: int, offset: int) -> Array:
    """Unpack to exactly `size` bytes. `offset` is where `packed` starts in its file."""
    reached = np.zeros(2, np.int64)
    unpacked = np.empty((size if size <= _MAX_EXPANSION * len(packed) else 0) + _BLOCK, np.uint8)
    arrays = np.concatenate([np.frombuffer(packed, np.uint8), np.zeros(_BLOCK, np.uint8)]), unpacked, reached
    if WHY_NO_KERNELS:
        _decode.function(_copy_slice, *(array.data for array in arrays))
    else:
        _decode(_copy_vector, *map(torch.from_numpy, arrays))
    read, written = reached.tolist()
    if (read, written) != (len(packed), size):
        raise at_offset(offset + read, f"the compressed data doesn't unpack to the {size:,} bytes announced")
    return unpacked[:size]


def _copy_slice(target: language.Array, to: int, source: language.Array, start: int) -> None:
    target[to : to + _BLOCK] = source[start : start + _BLOCK]


@language.inline
def _copy_vector(target: language.Array, to: int, source: language.Array, start: int) -> None:
    language.store(target, to, language.load(source, start, _BLOCK))


@Kernel
def _decode(
    copy: Callable[..., None], packed: language.Array, unpacked: language.Array, reached: language.Array
) -> None:
    """Stops before any run that would leave either array, and says in `reached` how far it came in each."""
    end, size = packed.shape[0] - _BLOCK, unpacked.shape[0] - _BLOCK
    read = written = 0
    while read + 1 < end:
        code: Any = np.int64(packed[read])
        if code < _LITERAL_CODES:
            length = code + 1
            if read + 1 + length > end or written + length > size:
                break
            copy(unpacked, written, packed, read + 1)
            read += 1 + length
        else:
            length, last = code >> 5, read + 1
            if length == _LONG_MATCH:
                length, last = length + packed[last], last + 1
            length += 2
            if last == end or written + length > size:
                break
            back, done = ((code & 31) << 8) + packed[last] + 1, 0
            if back > written:
                break
            while done < length:  # A match that overlaps its own output repeats it, so each copy doubles the supply.
                copy(unpacked, written + done, unpacked, written + done - back)
                done, back = done + min(back, _BLOCK), 2 * back if back < _BLOCK else back
            read = last + 1
        written += length
    reached[0], reached[1] = read, written
