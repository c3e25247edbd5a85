"""Indices from a kernel, for a reference that is being transformed or traced, or that serves another device.

Which point is chosen has no derivative. So torch need only measure, and nothing turns quadratic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.core.dispatch import why_not_on


def selection(registered: Any, plain: Callable[..., Tensor], *, gpu: bool) -> Callable[..., Tensor]:
    """A function that gives the registered operator's last result. Each tensor that it takes has the batch first.

    `gpu` says that there are GPU kernels. A device without any borrows the CPU's, since a copy is far cheaper than
    measuring every pair. `plain` gives the same in plain torch, for where no kernel can run.
    """

    def select(*arguments: Any) -> Tensor:
        home = arguments[0].device
        device = torch.device("cpu") if home.type != "meta" and why_not_on(home, gpu) else home
        detached = [value.detach().to(device) if isinstance(value, Tensor) else value for value in arguments]
        if (device.type == "cpu" and why_not_on(device, gpu)) or torch.onnx.is_in_onnx_export():
            return plain(*detached).to(home)
        results = registered(*detached)
        return (results if isinstance(results, Tensor) else results[-1]).to(home)

    torch.library.register_vmap(registered, _joining_the_batch(registered))
    return select


def _joining_the_batch(registered: Callable[..., Any]) -> Callable[..., Any]:
    """The `vmap` rule of an operator on batches: the mapped dimension joins the batch."""

    def rule(info: Any, mapped_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        stacks = {
            place: value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
            for place, (value, dim) in enumerate(zip(arguments, mapped_dims, strict=True))
            if isinstance(value, Tensor)
        }
        results = registered(*(stacks[at].flatten(0, 1) if at in stacks else v for at, v in enumerate(arguments)))
        if isinstance(results, Tensor):
            return results.unflatten(0, stacks[0].shape[:2]), 0
        return tuple(result.unflatten(0, stacks[0].shape[:2]) for result in results), (0,) * len(results)

    return rule
