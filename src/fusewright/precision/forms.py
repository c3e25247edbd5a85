"""The form of a call: what decides its path through a model, without the values."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from fusewright.core.internals import tree_flatten, tree_unflatten
from fusewright.precision.replicas import is_concrete, sizes

# Up to this an integer or a string's length may be a choice, such as a layer. Beyond it, it is a position or a text.
_LARGEST_CHOICE = 32
_FLOAT16_LARGEST = torch.finfo(torch.float16).max


def form(item: Any) -> Any:
    if isinstance(item, Tensor):  # one token often takes another path than several
        return item.dtype, *[size == 1 for size in sizes(item)]
    if isinstance(item, dict):
        return tuple([(key, form(entry)) for key, entry in item.items()])
    if isinstance(item, tuple | list):
        return tuple(map(form, item))
    if isinstance(item, int | str):
        return item if (len(item) if isinstance(item, str) else abs(item)) <= _LARGEST_CHOICE else type(item)
    return item if isinstance(item, float) and item in (0, 1) else type(item)


def is_cache(item: Any) -> bool:
    """A key-value cache is the model's own state, and keeps the model's scale from call to call."""
    return type(item).__name__.endswith("Cache") and hasattr(item, "__weakref__")


def convert(tree: Any, exponents: tuple[int, ...], what: str, sign: int = 1) -> Any:
    """Multiply each leaf by its power of two."""
    if not any(exponents):
        return tree
    leaves, structure = tree_flatten(tree)
    pairs = zip(leaves, exponents, strict=True)
    return tree_unflatten([_scaled(leaf, sign * power, what) if power else leaf for leaf, power in pairs], structure)


def _scaled(tensor: Tensor, exponent: int, what: str) -> Tensor:
    scaled = tensor * 2.0**exponent
    if exponent > 0 and tensor.dtype == torch.float16 and _has_values(tensor):
        peak = float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) * 2.0**exponent
        if peak > _FLOAT16_LARGEST:
            raise ValueError(
                f"{what} reaches {peak:.3g}, beyond float16's 65,504. It fits only inside the rescaled model: "
                "make this call in float32 or bfloat16."
            )
    return scaled


def _has_values(tensor: Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and is_concrete(tensor) and tensor.numel() > 0


def pack(item: Any, tensors: list[Tensor]) -> Any:
    """As constants and tensors, which is all that Dynamo can hand to a function that runs while it traces."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return "tensor", None, None
    if isinstance(item, int | float) and not isinstance(item, bool):  # it may be symbolic
        dtype = torch.int64 if isinstance(item, int) else torch.float64
        tensors.append(torch.full((), item, dtype=dtype, device="cpu"))
        return "number", None, None
    if isinstance(item, tuple | list):
        return "sequence", type(item), tuple([pack(entry, tensors) for entry in item])
    if isinstance(item, dict):
        return "mapping", type(item), tuple([(key, pack(entry, tensors)) for key, entry in item.items()])
    if hasattr(item, "__dict__") and not callable(item) and not isinstance(item, Enum):
        return "object", type(item), tuple([(key, pack(entry, tensors)) for key, entry in item.__dict__.items()])
    return "constant", None, item


def unpack(packed: Any, tensors: Iterator[Tensor]) -> Any:
    kind, cls, content = packed
    match kind:
        case "tensor":
            return next(tensors)
        case "number":
            return next(tensors).item()
        case "sequence":
            entries = [unpack(entry, tensors) for entry in content]
            return cls(*entries) if hasattr(cls, "_fields") else cls(entries)
        case "mapping":
            return cls({key: unpack(entry, tensors) for key, entry in content})
        case "object":
            item = object.__new__(cls)
            vars(item).update({key: unpack(entry, tensors) for key, entry in content})
            return item
    return content
