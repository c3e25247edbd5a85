"""Finding, loading and saving a transformers or diffusers folder. No code from the folder ever runs."""

import importlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusewright.conversion.shards import write_shards
from fusewright.conversion.spilling import Spill

_COMPANIONS: tuple[str, ...] = (
    "*.json",
    "*.jinja",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.txt",
    "*.codes",
    "LICENSE*",
    "NOTICE*",
)
_COMPANIONS += ("README.md",)  # the model card has the licence too
_COMPANION_FOLDERS = ("[0-9]_*", "additional_chat_templates")  # the first are sentence-transformers' pooling and heads
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "diffusion_pytorch_model.safetensors", "diffusion_*-of-*")
_OLD_WEIGHTS = ("pytorch_model.bin", "pytorch_model-*.bin", "diffusion_pytorch_model.bin")


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this model needs {name}: pip install {name}") from error


def find_folder(model: str) -> Path:
    """A folder as it is, or the Hugging Face cache's copy of a model with that name."""
    if Path(model).is_dir():
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or ("/" in model and Path(model).parent.is_dir()):
        raise ValueError(f"{model}: there is no such file or folder")
    hub = library("huggingface_hub")
    try:
        for weights in (_WEIGHTS, _OLD_WEIGHTS):
            wanted = [*weights, *_COMPANIONS, *(f"{name}/*" for name in _COMPANION_FOLDERS)]
            folder = Path(hub.snapshot_download(model, allow_patterns=wanted))
            if any(any(folder.glob(pattern)) for pattern in weights):
                break
    except Exception as error:  # its HTTP client's share no other base
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder here, and the hub did not give it: {cause}") from error
    return folder


def load(folder: Path) -> tuple[Any, list[str]]:
    """The model, and the checkpoint's keys that it has no use for. Its weights are the file's, mapped privately."""
    settings = _settings(folder)
    is_diffusers = "_class_name" in settings and "model_type" not in settings
    package = library("diffusers" if is_diffusers else "transformers")
    package.utils.logging.set_verbosity_error()
    package.utils.logging.disable_progress_bar()
    try:
        with Spill():
            model, report = (_load_diffusers if is_diffusers else _load_transformers)(package, folder, settings)
    except (ValueError, ImportError):
        raise
    except Exception as error:  # safetensors, pickle and each model raise their own
        raise ValueError(f"{folder} can't be loaded: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} lacks weights of {type(model).__name__}, such as {missing[0]}")
    unused = sorted(report["unexpected_keys"])
    if unused and not (is_diffusers or settings.get("architectures")):
        raise ValueError(
            f"{folder}'s config.json names no class, and {type(model).__name__} would lose weights such as "
            f'{unused[0]}. Add "architectures": ["...ForCausalLM"], or whichever class loads them.'
        )
    return model.eval(), unused


def save(model: Any, source: Path, folder: Path) -> None:
    """With the tokenizer and the like, byte for byte."""
    folder.mkdir()
    (_save_diffusers if hasattr(model, "save_config") else _save_transformers)(model, source, folder)
    for file in (file for pattern in _COMPANIONS for file in source.glob(pattern)):
        if file.is_file() and file.name != "config.json" and ".index." not in file.name:
            shutil.copyfile(file, folder / file.name)
    for inner in (inner for pattern in _COMPANION_FOLDERS for inner in source.glob(pattern) if inner.is_dir()):
        shutil.copytree(inner, folder / inner.name, copy_function=shutil.copyfile)


def _settings(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.is_file():
        hints = {
            "adapter_config.json": "It is an adapter: merge it into its model, and give that.",
            "model_index.json": "It is a pipeline: give the folder of one part, such as its vae.",
        }
        hint = next((text for name, text in hints.items() if (folder / name).exists()), "Give a model's folder.")
        raise ValueError(f"{folder} has no config.json. {hint}")
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    if settings.get("quantization_config"):
        raise ValueError(f"{folder} is quantised. Rescale the model that it was made from, and quantise the result.")
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} has an adapter. Merge it into the model first.")
    return settings


def _model_class(package: Any, name: str, folder: Path) -> Any:
    found = getattr(package, name, None)
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        raise ValueError(
            f"{package.__name__} {package.__version__} has no {name}, and code that comes with {folder} is never run. "
            "Load the model yourself, and use `fw.rescale` on it."
        )
    return found


def _load_transformers(package: Any, folder: Path, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    names = settings.get("architectures")
    kind = _model_class(package, str(names[0]), folder) if names else package.AutoModel
    config = package.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.dtype = None  # the weights' own, whatever the config says: any other would be a copy
    return kind.from_pretrained(
        folder,
        config=config,
        dtype="auto",
        trust_remote_code=False,
        attn_implementation=None,  # a config may name kernels to download for these two
        experts_implementation=None,
        output_loading_info=True,
    )


def _save_transformers(model: Any, source: Path, folder: Path) -> None:
    """The weights have the names and the layout that `save_pretrained` gives them, which other runtimes read too."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    if (source / "generation_config.json").is_file() and hasattr(model, "generation_config"):
        model.generation_config = type(model.generation_config)()  # saving refuses settings that loading accepts
    for part in model.modules():
        if hasattr(part, "save_pretrained"):  # a tower has a config of its own
            part.config.dtype = torch.float16
    model.save_pretrained(folder, state_dict={})
    state = remove_tied_weights_from_state_dict(model.state_dict(), model)
    with Spill():
        state = revert_weight_conversion(model, state)
    write_shards(state, folder, "model")


def _save_diffusers(model: Any, source: Path, folder: Path) -> None:
    if "force_upcast" in model.config:  # with it, a pipeline would run an autoencoder in float32
        model.register_to_config(force_upcast=False)
    model.save_config(folder)
    write_shards(model.state_dict(), folder, "diffusion_pytorch_model")


def _load_diffusers(package: Any, folder: Path, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    kind, dtype = _model_class(package, str(settings["_class_name"]), folder), torch.float32
    if file := next(folder.glob("*.safetensors"), None):
        with library("safetensors").safe_open(file, "pt") as tensors:
            stored = {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118 (it is no dict)
        dtype = dtype if "F32" in stored else torch.bfloat16 if "BF16" in stored else torch.float16
    return kind.from_pretrained(folder, torch_dtype=dtype, output_loading_info=True)
