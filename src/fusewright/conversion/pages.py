"""Giving back the pages of a mapped checkpoint once they have been read. They come again from the file.

Any system takes such pages back when it runs short. This keeps them from crowding out other memory first, on Linux.
"""

import ctypes
import mmap
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from torch import Tensor

from fusewright.core.internals import read_address
from fusewright.precision.replicas import extent

_AROUND = 2 << 20  # a fault maps the pages around it too, up to a huge page

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING = 3 << 20  # more than a converted block, whose memory is worth using again


def give_back_large_blocks() -> None:
    """For the rest of the process. glibc would keep the freed copies of whole layers, as of a mixture's experts."""
    if platform.libc_ver()[0] == "glibc":
        _libc().mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING)
        _libc().mallopt(_M_TRIM_THRESHOLD, 4 * _OWN_MAPPING)


class Pages:
    """Of the files that these tensors lie in. From now on nothing may write to the tensors."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        mappings = list(_unwritten_mappings())
        # Each is kept mapped by one of its tensors, so that its addresses never come to mean other memory.
        self._mappings = {span: x.detach() for x in tensors for span in mappings if read_address(x) in span}

    def release(self, tensor: Tensor) -> None:
        """One that lies in no file is left alone."""
        first = read_address(tensor)
        last = first + extent(tensor) * tensor.itemsize
        for span in self._mappings:
            if first in span:
                start, stop = max(first - first % _AROUND, span.start), min(last + -last % _AROUND, span.stop)
                _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def _unwritten_mappings() -> Iterator[range]:
    """The addresses of those that have a file. A page that a loader wrote to is no longer the file's."""
    text = Path("/proc/self/smaps").read_text(errors="replace") if sys.platform == "linux" else ""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", text):
        of_file = re.match(r"(\w+)-(\w+) \S+ \S+ \S+ [1-9]", entry)
        if of_file and re.findall(r"^(?:Anonymous|Swap): +(\d+)", entry, re.MULTILINE) == ["0", "0"]:
            yield range(int(of_file[1], 16), int(of_file[2], 16))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
