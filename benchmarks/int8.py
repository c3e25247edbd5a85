"""Weights in 8 bits, against ONNX Runtime's `quantize_dynamic` and our own float32."""

import functools
import itertools
import logging
import statistics
import tempfile
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import fusewright as fw
from benchmarks import speaker, zoo
from benchmarks.compiler import agree, export, make
from benchmarks.compiler_peers import onnx_runtime
from benchmarks.harness import THREADS, Race, beside, duration, header, main, ratio, threads
from benchmarks.int8_errors import error, int8_file_errors, runner
from fusewright.compiler.executable import Executable
from fusewright.compiler.frontends.onnx import translate
from fusewright.compiler.native import building
from fusewright.compiler.passes import PASSES

SHAPES = [(160, 1, 40, 256), (75, 1, 512, 512), (50, 1, 1024, 1024), (100, 32, 128, 256)]
REST = 0.12  # ONNX Runtime's idle threads spin for longer where `pause` is slow, as on Zen 3

roughly_agree = functools.partial(agree, tolerance=0.05)
logging.disable(logging.WARNING)  # the quantiser's advice


def race(calls, count, agree=roughly_agree):
    with threads(count):
        return Race(calls, agree, seconds=0.6, least_rounds=15, rest=REST * (count > 1))


def most_accurate_file(model, feed):
    exact, files = runner(model)(feed), []
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float32.onnx"))
        for kind, reduce_range in itertools.product((QuantType.QInt8, QuantType.QUInt8), (False, True)):
            path = Path(folder, "int8.onnx")
            quantize_dynamic(source, path, per_channel=True, reduce_range=reduce_range, weight_type=kind)
            files.append(onnx.load(path))
    return min(files, key=lambda file: round(error(runner(file)(feed), exact), 5))


def int8_lstm():
    yield *header("steps, batch, input, hidden", "from"), "our error", "ONNX Runtime's"
    speedups = {count: [] for count in THREADS}
    for shape in SHAPES:
        layer, x = make(nn.LSTM, shape, {})
        model, feed = export(layer, x=x)
        file, exact = most_accurate_file(model, feed), [layer(x)[0].numpy()]
        sources = {"our option": fw.compile(model, weights=torch.int8), "its file": fw.compile(file)}
        calls = {source: functools.partial(compiled.run, feed) for source, compiled in sources.items()}
        peers = {count: onnx_runtime(file, feed, count) for count in THREADS}
        theirs = error(runner(file)(feed), exact)
        for source, ours in calls.items():
            row = [", ".join(map(str, shape)), source]
            for count, peer in peers.items():
                result = race({"ours": ours, "peer": peer}, count)
                speedups[count].append(result.speedup())
                row += duration(result.seconds()), ratio(result.speedup())
            yield *row, *beside(error(ours(), exact), theirs, "{:.2%}")
    means = (ratio(statistics.geometric_mean(speedups[count])) for count in THREADS)
    yield "geometric mean", "", *(text for mean in means for text in ("", mean)), "", ""


def weight_bytes(model, storage):
    """All the constants that the machine code reads, with their scales and padding."""
    graph = functools.reduce(
        lambda graph, each: each(graph), PASSES, Executable(translate(model), storage=storage).graph
    )
    return building.build(graph).weights.nbytes


def int8_against_float32():
    yield *header("layer"), "error", "weights' memory"
    layers = {f"GRU {shape}": make(nn.GRU, shape, {}) for shape in SHAPES[:3]}
    layers |= {f"LSTM {shape}": make(nn.LSTM, shape, {}) for shape in SHAPES[::3]}
    layers |= {f"Linear(1024, 1024), batch {n}": (nn.Linear(1024, 1024), torch.randn(n, 1024)) for n in (1, 128)}
    for name, (layer, x) in layers.items():
        (model, feed), row = export(layer, x=x), [name]
        calls = {dtype: functools.partial(fw.compile(model, weights=dtype).run, feed) for dtype in (torch.int8, None)}
        for count in THREADS:
            result = race({str(dtype): call for dtype, call in calls.items()}, count)
            row += duration(result.seconds()), ratio(result.speedup())
        share = weight_bytes(model, torch.int8) / weight_bytes(model, None)
        yield *row, f"{error(*(call() for call in calls.values())):.2%}", f"{share:.1%}"


def int8_speaker_encoder():
    yield "cosine to float32's embeddings", "mean", "least"
    encoder, spectra = speaker.Encoder(), speaker.spectra()
    model, feed = export(encoder, x=spectra)
    file, exact = most_accurate_file(model, feed), encoder(spectra).numpy()
    for name, (embeddings,) in {
        "`weights=torch.int8`": fw.compile(model, weights=torch.int8).run(feed),
        "ONNX Runtime's file, run by us": fw.compile(file).run(feed),
        "ONNX Runtime's file, run by it": runner(file)(feed),
    }.items():
        cosines = (embeddings * exact).sum(1)
        yield name, f"{cosines.mean():.4f}", f"{cosines.min():.4f}"


def int8_files():
    """Kokoro predicts its own length, so two runtimes don't do the same work on it."""
    yield header("model")
    row, file, feed = ["ddddocr_int8"], onnx.load(zoo.path("ddddocr_int8")), zoo.inputs("ddddocr_int8")
    ours = functools.partial(fw.compile(file).run, feed)
    for count in THREADS:
        result = race({"ours": ours, "peer": onnx_runtime(file, feed, count)}, count)
        row += duration(result.seconds()), ratio(result.speedup())
    yield row


if __name__ == "__main__":
    main(int8_lstm, int8_against_float32, int8_speaker_encoder, int8_files, int8_file_errors)
