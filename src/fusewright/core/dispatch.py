"""Whether a call may use kernels. Each answer is about this thread alone, and Dynamo can trace each question."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fusewright.core import internals
from fusewright.core.gpu import why_no_kernels
from fusewright.core.plans import PLAIN as PLAIN

_Result = TypeVar("_Result")

_logger = logging.getLogger("fusewright")
_reported: set[tuple[str, str]] = set()
_of_this_thread = threading.local()

WHY_NO_KERNELS = "NUMBA_DISABLE_JIT is set" if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0") else None


def are_ordinary(tensors: Sequence[Tensor | None], gpu: bool = False) -> bool:
    """Whether a kernel may simply run on them. `gpu` says that there are GPU kernels too."""
    return not (needs_registered_operator(tensors) or obstacle(tensors, gpu))


def is_intercepted(tensors: Sequence[Tensor | None] = ()) -> bool:
    """Whether something on this thread traces, transforms or watches a call on these tensors."""
    return is_watched() or transformation(tensors) is not None


def is_watched() -> bool:
    """Whether Dynamo traces this thread, or a dispatch mode is on in it."""
    return is_dynamo_compiling() or internals.dispatch_mode_count() > 0 or internals.has_pre_dispatch_mode()


def transformation(tensors: Sequence[Tensor | None] = ()) -> str | None:
    """What is rewriting or recording torch's own operators on this thread, and would not see a kernel."""
    compiling = is_dynamo_compiling()
    if internals.functorch_is_active():
        return "it runs under torch.func"
    if internals.dual_level_is_open() and (compiling or any(map(_has_tangent, tensors))):
        return "it runs under forward-mode differentiation"
    if (not compiling and internals.is_jit_tracing()) or is_exporting():
        return "it is being traced or exported"
    if compiling and is_in_fused_cell():
        return "`scan` fuses it with the rest of its cell"
    return None


@contextlib.contextmanager
def capturing(purpose: str) -> Iterator[None]:
    outer, _of_this_thread.purpose = captured_as(), purpose
    try:
        yield
    finally:
        _of_this_thread.purpose = outer


@internals.constant_under_dynamo
def captured_as() -> str:
    """Where Dynamo traces for us and not for `torch.compile`: a `model` for `compile`, or a `cell` for `scan`."""
    return getattr(_of_this_thread, "purpose", "")


def is_in_fused_cell() -> bool:
    return is_dynamo_compiling() and captured_as() == "cell"


def is_exporting() -> bool:
    """On this thread. torch's flag is set for all of them."""
    return torch.compiler.is_exporting() and is_watched()


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and internals.is_jit_tracing()


def _has_tangent(tensor: Tensor | None) -> bool:
    """Forward mode is open for all threads at once, so only a tensor can say that it takes part."""
    try:
        return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # the other thread has just left, or the tensor is batched: the reference is right either way
        return internals.dual_level_is_open()


def obstacle(tensors: Sequence[Tensor | None], gpu: bool = False) -> str | None:
    """Why a call on these tensors can't use a kernel, if it can't."""
    if reason := transformation(tensors):
        return reason
    compiling = is_dynamo_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if not tensor.is_cpu and (reason := why_not_on(tensor.device, gpu)):
            return reason
        if type(tensor) not in PLAIN and _computes_for_itself(tensor):
            return f"a {type(tensor).__name__} brings its own operators"
        if not compiling and (not internals.has_storage(tensor) or tensor.is_neg() or internals.is_zero_tensor(tensor)):
            return "a tensor is batched, sparse, or lazily negated or zeroed"
    return WHY_NO_KERNELS


def why_not_on(device: torch.device, gpu: bool) -> str | None:
    """Why there is no kernel for this device, if there is none."""
    if device.type == "cpu":
        return WHY_NO_KERNELS
    if gpu and device.type == "cuda":
        return why_no_kernels(device.index)
    return f"there is no kernel for {device.type} tensors"


def _computes_for_itself(tensor: Tensor) -> bool:
    """Whether it is a subclass such as DTensor, which knows torch's operators and not ours."""
    if is_dynamo_compiling():
        return hasattr(type(tensor), "__tensor_flatten__")
    stand_ins = (internals.FakeTensor, internals.FunctionalTensor)
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(tensor, stand_ins)


def needs_registered_operator(tensors: Sequence[Tensor | None]) -> bool:
    return is_watched() or any(tensor is not None and type(tensor) not in PLAIN for tensor in tensors)


def untraced(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function` out of sight of `torch.jit.trace`, to which every look at a shape is worth a warning."""
    if not is_jit_tracing():
        return function(*arguments)
    with internals.jit_tracing_paused():
        return function(*arguments)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


@internals.constant_under_dynamo
def report_slow_path(operator: str, reason: str) -> None:
    """Tell the logger, once for each operator and reason."""
    if _logger.isEnabledFor(logging.INFO) and (operator, reason) not in _reported:
        _reported.add((operator, reason))
        _logger.info("%s uses its reference in plain torch, because %s.", operator, reason)
