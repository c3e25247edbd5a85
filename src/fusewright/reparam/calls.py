"""The calls that this thread is in, of layers that have torch's hook.

That hook makes the weight afresh for each call. So whatever other hooks or `forward` do to the weight, as a mask does,
must last for that call alone.
"""

import threading
from typing import Any, NamedTuple

from torch import nn

from fusewright.reparam import torch_styles


class Call(NamedTuple):
    layer: nn.Module
    has_gradients: bool
    weights: dict[str, Any]  # those that have been read or assigned
    changed: set[str]


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.calls: tuple[Call, ...] = ()  # the innermost first


of_this_thread = _OfThisThread()


def call_that_owns(layer: nn.Module, name: str) -> Call | None:
    for call in of_this_thread.calls:
        if call.layer is layer and name in torch_styles.hooks(layer):
            return call
    return None
