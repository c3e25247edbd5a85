"""`fw.compile`: finds the frontend for a source."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.compiler.executable import Executable
from fusewright.compiler.model import CompiledModel
from fusewright.compiler.program import Program
from fusewright.compiler.signature import CPU, Call, Signature
from fusewright.compiler.trees import leaves, map_leaves

# Loading these can run code. The name decides, never the content, so a file that passes for ONNX is only parsed.
TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".jit", ".ts", ".torchscript")


def compile(source: Any, example_inputs: Any = None, *, weights: torch.dtype | None = None) -> CompiledModel:
    """Freeze a model for inference, as native code.

    `source` is a module, a traced module, an `ExportedProgram`, an `onnx.ModelProto`, or the path of one. Later
    changes to it don't reach the result. `example_inputs` is a tensor, a tuple of arguments or a dict of keyword
    arguments; its sizes are not fixed. `weights=torch.float16` or `torch.bfloat16` stores the recurrent weights at
    half size, and leaves the arithmetic in float32. `weights=torch.int8` stores those and the linear layers' in 8 bits,
    and multiplies in integers. It needs no calibration data.
    """
    if weights not in (None, torch.float32, torch.float16, torch.bfloat16, torch.int8):
        raise ValueError(f"weights must be None, torch.float16, torch.bfloat16 or torch.int8: got {weights!r}")
    storage = None if weights is torch.float32 else weights
    example = _as_call(example_inputs)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if source.suffix.lower() in TORCH_SUFFIXES:
            source = _load_torch(source)
    # Each frontend is imported when it is needed, which keeps `import fusewright` fast.
    if isinstance(source, (Path, getattr(sys.modules.get("onnx"), "ModelProto", Path))):
        tensors = [leaf for leaf in leaves(example) if isinstance(leaf, Tensor)]
        model = compile_onnx(source, storage, next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU))
    elif isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return compile_traced(source, storage, None, example)
    elif isinstance(source, torch.nn.Module):
        _check_storage(source, storage)
        return compile_module(source, storage, example)
    elif isinstance(source, torch.export.ExportedProgram):
        model = compile_exported(source, storage)
    else:
        raise TypeError(
            "the source must be a module, a traced module, an ExportedProgram, an onnx.ModelProto or the path of one: "
            f"got {type(source).__name__}"
        )
    if example:  # so that one that doesn't fit is refused now
        args, kwargs = map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, example)
        with torch.random.fork_rng([]):
            model(*args, **kwargs)
        model.reset()
    return model


def compile_onnx(source: Any, storage: torch.dtype | None = None, device: torch.device = CPU) -> CompiledModel:
    """From an `onnx.ModelProto`, or a path that is read as ONNX whatever its name."""
    if sys.modules.get("onnx") is None and importlib.util.find_spec("onnx") is None:
        raise ImportError("reading ONNX needs the onnx extra: pip install 'fusewright[onnx]'")
    from fusewright.compiler.onnx_programs import runner_for

    return CompiledModel(runner_for(source, device, storage))


def compile_module(
    source: torch.nn.Module,
    storage: torch.dtype | None,
    example: Call | None = None,
    signature: Signature | None = None,
) -> CompiledModel:
    """`signature` describes its inputs until it has been called."""
    from fusewright.compiler.modules.stream import Stream

    return CompiledModel(Stream.of_module(source, storage, example, signature))


def compile_traced(
    source: Any, storage: torch.dtype | None, device: torch.device | None = None, example: Call | None = None
) -> CompiledModel:
    """`device`, if given, replaces every device in the trace."""
    from fusewright.compiler.frontends.pytorch import traced

    trace, signature, blanks = traced.read(source, device)
    return compile_module(trace, storage, example or (blanks and (blanks, {})) or None, signature)


def compile_exported(source: Any, storage: torch.dtype | None) -> CompiledModel:
    from fusewright.compiler.frontends.pytorch import exported, table

    try:
        with _plain_modes():
            graph, signature, results, device = exported.translate(source)
            return CompiledModel(Program(Executable(graph, device, storage), signature, results))
    except table.Untranslatable:  # as a module it may keep state, and run Python
        return compile_module(source.module(), storage, None, exported.signature_of(source)[0])


def _check_storage(module: torch.nn.Module, storage: torch.dtype | None) -> None:
    """The passes refuse this too, but a frame that fails to compile would just run as Python."""
    for layer in module.modules() if storage else ():
        is_recurrent = isinstance(layer, torch.nn.RNNBase | torch.nn.RNNCellBase)
        if is_recurrent and any(weight.dtype == torch.float64 for weight in layer.parameters()):
            kind = type(layer).__name__
            raise ValueError(f"weights in {storage} are computed in float32, but this {kind} is in float64")


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """Constants are folded as the graph is built, and must not depend on the caller's modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _as_call(inputs: Any) -> Call | None:
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, Tensor | np.ndarray | torch.nn.utils.rnn.PackedSequence) or dataclasses.is_dataclass(inputs):
        return (inputs,), {}
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    raise TypeError(f"example_inputs must be a tensor, a tuple or a dict: got {type(inputs).__name__}")


def _load_torch(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            names = {member.partition("/")[2] for member in members}
            file.seek(0)
            if "archive_format" in names or "serialized_exported_program.json" in members:
                return torch.export.load(file)
            loaded = torch.jit.load(file) if "constants.pkl" in names else torch.load(file, weights_only=False)
        except Exception as error:  # unpickling can raise anything
            raise ValueError(f"{path} is damaged, or is not a PyTorch model that loads here: {error}") from error
    if isinstance(loaded, CompiledModel):
        raise ValueError(f"{path} is compiled already: open it with torch.load(path, weights_only=False)")
    if not isinstance(loaded, torch.nn.Module):
        raise ValueError(
            f"{path} holds a {type(loaded).__name__}, not a model: load it into its module, and compile that"
        )
    return loaded
