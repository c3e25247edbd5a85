"""What a new process pays: the import, and each operator's first call with a cold and with a warm kernel cache."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import duration, main

_PROGRAM = """
import time, torch
{setup}
start = time.perf_counter()
{timed}
print(time.perf_counter() - start)
"""
_CLOUDS = "x, y = torch.randn(2, 8, 2048, 3).unbind(); x.requires_grad_()"
_SEQUENCE = "layer, x = fw.{}(64, 128), torch.randn(100, 8, 64)"
_LAYER_CALLS = {"forward": "with torch.no_grad(): layer(x)", "forward and backward": "layer(x)[0].sum().backward()"}

# For each operator: its inputs, and calls on them.
FIRST_CALLS = {
    "chamfer": (_CLOUDS, {"forward and backward": "fw.chamfer_distance(x, y).backward()"}),
    "knn": (_CLOUDS, {"forward": "fw.knn(x, y, 8)"}),
    "weight_norm, dim 0": (
        "v, g = torch.randn(256, 256, 3, requires_grad=True), torch.rand(256, 1, 1)",
        {"forward and backward": "fw.weight_norm(v, g).sum().backward()"},
    ),
    "weight_norm, dim 2": (
        "v, g = torch.randn(256, 256, 3, requires_grad=True), torch.rand(1, 1, 3)",
        {"forward and backward": "fw.weight_norm(v, g, 2).sum().backward()"},
    ),
    "LSTM": (_SEQUENCE.format("LSTM"), _LAYER_CALLS),
    "GRU": (_SEQUENCE.format("GRU"), _LAYER_CALLS),
}


def seconds_in_a_new_process(setup, timed, cache):
    command = [sys.executable, "-c", _PROGRAM.format(setup=setup, timed=timed)]
    environment = os.environ | {"FUSEWRIGHT_CACHE_DIR": cache}
    return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def import_time():
    yield "after `import torch`", "time"
    with tempfile.TemporaryDirectory() as cache:
        seconds = statistics.median(seconds_in_a_new_process("", "import fusewright", cache) for _ in range(5))
    yield "`import fusewright`", duration(seconds)


def first_calls():
    yield "operator", "passes", "cold cache", "warm cache"
    for operator, (inputs, calls) in FIRST_CALLS.items():
        for passes, call in calls.items():
            with tempfile.TemporaryDirectory() as cache:
                setup = f"import fusewright as fw; {inputs}"
                cold, warm = (seconds_in_a_new_process(setup, call, cache) for _ in range(2))
            yield operator, passes, duration(cold), duration(warm)


if __name__ == "__main__":
    main(import_time, first_calls)
