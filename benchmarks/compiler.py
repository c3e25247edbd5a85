"""`fw.compile` against ONNX Runtime, OpenVINO and torch.

Run as `python -m benchmarks.compiler [table ...] [--only TEXT ...] [--write]`. `--only` keeps the models whose names
hold that text.
"""

import argparse
import copy
import functools
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch
from torch import nn

import fusewright as fw
from benchmarks import zoo
from benchmarks.compiler_peers import REST, onnx_runtime, peers
from benchmarks.harness import THREADS, Race, beside, duration, header, main, peak_bytes, ratio, threads
from fusewright.compiler.trees import leaves

# (steps, batch, input, hidden)
SHAPES = [
    (2, 2, 16, 32),
    (1, 1, 128, 128),
    (100, 1, 64, 128),
    (160, 1, 40, 256),
    (75, 1, 512, 512),
    (100, 4, 128, 256),
    (100, 8, 128, 256),
    (100, 32, 128, 256),
]
LAYERS = [(kind, shape, {}) for kind in (nn.LSTM, nn.GRU) for shape in SHAPES] + [
    (nn.LSTM, (160, 1, 40, 256), {"num_layers": 3}),
    (nn.LSTM, (100, 8, 128, 256), {"bidirectional": True}),
    (nn.LSTM, (100, 1, 128, 512), {"proj_size": 128}),
]
PEERS = ("ONNX Runtime", "OpenVINO")
TOLERANCE = 1e-4
# The input that holds a model's length, and its shape at a length.
LENGTHS = {"silero_v6": ("input", lambda n: [n, 576]), "ddddocr": ("input1", lambda n: [1, 1, 64, 32 + n])}
# A phase that flips between π and −π, so that ONNX Runtime differs even from itself. Both sides get the same.
UNSTABLE = {"kokoro": "/decoder/decoder/generator/Concat_3_output_0"}
ONLY = []

warnings.simplefilter("ignore")  # the exporter that keeps the steps dynamic is deprecated
torch.set_grad_enabled(False)


def chosen(names):
    return [name for name in names if not ONLY or any(text in name for text in ONLY)]


def difference(ours, theirs):
    """The largest of any result, over its largest value where that is above 1."""
    theirs = theirs.to_tuple() if hasattr(theirs, "to_tuple") else theirs
    pairs = [(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(leaves(ours), leaves(theirs), strict=True)]
    return np.max([abs(a - b).max() / max(1, abs(b).max()) if a.shape == b.shape else np.inf for a, b in pairs])


def agree(ours, theirs, tolerance=TOLERANCE):
    assert difference(ours, theirs) <= tolerance, f"the results differ by {difference(ours, theirs):.1e}"


def race(calls, count, agree=agree):
    with threads(count):
        return Race(calls, agree, seconds=0.6, rest=REST * (count > 1))


# Real models


def with_value_given(model, feed, name):
    """The model with one of its values as an input, and the feed with ONNX Runtime's result for it."""
    model.graph.output.add(name=name)
    value = onnx_runtime(model, feed, 1)()[-1]
    model.graph.output.pop()
    model.graph.node.remove(next(node for node in model.graph.node if name in node.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, value.shape))
    return model, feed | {name: value}


def difference_from_onnx_runtime(name, compiled, count):
    model, feed = onnx.load(zoo.path(name)), zoo.inputs(name)
    if name in UNSTABLE:
        model, feed = with_value_given(model, feed, UNSTABLE[name])
        compiled = fw.compile(model)
    with threads(count):
        return difference(compiled.run(feed), onnx_runtime(model, feed, 1)())


def against_the_fastest(result):
    return duration(result.seconds()), f"{ratio(result.speedup())} {result.fastest_peer}"


def means(rows):
    """For each thread count, over rows of speed-ups."""
    return [ratio(statistics.geometric_mean(column)) for column in zip(*rows, strict=True)]


def real_models():
    """The results are judged at the end, so that one wrong model doesn't hide the other rows."""
    yield "model", "ours", *PEERS, "speed-up", "ours, 2 threads", "speed-up", "difference"
    errors = {}
    for kind in ("frame", "sequence"):
        speedups = []
        for name in chosen(zoo.names(kind)):
            compiled, model, feed = fw.compile(zoo.path(name)), onnx.load(zoo.path(name)), zoo.inputs(name)
            ours = {"ours": functools.partial(compiled.run, feed)}
            one, two = (race(ours | peers(model, feed, count), count, lambda ours, theirs: None) for count in THREADS)
            speedups.append((one.speedup(), two.speedup()))
            times = [duration(one.seconds(peer)) if peer in one.turns else "refused" for peer in ("ours", *PEERS)]
            errors[name] = max(difference_from_onnx_runtime(name, compiled, count) for count in THREADS)
            yield name, *times, ratio(one.speedup()), *against_the_fastest(two), f"{errors[name]:.0e}"
        if speedups:
            one, two = means(speedups)
            yield f"`{kind}` models, geometric mean", "", "", "", one, "", two, ""
    assert all(error <= TOLERANCE for error in errors.values()), f"the results differ: {errors}"


def float16_models():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    yield "model", "ours", "against our float32", "against ONNX Runtime", "our error", "ONNX Runtime's"
    for name in chosen(["gtcrn", "dtln_2", "silero_v6"]):
        path, feed = zoo.path(name), zoo.inputs(name)
        half = convert_float_to_float16(onnx.load(path), keep_io_types=True)
        calls = {
            "ours": functools.partial(fw.compile(half).run, feed),
            "float32": functools.partial(fw.compile(path).run, feed),
            "peer": onnx_runtime(half, feed, 1),
        }
        result = race(calls, 1, functools.partial(agree, tolerance=0.05))
        errors = beside(*(difference(calls[label](), calls["float32"]()) for label in ("ours", "peer")), "{:.0e}")
        yield name, duration(result.seconds()), ratio(result.speedup("float32")), ratio(result.speedup("peer")), *errors


def seconds_to_first_result(name, cache):
    os.environ["FUSEWRIGHT_CACHE_DIR"] = cache
    path, feed = zoo.path(name), zoo.inputs(name)
    start = time.perf_counter()
    fw.compile(path).run(feed)
    return time.perf_counter() - start


def compile_times():
    yield "model", "cold cache", "warm cache"
    for name in chosen(["gtcrn", "dtln_1", "silero", "ddddocr", "kokoro"]):
        fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, **fresh) as pool:
            times = [pool.submit(seconds_to_first_result, name, cache).result() for _ in range(2)]
        yield name, *(f"{seconds:.2f} s" for seconds in times)


