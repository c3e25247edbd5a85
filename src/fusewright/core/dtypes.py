"""Half precision is storage: which dtypes operators take, and which they compute in."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def holder(device: torch.device, dtype: torch.dtype) -> torch.device:
    """Where work for `device` keeps values of this dtype. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" and dtype in (torch.float64, torch.complex128) else device


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def check_float_tensors(**tensors: torch.Tensor) -> None:
    """Refuse anything but ordinary floating-point tensors on one device."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor: got {type(tensor).__name__}")
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(
                f"{name} must be a dense tensor: got a {'nested' if tensor.is_nested else tensor.layout} one"
            )
        if tensor.dtype not in FLOATS:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, not float16, bfloat16, float32 or float64: "
                f"got {shapes(*tensors.values())}. Convert it with .float()?"
            )
        if device is not None and tensor.device != device:
            places = " and ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
            raise ValueError(f"{places}: got {shapes(*tensors.values())}. Move them to one device.")
        device = tensor.device


def shapes(*tensors: torch.Tensor) -> str:
    return " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
