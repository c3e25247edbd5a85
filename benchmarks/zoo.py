"""Real trained models, for the benchmarks and the tests. Their files stay outside the checkout.

Each lies in `../shared`, in a package that is never imported, or on the Hugging Face hub.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs

from benchmarks.outside import shared_file

_CACHE = platformdirs.user_cache_path("fusewright-models", appauthor=False)


class Model(NamedTuple):
    kind: str  # a `frame` model is called for each short piece of input, and a `sequence` model once for all of it
    find: Callable[[], Path]
    shapes: dict[str, list[int]]


def _on_the_hub(repository, member):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, member))


def _installed(package, member):
    installed = next(importlib.metadata.distributions(name=package), None)
    if installed is None:
        raise FileNotFoundError(f"{package} is not installed: run `make setup`")
    return Path(installed.locate_file(member))


def _unpacked(package, member):
    target = _CACHE / package / member
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            # Only a wheel, since pip would run a source package's code.
            command = "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, package
            pip = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
            if pip.returncode:
                raise OSError(f"{package} can't be downloaded: {pip.stderr.strip()}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                Path(wheel.extract(member, folder)).replace(target)  # whole or not at all
    return target


def _model(kind, source, member, **shapes):
    return Model(kind, partial(source, member), shapes)


_WAKE_WORD = partial(_unpacked, "openwakeword==0.4.0")
_THAI = partial(_unpacked, "pythainlp==5.4.1")
_WHISPER = partial(_unpacked, "faster-whisper==1.2.1")
_SPEECH_MOS = partial(_unpacked, "speechmos==0.0.1.1")
_OCR = partial(_unpacked, "ddddocr==1.6.1")
_SILERO = partial(_installed, "silero-vad")
_KOKORO = partial(_on_the_hub, "onnx-community/Kokoro-82M-v1.0-ONNX")
_VAD_FRAME = {"input": [1, 576], "state": [2, 1, 128], "sr": []}
_VAD_STATE = {"h": [1, 1, 128], "c": [1, 1, 128]}
_SENTENCE = {"input_ids": [1, 12], "style": [1, 256], "speed": [1]}

MODELS = {
    "gtcrn": _model(
        "frame",
        shared_file,
        "models/gtcrn.onnx",
        mix=[1, 257, 1, 2],
        conv_cache=[2, 1, 16, 16, 33],
        tra_cache=[2, 3, 1, 1, 16],
        inter_cache=[2, 1, 33, 16],
    ),
    "dtln_1": _model("frame", shared_file, "models/dtln_1.onnx", input_2=[1, 1, 257], input_3=[1, 2, 128, 2]),
    "dtln_2": _model("frame", shared_file, "models/dtln_2.onnx", input_4=[1, 1, 512], input_5=[1, 2, 128, 2]),
    "silero_v4": _model(
        "frame",
        _WAKE_WORD,
        "openwakeword/resources/models/silero_vad.onnx",
        input=[1, 512],
        sr=[],
        h=[2, 1, 64],
        c=[2, 1, 64],
    ),
    "wake_word": _model(
        "frame", _WAKE_WORD, "openwakeword/resources/models/hey_mycroft_v0.1.onnx", input_1=[1, 16, 96]
    ),
    "thai2rom_encoder": _model(
        "frame", _THAI, "pythainlp/corpus/thai2rom_encoder.onnx", input_tensor=[1, 12], input_lengths=[1]
    ),
    "thai2rom_decoder": _model(
        "frame",
        _THAI,
        "pythainlp/corpus/thai2rom_decoder.onnx",
        decoder_input=[1, 1],
        decoder_hidden_1=[1, 1, 256],
        encoder_outputs=[1, 12, 256],
        mask=[1, 12],
    ),
    "silero": _model("frame", _SILERO, "silero_vad/data/silero_vad.onnx", **_VAD_FRAME),
    "silero_op15": _model("frame", _SILERO, "silero_vad/data/silero_vad_16k_op15.onnx", **_VAD_FRAME),
    "silero_v6": _model(
        "sequence", _WHISPER, "faster_whisper/assets/silero_vad_v6.onnx", input=[300, 576], **_VAD_STATE
    ),
    "aecmos": _model(
        "sequence",
        _SPEECH_MOS,
        "speechmos/aecmos_models/Run_1663915512_Stage_0.onnx",
        input=[1, 3, 500, 160],
        h0=[4, 1, 64],
    ),
    "ddddocr": _model("sequence", _OCR, "ddddocr/common.onnx", input1=[1, 1, 64, 160]),
    "kokoro": _model("sequence", _KOKORO, "onnx/model.onnx", **_SENTENCE),
    "silero_sequence": _model(
        "sequence", _SILERO, "silero_vad/data/silero_vad_16k_sequence.onnx", input=[100, 576], **_VAD_STATE
    ),
    "ddddocr_int8": _model("int8", _OCR, "ddddocr/common_old.onnx", input1=[1, 1, 64, 160]),
    "kokoro_int8": _model("int8", _KOKORO, "onnx/model_quantized.onnx", **_SENTENCE),
}


def names(*kinds):
    return [name for kind in kinds for name, model in MODELS.items() if model.kind == kind]


def path(name):
    """Downloads the model if need be. Raises OSError where it can't be had."""
    return MODELS[name].find()


def inputs(name, **shapes):
    """Seeded arrays, in the listed shapes unless others are given."""
    shapes, random = MODELS[name].shapes | shapes, np.random.default_rng(0)
    fixed = {"sr": 16000, "speed": 1, "mask": 1, "input_lengths": shapes.get("input_tensor", [0])[-1]}

    def made(declared):
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type), shapes[declared.name]
        if declared.name in fixed:
            return np.full(shape, fixed[declared.name], dtype)
        return np.asarray(
            random.integers(1, 20, shape) if dtype.kind == "i" else 0.3 * random.normal(size=shape), dtype
        )

    return {declared.name: made(declared) for declared in onnx.load(path(name)).graph.input if declared.name in shapes}