def call_at_length(name):
    """A function of the length, after one short call."""
    (key, shape), feed, compiled = LENGTHS[name], zoo.inputs(name), fw.compile(zoo.path(name))

    def prepared(length):
        return functools.partial(compiled.run, feed | {key: np.full(shape(length), 0.1, np.float32)})

    prepared(1)()
    return prepared


def prepare_lengths(name, lengths):
    prepared = call_at_length(name)

    def sweep():
        for length in lengths:
            prepared(length)()

    return sweep


def new_lengths():
    def seconds(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    yield "model", "a first call's time over a repeated one's", "400 lengths, beyond the longest alone"
    for name in chosen(LENGTHS):
        prepared, lengths = call_at_length(name), np.random.default_rng(0).permutation(np.arange(2, 402)).tolist()
        with threads(1):
            turns = [[seconds(call) for _ in range(4)] for call in map(prepared, lengths[:40])]
        slowdown = statistics.median(first / statistics.median(later) for first, *later in turns)
        growth = peak_bytes(prepare_lengths, name, lengths) - peak_bytes(prepare_lengths, name, [max(lengths)])
        yield name, f"{slowdown:.2f}×", f"{max(growth, 0) / 1e6:.1f} MB"


# Bare layers


def name_of(kind, shape, options):
    return f"{kind.__name__} {shape}" + "".join(f", `{key}={value}`" for key, value in options.items())


def make(kind, shape, options):
    return kind(*shape[2:], **options).eval(), torch.randn(shape[:3])


def export(layer, **inputs):
    file = io.BytesIO()
    torch.onnx.export(layer, tuple(inputs.values()), file, dynamo=False, input_names=[*inputs], opset_version=17)
    return onnx.load_from_string(file.getvalue()), {name: tensor.numpy() for name, tensor in inputs.items()}


def error_of(call, layer, *inputs):
    """The largest difference of any result from torch's in float64."""
    exact = copy.deepcopy(layer).double()(*(tensor.double() for tensor in inputs))
    return difference(call(), exact)


def layer_row(name, layer, through_run=False, **inputs):
    eager = functools.partial(layer, *inputs.values())
    exported = None if layer.proj_size else export(layer, **inputs)  # torch can't export a projection
    if through_run:
        ours = functools.partial(fw.compile(exported[0]).run, exported[1])
    else:
        ours = functools.partial(fw.compile(layer), *inputs.values())
    calls = {"ours": ours, "torch": eager}
    races = [race(calls | (peers(*exported, count) if exported else {}), count) for count in THREADS]
    errors = beside(*(error_of(call, layer, *inputs.values()) for call in (ours, eager)), "{:.1e}")
    cells = [cell for result in races for cell in against_the_fastest(result)]
    return [result.speedup() for result in races], (name, *cells, *errors)


def compiled_layers():
    yield *header("model"), "our error", "torch's error"
    speedups, by_name = [], {name_of(*entry): entry for entry in LAYERS}
    for name in chosen(by_name):
        layer, x = make(*by_name[name])
        speedup, row = layer_row(name, layer, x=x)
        speedups.append(speedup)
        yield row
    if speedups:
        one, two = means(speedups)
        yield "geometric mean", "", one, "", two, "", ""
    for name in chosen(["one step of GRU(42, 96), from ONNX through `run`"]):
        layer, x = make(nn.GRU, (1, 1, 42, 96), {})
        yield layer_row(name, layer, through_run=True, x=x, h=torch.randn(1, 1, 96))[1]


def compiled_half_size_weights():
    yield "layer", "weights", "error", *(f"against float32, {count} thread{'s' * (count > 1)}" for count in THREADS)
    for kind in (nn.LSTM, nn.GRU):
        layer, x = make(kind, (75, 1, 512, 512), {})
        for storage in (torch.float16, torch.bfloat16):
            calls = {dtype: functools.partial(fw.compile(layer, weights=dtype), x) for dtype in (storage, None)}
            calls = {str(dtype): call for dtype, call in calls.items()}
            error = error_of(calls[str(storage)], layer, x)
            close = functools.partial(agree, tolerance=4 * torch.finfo(storage).eps)
            speedups = [ratio(race(calls, count, close).speedup()) for count in THREADS]
            yield kind.__name__, str(storage).removeprefix("torch."), f"{error:.1e}", *speedups


def compiled_top_k():
    yield "rows, length", "k", "time", "speed-up", "in rising order", "in falling order"
    for rows, length, k in [(1, 50_000, k) for k in (1, 10, 1000, 50_000)] + [
        (200, 100, 3),
        (200, 100, 32),
        (2000, 8, 2),
    ]:
        model = onnx.parser.parse_model(
            f"""<ir_version: 8, opset_import: ["": 17]>
            ranking (float[{rows}, {length}] x) => (float[{rows}, {k}] y, int64[{rows}, {k}] places)
            <int64[1] k = {{{k}}}> {{ y, places = TopK(x, k) }}"""
        )
        same = functools.partial(agree, tolerance=0)
        compiled, noise = fw.compile(model), torch.randn(rows, length).numpy()
        races = [
            race({"ours": functools.partial(compiled.run, {"x": x}), "peer": onnx_runtime(model, {"x": x}, 1)}, 1, same)
            for x in (noise, np.sort(noise), -np.sort(noise))
        ]
        yield f"{rows}, {length}", str(k), duration(races[0].seconds()), *(ratio(each.speedup()) for each in races)


def prepare_long_call(kind, steps):
    layer, x = make(kind, (steps, 8, 128, 256), {})
    compiled = fw.compile(layer)
    compiled(x[:2])
    return functools.partial(compiled, x)


def compiled_working_memory():
    lengths = (1_000, 10_000)
    yield "layer", *(f"{steps:,} steps" for steps in lengths)
    for kind in (nn.LSTM, nn.GRU):
        beyond = [peak_bytes(prepare_long_call, kind, steps) - steps * 8 * 256 * 4 for steps in lengths]
        yield kind.__name__, *(f"{max(size, 0) / 2**20:.1f} MiB" for size in beyond)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--only", nargs="+", default=[])
    options, sys.argv[1:] = parser.parse_known_args()
    if options.only and "--write" in sys.argv:
        parser.error("--write needs whole tables, so it can't go with --only")
    ONLY += options.only
    main(
        real_models,
        float16_models,
        compile_times,
        new_lengths,
        compiled_layers,
        compiled_half_size_weights,
        compiled_top_k,
        compiled_working_memory,
    )
