"""Exported C libraries, against the same models through Python and against ONNX Runtime."""

import functools
import importlib.metadata
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import fusewright as fw
from benchmarks import zoo
from benchmarks.c_libraries import Library, link
from benchmarks.compiler import TOLERANCE, difference
from benchmarks.compiler_peers import onnx_runtime
from benchmarks.harness import Race, duration, main, ratio, threads
from fusewright.compiler.native import building
from fusewright.compiler.passes import PASSES

FRAMES = 3000
ROOT = Path(__file__).resolve().parents[1]

# Each program prints a line at its first result, then its frames' times, and then its peak memory in KB.
IN_C = r"""
#include <stdio.h>
#include <time.h>
#include "gtcrn.h"
static float in[4][GTCRN_INPUT_1_ELEMENTS], out[4][GTCRN_INPUT_1_ELEMENTS];
static char workspace[GTCRN_WORKSPACE_BYTES], line[200];
static double times[FRAMES];
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + 1e-9 * t.tv_nsec; }
int main(void) {
    const void *inputs[] = {in[0], in[1], in[2], in[3]};
    void *outputs[] = {out[0], out[1], out[2], out[3]};
    for (int i = 0; i < GTCRN_INPUT_0_ELEMENTS; i++) in[0][i] = 0.1f;
    if (gtcrn_run(NULL, inputs, outputs, workspace)) return 1;
    puts("first"), fflush(stdout);
    for (int i = 0; i < FRAMES; i++) {
        double start = now();
        gtcrn_run(NULL, inputs, outputs, workspace);
        times[i] = now() - start;
    }
    for (int i = 0; i < FRAMES; i++) printf("%g ", times[i]);
    long peak;
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %ld", &peak)) printf("%ld\n", peak);
}
"""
IN_PYTHON = """
import re, time, numpy as np
feed = {{name: np.full(shape, 0.1 * (name == "mix"), np.float32) for name, shape in {shapes}.items()}}
{start}
call()
print("first", flush=True)
times = []
for _ in range({frames}):
    start = time.perf_counter()
    call()
    times.append(time.perf_counter() - start)
print(*times, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
WITH_CTYPES = """
from benchmarks.c_libraries import Library
call, outputs = Library({folder!r}, "gtcrn").prepared(list(feed.values()))
"""
WITH_ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession({path!r}, options)
call = lambda: session.run(None, feed)
"""


def size(count):
    return f"{count / 1e6:.3g} MB"


def weight_bytes(compiled):
    """In the layouts that the code keeps."""
    graph = functools.reduce(lambda graph, each: each(graph), PASSES, compiled.runner.executable.graph)
    return building.build(graph).weights.nbytes


def exported_models():
    yield "model", "library", "beyond its weights", "a call", "against Python's call", "difference from ONNX Runtime"
    for name in zoo.names("frame", "sequence"):
        if name == "kokoro":  # its lengths depend on its data
            continue
        compiled, feed = fw.compile(zoo.path(name)), zoo.inputs(name)
        with tempfile.TemporaryDirectory() as folder, threads(1):
            stored = compiled.export(folder, name)[1].stat().st_size
            link(folder, name)
            call, outputs = Library(folder, name).prepared([feed[form.name] for form in compiled.inputs])
            assert call() == 0
            error = difference(outputs, onnx_runtime(onnx.load(zoo.path(name)), feed, 1)())
            result = Race({"C": call, "Python": functools.partial(compiled.run, feed)}, lambda a, b: None, seconds=0.6)
        assert error <= TOLERANCE, f"{name} differs by {error:.1e}"
        beyond = f"{(stored - weight_bytes(compiled)) / 1e6:.2f} MB"
        speed = duration(result.seconds()), ratio(result.speedup())
        yield name, size(stored), beyond, *speed, f"{error:.0e}"


def run_program(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        assert process.stdout.readline() == "first\n"
        first = time.perf_counter() - start
        *times, peak = map(float, process.stdout.read().split())
    return 1024 * peak, first, np.median(times), max(times)


def exported_gtcrn():
    yield "GTCRN", "size on disk", "peak memory", "time to the first result", "median frame", "worst frame"
    path, shapes = zoo.path("gtcrn"), zoo.MODELS["gtcrn"].shapes
    runtime = next(
        file for file in importlib.metadata.files("onnxruntime") if file.name.startswith("libonnxruntime.so")
    )

    def in_python(start):
        return sys.executable, "-c", IN_PYTHON.format(shapes=shapes, start=start, frames=FRAMES)

    with tempfile.TemporaryDirectory() as folder:
        _, archive = fw.compile(path).export(folder, "gtcrn")
        link(folder, "gtcrn")
        program = Path(folder, "program")
        build = "cc", "-O2", f"-DFRAMES={FRAMES}", f"-I{folder}", "-xc", "-", "-xnone", archive, "-lm", "-o", program
        subprocess.run(build, input=IN_C, text=True, check=True)
        contenders = {
            "ours, in a C program": ([program], [program]),
            "ours, through `ctypes`": (in_python(WITH_CTYPES.format(folder=folder)), [Path(folder, "gtcrn.so")]),
            "ONNX Runtime, through Python": (
                in_python(WITH_ONNX_RUNTIME.format(path=str(path))),
                [runtime.locate(), path],
            ),
        }
        rounds = [[run_program(command) for command, _ in contenders.values()] for _ in range(5)]
        for (label, (_, files)), runs in zip(contenders.items(), zip(*rounds, strict=True), strict=True):
            peak, *times = map(statistics.median, zip(*runs, strict=True))
            yield label, size(sum(file.stat().st_size for file in files)), size(peak), *map(duration, times)


if __name__ == "__main__":
    main(exported_models, exported_gtcrn)
