"""How close published int8 files come to what they stand for, when we run them and when ONNX Runtime does.

Such a model amplifies the last bit of a float: one value rounds to the next byte, and soon many others do. So two right
runtimes differ by about the error of quantising. The reference must then share no arithmetic with either, and only a
mean over many inputs, with its standard error, tells them apart.
"""

import copy
import functools
import itertools
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from PIL import Image, ImageDraw, ImageFont
from scipy import signal, stats

import fusewright as fw
from benchmarks import zoo
from benchmarks.harness import beside

SENTENCES = [
    "Bring a warm coat.",
    "The ferry is late.",
    "Who left it open?",
    "Six jars of honey.",
    "Turn left, please.",
    "It rained all night.",
    "She found the key.",
    "What a fine view!",
    "Call me tomorrow.",
    "The bridge is shut.",
    "Nobody knew why.",
    "Is that your dog?",
]
VOICES = ("af_heart", "am_michael", "af_bella", "am_fenrir")
DURATIONS = "/encoder/Round_output_0"  # of each phoneme, in frames
KOKORO_BINS = 11


def runner(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return functools.partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None)


def error(found, exact):
    return np.linalg.norm(found[0] - exact[0]) / np.linalg.norm(exact[0])


# The definitions, in float64. That holds every sum of bytes exactly.


class DynamicQuantizeLinear(OpRun):
    def _run(self, x):
        least, most = min(x.min(), 0), max(x.max(), 0)
        scale = (most - least) / 255
        zero = np.rint(-least / scale)
        return np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8), np.array(scale), np.array(zero, np.uint8)


class ConvInteger(OpRun):
    def _run(self, x, weight, x_zero, weight_zero, *, strides, pads, dilations, group, **_):
        x = np.pad(x.astype(float) - x_zero, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T])
        operands = map(torch.from_numpy, (x, weight.astype(float) - weight_zero))
        return (torch.conv2d(*operands, None, strides, 0, dilations, group).numpy().astype(np.int32),)


class MatMulInteger(OpRun):
    def _run(self, a, b, a_zero, b_zero):
        return (((a.astype(float) - a_zero) @ (b.astype(float) - b_zero)).astype(np.int32),)


def as_defined(file):
    """ONNX's own evaluator. No rounding is defined for an LSTM's input and state, so it has none."""
    exact = copy.deepcopy(file)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in exact.graph.initializer}
    for node in exact.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT:
            node.attribute[0].i = onnx.TensorProto.DOUBLE
        elif node.op_type == "DynamicQuantizeLSTM":
            for name, at in ((node.input[1], 8), (node.input[2], 10)):
                scale, zero = (stored[each].reshape(len(stored[name]), -1, 1) for each in node.input[at : at + 2])
                stored[name] = (stored[name].transpose(0, 2, 1).astype(float) - zero) * scale
            node.op_type, node.domain = "LSTM", ""
            del node.input[8:]

    def widened(arrays):
        return {name: x.astype(float) if x.dtype == np.float32 else x for name, x in arrays.items()}

    del exact.graph.initializer[:]
    exact.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in widened(stored).items())
    evaluator = ReferenceEvaluator(exact, new_ops=[DynamicQuantizeLinear, ConvInteger, MatMulInteger])
    return lambda feed: evaluator.run(None, widened(feed))


# Inputs


def pictures(count=64):
    """Five dark characters on grainy paper."""
    random = np.random.default_rng(0)
    for _ in range(count):
        picture, text = Image.new("L", (160, 64), 230), "".join(random.choice(list("abcdefhkmnprstuvwxy2345678"), 5))
        font = ImageFont.load_default(int(random.integers(32, 46)))
        ImageDraw.Draw(picture).text(tuple(random.integers(2, 14, 2)), text, int(random.integers(100)), font)
        grainy = np.clip(picture + random.normal(0, 8, (1, 1, 64, 160)), 0, 255)
        yield {"input1": np.float32(grainy / 127.5 - 1)}


