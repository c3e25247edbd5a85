"""`fw.scan` against Python loops, and against the tuned layers."""

import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import fusewright as fw
from benchmarks.compiler_peers import REST, onnx_runtime
from benchmarks.harness import THREADS, Race, duration, header, main, peak_bytes, ratio, threads
from benchmarks.outside import SHARED
from examples.write_a_cell import SLSTM, LayerNormLSTM, LightGRU, ResettingLSTM

CELLS = {"layer-norm LSTM": LayerNormLSTM, "light GRU": LightGRU, "sLSTM": SLSTM, "LSTM with resets": ResettingLSTM}
SHAPES = [(200, 1, 64, 128), (100, 32, 32, 64), (100, 32, 128, 256)]


def loop(cell, inputs, state):
    outputs = []
    for x in zip(*map(Tensor.unbind, inputs), strict=True) if isinstance(inputs, tuple) else inputs.unbind():
        output, state = cell(x, state)
        outputs.append(output)
    return torch.stack(outputs), state


def scripted(cell):
    """With the loop inside the script too."""
    states = f"Tuple[{', '.join(['Tensor'] * cell.states)}]"
    inputs, sequence, step = ("Tensor", "inputs", "xs[t]")
    if isinstance(cell, ResettingLSTM):
        inputs, sequence, step = ("Tuple[Tensor, Tensor]", "inputs[0]", "(xs[t], inputs[1][t])")

    class Holder(nn.Module):  # a scripted class can define a method only once
        def __init__(self):
            super().__init__()
            self.cell = cell

    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(Holder())
        module.define(
            f"def run(self, inputs: {inputs}, state: {states}):\n"
            f"    xs, outputs = {sequence}.unbind(0), []\n"
            "    for t in range(len(xs)):\n"
            f"        output, state = self.cell({step}, state)\n"
            "        outputs.append(output)\n"
            "    return torch.stack(outputs), state\n"
        )
    return module.run


def agree(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()


def training_step(cell, steps, batch, inputs, hidden):
    """`step(run)` gives the gradients of the input and of every weight."""
    x, pull = torch.randn(steps, batch, inputs, requires_grad=True), torch.randn(steps, batch, hidden)
    sequences = (x, torch.rand(steps, batch) < 0.02) if isinstance(cell, ResettingLSTM) else x
    state = tuple(torch.zeros(batch, hidden, requires_grad=True) for _ in range(cell.states))
    wanted = [x, *cell.parameters()]
    return lambda run: torch.autograd.grad(run(sequences, state)[0], wanted, pull)


def contenders(kind, shape):
    torch.compiler.reset()
    cell = kind(*shape[2:])
    for norm in cell.modules():
        if isinstance(norm, nn.LayerNorm):  # at a gain of 1 the LSTM is chaotic, and no two roundings of it agree
            nn.init.constant_(norm.weight, 0.3)
    step = training_step(cell, *shape)
    runs = {
        "ours": functools.partial(fw.scan, cell),
        "eager": functools.partial(loop, cell),
        "TorchScript": scripted(cell),
        "torch.compile": functools.partial(loop, torch.compile(cell, dynamic=False)),
    }
    for run in (*runs.values(), *[runs["TorchScript"]] * 2):  # TorchScript profiles its first calls
        training_step(cell, 3, *shape[1:])(run)
    return {name: functools.partial(step, run) for name, run in runs.items()}


def scan_training():
    yield header("cell", "steps, batch, input, hidden")
    for shape in SHAPES:
        for name, kind in CELLS.items():
            columns = []
            for count in THREADS:
                with threads(count):
                    race = Race(contenders(kind, shape), agree, seconds=0.5, least_rounds=5)
                columns += duration(race.seconds()), f"{ratio(race.speedup())} {race.fastest_peer}"
            yield name, ", ".join(map(str, shape)), *columns


def layer_and_cell(name, steps, batch, inputs, hidden):
    layer, cell = getattr(fw, name)(inputs, hidden), getattr(nn, f"{name}Cell")(inputs, hidden)
    cell.load_state_dict({key.removesuffix("_l0"): weight for key, weight in layer.state_dict().items()})
    x, pull = torch.randn(steps, batch, inputs, requires_grad=True), torch.randn(steps, batch, hidden)
    return {
        "ours": lambda: torch.autograd.grad(fw.scan(cell, x, None)[0], [x, *cell.parameters()], pull),
        "layer": lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], pull),
    }


def scan_against_layers():
    yield header("cell", "steps, batch, input, hidden")
    for shape in SHAPES:
        for name in ("LSTM", "GRU"):
            columns = []
            for count in THREADS:
                with threads(count):
                    race = Race(layer_and_cell(name, *shape), agree, seconds=0.5)
                columns += duration(race.seconds()), ratio(race.speedup())
            yield name, ", ".join(map(str, shape)), *columns


def keras_models():
    yield header("model", "input")
    speedups = {count: [] for count in THREADS}
    folder = SHARED / "models" / "keras"
    if not (paths := sorted(folder.glob("*.onnx"))):
        raise FileNotFoundError(
            f"convert Keras models with tf2onnx, and save each in {folder}, beside an .npz of its `x`"
        )
    for path in paths:
        compiled, x, columns = fw.compile(path), np.load(path.with_suffix(".npz"))["x"], []
        feed = {compiled.inputs[0].name: x}
        for count in THREADS:
            with threads(count):
                peer = onnx_runtime(onnx.load(path), feed, count)
                calls = {"ours": functools.partial(compiled.run, feed), "ONNX Runtime": peer}
                close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
                race = Race(calls, close, seconds=0.4, rest=REST * (count > 1))
            speedups[count].append(race.speedup())
            columns += duration(race.seconds()), ratio(race.speedup())
        yield path.stem, ", ".join(map(str, x.shape)), *columns
    means = (ratio(statistics.geometric_mean(speedups[count])) for count in THREADS)
    yield "geometric mean", "", *(text for mean in means for text in ("", mean))


def warmed_up(name, is_ours):
    cell = CELLS[name](128, 256)
    run = functools.partial(fw.scan if is_ours else loop, cell)
    training_step(cell, 2, 2, 128, 256)(run)
    return functools.partial(training_step(cell, 100, 32, 128, 256), run)


def scan_memory():
    yield "cell", "ours", "the loop", "the loop's over ours"
    for name in CELLS:
        ours, theirs = (peak_bytes(warmed_up, name, is_ours) for is_ours in (True, False))
        yield name, f"{ours / 1e6:.1f} MB", f"{theirs / 1e6:.1f} MB", ratio(theirs / ours)


def seconds_to_first_gradient(name, cache):
    os.environ["FUSEWRIGHT_CACHE_DIR"] = cache
    start = time.process_time()
    warmed_up(name, is_ours=True)
    return time.process_time() - start


def scan_compile_times():
    yield "cell", "cold cache", "warm cache"
    for name in ("layer-norm LSTM", "sLSTM"):  # the two with the most code
        fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, **fresh) as pool:
            times = [pool.submit(seconds_to_first_gradient, name, cache).result() for _ in range(2)]
        yield name, *(f"{seconds:.1f} s" for seconds in times)


if __name__ == "__main__":
    main(scan_training, scan_against_layers, keras_models, scan_memory, scan_compile_times)
