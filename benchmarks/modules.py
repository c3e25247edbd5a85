"""`fw.compile` on PyTorch modules, on one thread. Run as `python -m benchmarks.modules [table ...] [--write]`."""

import copy
import functools
import statistics
import time

import torch
from torch import nn

import fusewright as fw
from benchmarks import module_zoo as zoo
from benchmarks.compiler import agree, export
from benchmarks.compiler_peers import onnx_runtime
from benchmarks.harness import Race, duration, main, peak_bytes, ratio

torch.set_num_threads(1)


def race(ours, peers, *inputs):
    calls = {name: functools.partial(model, *inputs) for name, model in {"ours": ours, **peers}.items()}
    return Race(calls, agree, seconds=0.5)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def capture_time(model, *inputs):
    """Up to the first result. It has been compiled once already, so the native code is in the cache."""
    return f"{seconds(lambda: fw.compile(model, inputs)(*inputs)):.1f} s"


def module_steps():
    yield "one step of", "time", "against", "its time", "speed-up", "capture"
    stateless = {
        "GRU(128, 128)": (nn.GRU(128, 128), torch.randn(1, 1, 128)),
        "an embedding, GRU and head": (zoo.Tagger(), torch.randint(1000, (1, 1))),
    }
    for name, (model, x) in stateless.items():
        inputs = x, torch.randn(1, 1, 128)
        from_onnx = fw.compile(export(model.eval(), x=x, state=inputs[1])[0])
        result = race(fw.compile(model, inputs), {"ours from ONNX": from_onnx}, *inputs)
        yield step_row(name, result, capture_time(model, *inputs))

    model, frame = zoo.Denoiser().eval(), torch.randn(1, 40, 1)
    compiled = fw.compile(model, frame)
    for _ in range(3):
        agree(compiled(frame), model(frame))
    result = race(compiled, {"eager": model}, frame)
    yield step_row("a convolution and GRU that keep their state", result, capture_time(model, frame))


def step_row(name, result, capture):
    peer = result.fastest_peer
    return name, duration(result.seconds()), peer, duration(result.seconds(peer)), ratio(result.speedup()), capture


def whole_modules():
    yield "model", "time", "against eager", "against ONNX Runtime", "capture"
    for name, model, x in [
        ("a CRNN, on 32 × 128 pixels", zoo.CRNN(), torch.randn(1, 1, 32, 128)),
        ("a dual-path RNN, on 1 s at 8 kHz", zoo.DualPath(), torch.randn(1, 1, 8000)),
        ("Encodec, on 1 s at 24 kHz", zoo.Encodec(), torch.randn(1, 1, 24000)),
    ]:
        session = onnx_runtime(*export(model.eval(), x=x), 1)
        peers = {
            "eager": model,
            "channels_last": copy.deepcopy(model).to(memory_format=torch.channels_last),
            "ONNX Runtime": lambda _, session=session: session(),
        }
        result = race(fw.compile(model, x), peers, x)
        speedups = min(result.speedup("eager"), result.speedup("channels_last")), result.speedup("ONNX Runtime")
        yield name, duration(result.seconds()), *map(ratio, speedups), capture_time(model, x)


def modules_against_accelerate():
    yield "model", "time", "after `accelerate`", "speed-up"
    for name, model, *inputs in [
        ("a Python loop over 50 steps, compiled at 5", zoo.TimeLoop(), torch.randn(50, 1, 32)),
        ("a GRU that returns a Python list", zoo.GreedyReader(), torch.randn(20, 1, 40)),
        ("an LSTM on packed sequences", zoo.Packed(), torch.randint(1000, (30, 4)), torch.tensor([30, 12, 25, 7])),
        ("a GRU between `stft` and `istft`", zoo.Spectral(), torch.randn(1, 16000)),
        ("a transformer encoder, on 256 tokens", zoo.transformer(), torch.randn(1, 256, 256)),
        ("two wide linear layers, on 128 rows", zoo.perceptron(), torch.randn(128, 1024)),
        ("separable convolutions, on 128 × 128 pixels", zoo.separable_convolutions(), torch.randn(1, 3, 128, 128)),
    ]:
        compiled = fw.compile(model.eval(), inputs[0][:5] if isinstance(model, zoo.TimeLoop) else inputs)
        result = race(compiled, {"peer": fw.accelerate(model)}, *inputs)
        yield name, duration(result.seconds()), duration(result.seconds("peer")), ratio(result.speedup())


def prepare_decoding(lengths):
    compiled = fw.compile(zoo.AttentionDecoder(), torch.randn(1, 10, 128))
    return lambda: [compiled(torch.randn(1, length, 128)).shape for length in lengths]


def speedups_of_first_calls(compiled, model, inputs):
    return [seconds(model, x) / seconds(compiled, x) for x in inputs]


def decoder_at_new_lengths():
    yield "median speed-up over eager", "the least", "rise in memory"
    model, lengths = zoo.AttentionDecoder().eval(), range(11, 311)
    compiled = fw.compile(model, example := torch.randn(1, 10, 128))
    agree(compiled(example), model(example))
    memories = [torch.randn(1, length, 128) for length in lengths]
    speedups = speedups_of_first_calls(compiled, model, memories)
    agree(compiled(memories[-1]), model(memories[-1]))
    rise = f"{peak_bytes(prepare_decoding, lengths) / 1e6:.1f} MB"
    yield ratio(statistics.median(speedups)), ratio(min(speedups)), rise


if __name__ == "__main__":
    main(module_steps, whole_modules, modules_against_accelerate, decoder_at_new_lengths)
