"""Copies of a weight with which matrix products give the same bits.

A product sums in an order that depends on its operands' addresses, and a weight that is mapped from a safetensors file
may lie at any. So its copy lies as far into a slightly larger block. Only the block's own storage can be marked, but
safetensors wants a tensor to cover its storage. So the copy views the block for calls, and a slice of it for saving.
"""

import torch
from torch import Tensor, UntypedStorage

from fusewright.core.internals import read_address
from fusewright.precision.replicas import extent

_ALIGNMENT = 64  # bytes
_BLOCK, _IS_OURS = "_sliced_from", "_is_a_block"  # attributes of a slice and of a block, which no pickle holds


def aligned_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not read_address(tensor) % _ALIGNMENT or extent(tensor) != tensor.numel():
        return tensor.clone()
    block = tensor.new_empty(tensor.numel() + _ALIGNMENT // tensor.itemsize).untyped_storage()
    vars(block)[_IS_OURS] = True
    start = (read_address(tensor) - block.data_ptr()) % _ALIGNMENT
    return tensor.new_empty(0).set_(_slice(block, start, tensor.nbytes), 0, tensor.shape, tensor.stride()).copy_(tensor)


def view_block(tensor: Tensor) -> None:
    """Of a tensor that has no other views, which would go on writing through the slice."""
    storage = tensor.untyped_storage()
    if (block := vars(storage).get(_BLOCK)) is not None:
        start = read_address(tensor) - block.data_ptr()
        if 0 <= start <= _ALIGNMENT and not start % tensor.itemsize:  # `share_memory_` moves a storage
            move_view(tensor, block, start // tensor.itemsize)
    elif _is_in_block(tensor) and not storage.is_shared() and _IS_OURS not in vars(storage):
        with torch.inference_mode(tensor.is_inference()):  # it was unpickled, which has aligned the other weights
            tensor.data = tensor.detach().clone()


def whole_view(tensor: Tensor) -> Tensor:
    """A view that covers its storage, if the tensor lies in a block."""
    view, block = tensor.detach(), tensor.untyped_storage()
    if _is_in_block(tensor):
        part = _slice(block, int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes)
        # A slice would not follow a block that moves, so the tensor leaves the block too. Shared memory stays put.
        for each in (view,) if block.is_shared() else (view, tensor):
            move_view(each, part, 0)
    return view


def _is_in_block(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes + _ALIGNMENT and extent(tensor) == tensor.numel()


def _slice(block: UntypedStorage, start: int, size: int) -> UntypedStorage:
    part = block[start : start + size]
    vars(part)[_BLOCK] = block
    return part


def move_view(tensor: Tensor, storage: UntypedStorage, offset: int) -> None:
    """To another storage of the same memory. It keeps its version counter."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
