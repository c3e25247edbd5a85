"""Writing safetensors files a block at a time. The library's own writer needs all of a file's tensors in memory."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fusewright.conversion.streaming import as_bytes, blocks_of

_LARGEST_SHARD = 5 * 10**9  # bytes
_ALIGNMENT = 8
_CODES = {
    torch.float16: "F16",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.complex64: "C64",
}


def write_shards(state: dict[str, Tensor], folder: Path, stem: str) -> None:
    """One file, or several and their index, by the names that `from_pretrained` looks for."""
    from huggingface_hub import split_torch_state_dict_into_shards

    pattern = stem + "{suffix}.safetensors"
    split = split_torch_state_dict_into_shards(state, filename_pattern=pattern, max_shard_size=_LARGEST_SHARD)
    for name, keys in split.filename_to_tensors.items():
        _write({key: state[key] for key in keys}, folder / name)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write(tensors: Mapping[str, Tensor], path: Path) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.writelines(as_bytes(tensor[index].clone()) for index in blocks_of(tensor))
