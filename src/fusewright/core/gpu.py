"""What the GPU kernels share: whether Triton can run, and how a kernel is declared and launched.

Triton is imported by the first call on a GPU tensor, never by `import fusewright`.
"""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.core.internals import constant_under_dynamo
from fusewright.core.plans import forget_plans
from fusewright.core.threads import uninterrupted

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = (7, 5)  # a T4; the oldest that the tests compile for
_MOST_PROGRAMS = 1 << 22  # for one launch: ROCm counts a grid's threads in 32 bits

Launcher = Callable[["Kernel", torch.device, int, tuple[Any, ...]], None]

emulator: Launcher | None = None


@contextlib.contextmanager
def emulated(launcher: Launcher) -> Iterator[None]:
    """Send CPU tensors down the GPU path, with `launcher` in the place of `Kernel.launch`.

    This is how a machine without a GPU interprets the kernels, or collects launches to compile.
    """
    global emulator
    before, emulator = emulator, launcher
    forget_plans()
    try:
        yield
    finally:
        emulator = before
        forget_plans()


def serves(tensor: Tensor) -> bool:
    """Whether an operator that has chosen to run a kernel on this tensor should run the GPU's."""
    return emulator is not None or not tensor.is_cpu


@constant_under_dynamo
def why_no_kernels(index: int) -> str | None:
    """Why Triton can't serve this CUDA or ROCm device, if it can't."""
    return _probe(index)


@functools.cache
def _probe(index: int) -> str | None:
    is_nvidia = torch.cuda.is_available() and not torch.version.hip  # a fake tensor may name a GPU that isn't there
    if is_nvidia and (capability := torch.cuda.get_device_capability(index)) < _OLDEST_NVIDIA:
        return f"Triton needs compute capability {_dotted(_OLDEST_NVIDIA)}, and this GPU has {_dotted(capability)}"
    return _why_no_triton()


@functools.cache
def _why_no_triton() -> str | None:
    """The user can mend each of these, and so is warned."""
    try:
        triton = uninterrupted(importlib.import_module, "triton")
        if tuple(int(part) for part in triton.__version__.split(".")[:2]) >= _OLDEST_TRITON:
            triton.runtime.driver.active.get_current_target()
            return None
        reason = f"Triton {triton.__version__} is older than {_dotted(_OLDEST_TRITON)}"
    except Exception as error:  # it builds a small launcher with the system's C compiler, which fails in many ways
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        reason = "Triton is not installed" if missing else f"Triton can't start ({error})"
    logging.getLogger("fusewright").warning(
        f"{reason}, so searches copy their points to the CPU, and weight norm runs in plain torch. "
        f"The GPU's kernels need Triton {_dotted(_OLDEST_TRITON)} or later, a C compiler and Python's headers."
    )
    return reason


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def address(tensor: Tensor) -> int:
    """Refuses a tensor whose storage was freed, as FSDP's are between uses: a stray read would end all GPU work."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} on {tensor.device} has no data in memory")
    return tensor.data_ptr()


class Kernel:
    """A Triton kernel on a one-dimensional grid: `kernel(device, programs, *arguments)`.

    The function's first parameter is the number of the launch's first program. That, and every other integer, is
    annotated `tl.int64`, so offsets are 64-bit from the start. Only dtypes and `tl.constexpr` parameters select a
    binary, never a size or an alignment, so the binaries are few enough for tests to compile them all.
    """

    def __init__(self, function: Callable[..., None], warps: int) -> None:
        import triton
        import triton.language as tl

        kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
        variables = [name for name, kind in kinds.items() if kind is not tl.constexpr]
        self.function = triton.jit(function, do_not_specialize=variables)
        # Unfused, each product rounds as on the CPU, and a box's bound rounds as the distances that it bounds.
        self.options = {"num_warps": warps, "enable_fp_fusion": False}
        self._pointers = [position for position, kind in enumerate(kinds.values()) if kind is tl.tensor]
        self._constants = [position for position, kind in enumerate(kinds.values()) if kind is tl.constexpr]
        self._binaries: dict[tuple[Any, ...], Any] = {}

    def __call__(self, device: torch.device, programs: int, *arguments: Any) -> None:
        for first in range(0, programs, _MOST_PROGRAMS):
            (emulator or Kernel.launch)(self, device, min(programs - first, _MOST_PROGRAMS), (first, *arguments))

    def launch(self, device: torch.device, programs: int, arguments: tuple[Any, ...]) -> None:
        """Triton's own search for the binary takes longer than a small kernel runs, so it is asked only once."""
        key = device.index, *[arguments[at].dtype for at in self._pointers], *[arguments[at] for at in self._constants]
        with torch.cuda.device(device.index):  # Triton launches on the current device's current stream
            if (binary := self._binaries.get(key)) is None:
                self._binaries[key] = self.function[programs, 1, 1](*arguments, **self.options)
            else:
                binary[programs, 1, 1](*arguments)


def kernel(*, warps: int) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, warps)
