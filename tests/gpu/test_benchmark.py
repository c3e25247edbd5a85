"""The GPU benchmark, which CI can't run for real."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import gpu as benchmark

# It hides the other packages, runs the script, and makes a call of each family as far as its launch.
BARE_MACHINE = """
import runpy, sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
absent = {"llvmlite", "numba", "numpy", "platformdirs", "rich", "scipy", "typer"}
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)

script = runpy.run_module("benchmarks.gpu", run_name="__main__")

import torch
from fusewright.core.gpu import emulated

x = torch.ones(1, 1, requires_grad=True)
with emulated(lambda kernel, *_: print(kernel.function.__name__)):
    script["chamfer_distance"](*script["weight_norms"]([x, x], [x, x], [0, 0])).backward()
"""


def test_it_needs_only_torch_and_triton_and_says_when_there_is_no_gpu():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command, root = [sys.executable, "-c", BARE_MACHINE], Path(benchmark.__file__).parents[1]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert result.returncode == 0, result.stderr
    assert "needs a CUDA or ROCm device" in result.stdout
    assert result.stdout.split()[-2:] == ["_gather", "normalise"]


def test_every_table_on_small_sizes(simulator, monkeypatch, capsys):
    small = {
        "DEVICE": "cpu",
        "QUEUED": 1,
        "RACE": {"seconds": 0, "least_rounds": 1},
        "BATCHES": [(2, 40)],
        "LARGE": [20, 40],
        "WEIGHTS": [(tuple(min(size, 4) for size in shape), *rest) for shape, *rest in benchmark.WEIGHTS],
        "MODEL": [(3, 2, 5), (2, 2, 3)],
    }
    for name, value in small.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A simulated GPU")
    monkeypatch.setattr(sys, "argv", ["gpu"])
    benchmark.run()
    rows = [line for line in capsys.readouterr().out.splitlines() if line[2:3].isdigit()]
    assert len(rows) == 1 + 2 * len(benchmark.CLOUDS) + len(benchmark.WEIGHTS) + 1
    assert {name for name, _ in simulator.launches} == {"_pack", "_search", "_gather", "normalise"}
