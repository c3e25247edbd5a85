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
_BLOCK = "_sliced_from"


def aligned_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not read_address(tensor) % _ALIGNMENT or extent(tensor) != tensor.numel():
        return tensor.clone()
    block = tensor.new_empty(tensor.numel() + _ALIGNMENT // tensor.itemsize).untyped_storage()
    start = (read_address(tensor) - block.data_ptr()) % _ALIGNMENT
    return tensor.new_empty(0).set_(_slice(block, start, tensor.nbytes), 0, tensor.shape, tensor.stride()).copy_(tensor)


def view_block(tensor: Tensor) -> None:
    """Of a tensor that has no other views, which would go on writing through the slice."""
    if (block := vars(tensor.untyped_storage()).get(_BLOCK)) is not None:
        start = read_address(tensor) - block.data_ptr()
        if 0 <= start <= _ALIGNMENT and not start % tensor.itemsize:  # `share_memory_` moves a storage
            _view(tensor, block, start // tensor.itemsize)


def view_slice(tensor: Tensor) -> None:
    block = tensor.untyped_storage()
    if block.nbytes() == tensor.nbytes + _ALIGNMENT and extent(tensor) == tensor.numel() and not block.is_shared():
        _view(tensor, _slice(block, int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes), 0)


def _slice(block: UntypedStorage, start: int, size: int) -> UntypedStorage:
    part = block[start : start + size]
    vars(part)[_BLOCK] = block
    return part


def _view(tensor: Tensor, storage: UntypedStorage, offset: int) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