def voices():
    """Kokoro's own, from the package that goes with its ONNX files. Each has a style for every number of phonemes."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "pack", "--silent", "kokoro-js@1.2.1"], cwd=folder, check=True, capture_output=True)
        with tarfile.open(next(Path(folder).iterdir())) as package:
            files = (package.extractfile(f"package/voices/{name}.bin") for name in VOICES)
            return [np.frombuffer(file.read(), np.float32).reshape(-1, 1, 256) for file in files]


def utterances():
    tokenizer = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "tokenizer.json"))
    tokens = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    for sentence, styles in zip(SENTENCES, itertools.cycle(voices())):
        phonemes = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", sentence], encoding="utf-8")
        ids = [0, *(tokens[each] for each in " ".join(phonemes.split()) + sentence[-1]), 0]
        style = styles[len(ids) - 2].copy()
        yield {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}


# Measures


def with_outputs(model, names):
    model = copy.deepcopy(model)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def lstm_errors(file, feeds):
    """For each feed, the mean over the file's LSTMs. Each runs alone, from a state of zeros, on one input for all."""
    nodes, errors = [copy.deepcopy(node) for node in file.graph.node if node.op_type == "DynamicQuantizeLSTM"], []
    run = runner(with_outputs(file, [node.input[0] for node in nodes]))
    for node, *inputs in zip(nodes, *(run(feed)[-len(nodes) :] for feed in feeds), strict=True):
        node.input[0], node.input[4:7] = "x", [""] * 3
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["steps", *inputs[0].shape[1:]])
        y = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, [None] * 4)
        weights = [tensor for tensor in file.graph.initializer if tensor.name in node.input]
        graph = helper.make_graph([node], "alone", [x], [y], weights)
        alone = helper.make_model(graph, opset_imports=file.opset_import, ir_version=max(4, file.ir_version))
        errors.append(errors_from_definitions(alone, [{"x": x} for x in inputs]))
    return np.mean(errors, 0)


def errors_from_definitions(file, feeds):
    runs, exact = (fw.compile(file).run, runner(file)), [*map(as_defined(file), feeds)]
    return [[*map(error, map(run, feeds), exact)] for run in runs]


def with_durations_given(model):
    """It still predicts them, as its last output."""
    model = with_outputs(model, [DURATIONS])
    for node in model.graph.node:
        node.input[:] = ["durations" if name == DURATIONS else name for name in node.input]
    model.graph.input.append(helper.make_tensor_value_info("durations", onnx.TensorProto.FLOAT, [1, "phonemes"]))
    return model


def with_real_end_bins(model):
    """The first and last bins of a real signal's spectrum are real.

    ONNX Runtime leaves 1e-7 in their imaginary parts, and Kokoro takes the sign of that for a phase of π or −π. A
    reference from ONNX Runtime would then share that noise with one side alone.
    """
    at, stft = next((at, node) for at, node in enumerate(model.graph.node) if node.op_type == "STFT")
    mask = np.ones((KOKORO_BINS, 2), np.float32)
    mask[[0, -1], 1] = 0
    model.graph.initializer.append(numpy_helper.from_array(mask, "mask"))
    spectrum, stft.output[0] = stft.output[0], "unmasked"
    model.graph.node.insert(at + 1, helper.make_node("Mul", ["unmasked", "mask"], [spectrum]))
    return model


def spectral_distance(found, exact):
    """In decibels, down to 60 below the peak. It ignores phase, which differs in speech that sounds the same."""
    found, exact = (abs(signal.stft(each[0].ravel(), nperseg=512)[2]) for each in (found, exact))
    floor = exact.max() / 1000
    return np.mean(abs(20 * np.log10(np.maximum(found, floor) / np.maximum(exact, floor))))


def _row(name, measure, errors, form="{:.3%}"):
    (ours, theirs), doubt = np.mean(errors, 1), stats.sem(np.subtract(*errors))
    return name, measure, *beside(ours, theirs, form), f"{form.format(ours - theirs)} ± {form.format(doubt)}"


def int8_file_errors():
    yield "model", "error of", "ours", "ONNX Runtime's", "difference"
    name, feeds = "ddddocr_int8", [*pictures()]
    file = onnx.load(zoo.path(name))
    yield _row(name, "the result, against the definitions", errors_from_definitions(file, feeds))
    yield _row(name, "its LSTM alone", lstm_errors(file, feeds))

    name, feeds = "kokoro_int8", [*utterances()]
    file, original = (with_real_end_bins(onnx.load(zoo.path(each))) for each in (name, "kokoro"))
    exact = [*map(runner(with_outputs(original, [DURATIONS])), feeds)]
    held = with_durations_given(file)
    timed = [feed | {"durations": results[-1]} for feed, results in zip(feeds, exact, strict=True)]
    found = [[*map(run, timed)] for run in (fw.compile(held).run, runner(held))]
    for label, measure, form in (
        ("the spectrogram, against float32", spectral_distance, "{:.2f} dB"),
        ("the durations, against float32", lambda a, b: error(a[-1:], b[-1:]), "{:.2%}"),
    ):
        yield _row(name, label, [[*map(measure, each, exact)] for each in found], form)
    yield _row(name, "its six LSTMs alone", lstm_errors(file, feeds))
