"""Sweeps across the sizes at which kernels change strategy, against stock torch, and on a crowded machine."""

import contextlib
import subprocess
import sys
from functools import partial

import torch

import fusewright as fw
from benchmarks import recurrent, reparam
from benchmarks.harness import THREADS, Race, freed_memory_kept, main, ratio, threads

# (clouds, queries, targets, coordinates, k), where k of None is Chamfer's two directions.
POINTS = {
    "tiny": [(1, n, n, 3, None) for n in (1, 2, 7, 17, 33)] + [(3, 5, 9, 2, 2)],
    "from scans to trees": [(1, n, n + 1, 3, None) for n in (127, 255, 257, 383, 511, 769, 1025)],
    "many small clouds": [(b, n, n, 3, None) for b, n in ((1000, 1), (1000, 3), (257, 17), (65, 65))],
    "few queries": [(1, n, 50_001, 3, 1) for n in (1, 2, 5, 17, 65, 255)],
    "few targets": [(1, 50_001, n, 3, 1) for n in (1, 3, 17, 65, 255)],
    "more coordinates": [(1, 1001, 1001, dims, 1) for dims in (1, 8, 9, 33, 129, 513)],
    "more neighbours": [(1, 501, 2001, 3, k) for k in (2, 17, 65, 257, 2001)],
}
# (steps, batch, input, hidden)
LAYERS = {
    "tiny": [(1, 1, 1, 1), (2, 2, 16, 32), (3, 1, 7, 17), (5, 3, 33, 9)],
    "where packing starts": [(steps, 1, 128, 129) for steps in (1, 11, 13, 33, 65)] + [(1, 13, 255, 257)],
    "one step of a large layer": [(1, batch, 511, 513) for batch in (1, 4, 13, 65)],
    "batches": [(20, batch, 65, 127) for batch in (2, 5, 7, 9, 97, 193)],
    "hidden sizes": [(20, 8, 32, units) for units in (15, 33, 65, 191, 449)],
    "wide inputs and large layers": [(20, 8, 2049, 33), (10, 3, 129, 1025), (10, 33, 513, 769)],
}
# (shape, dim)
WEIGHTS = {
    "tiny, dim 0": [(shape, 0) for shape in ((1, 1), (4, 3), (16, 16), (32, 32, 3), (64, 65))],
    "tiny, other dims": [((4, 3), 1), ((16, 16), 1), ((8, 8, 3), 1), ((8, 8, 3), 2), ((4, 3), None)],
    "short slices": [((2**18 // length, length), 0) for length in (2, 3, 9, 17, 63, 65, 255)],
    "long slices": [((4, length), 0) for length in (4097, 32_768, 32_769, 300_001)] + [((3, 300_001), 0)],
    "where a second thread joins": [((rows, 257), 0) for rows in (63, 127, 129, 255, 257, 511, 513)],
    "the same, last dim": [((rows, 257), 1) for rows in (63, 127, 129, 255, 257, 511, 513)],
    "few rows, last dim": [((rows, 2**18 // rows + 1), 1) for rows in (2, 7, 33, 129)],
    "few columns, last dim": [((2**18 // columns, columns), 1) for columns in (2, 3, 31, 255)],
    "middle dim": [((64, 61, inner), 1) for inner in (3, 16, 63, 65)] + [((300, 5, inner), 1) for inner in (255, 257)],
    "one norm": [((size,), None) for size in (1000, 65_536, 65_537, 500_001)],
    "where results bypass the cache": [((1023, 1024), 0), ((1024, 1024), 0), ((1025, 1025), 0), ((1024, 1024), 1)],
}


def _on_threads(count, call):
    def run():
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        return call()

    return run


def _ratios(pair, agree):
    """Our speed-up over torch on one thread and on two, and that of our two threads over our one."""
    calls = {(name, count): _on_threads(count, call) for name, call in pair.items() for count in THREADS}
    with threads(1), freed_memory_kept():
        turns = Race(calls, agree, seconds=0, least_rounds=5).turns
    best = {name: min(times) for name, times in turns.items()}
    return best["torch", 1] / best["ours", 1], best["torch", 2] / best["ours", 2], best["ours", 1] / best["ours", 2]


def _sweep(families, passes, agree):
    yield "shapes", "call", "least speed-up, 1 thread", "2 threads", "least gain from the second thread"
    for family, cases in families.items():
        for label, contenders in passes.items():
            measured = zip(*(_ratios(contenders(*case), agree) for case in cases), strict=True)
            *against_torch, (gain, where) = (
                min(zip(ratios, cases, strict=True), key=lambda pair: pair[0]) for ratios in measured
            )
            worst = (f"{ratio(value)} at {case}" for value, case in against_torch)
            yield family, label, *worst, f"{ratio(gain)} at {where}"


def _searches(clouds, queries, targets, dims, k):
    x, y = torch.rand(clouds, queries, dims), torch.rand(clouds, targets, dims)

    def stock():
        table = torch.cdist(x, y)
        if k is None:
            return table.min(2).values, table.min(1).values
        return (table.min(2, keepdim=True).values if k == 1 else table.topk(k, largest=False).values,)

    return {"ours": lambda: fw.knn(x, y, k)[:1] if k else fw.chamfer(x, y)[:2], "torch": stock}


def _distances_agree(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert torch.allclose(found, expected, 1e-4, 1e-4) or torch.allclose(found, expected**2, 1e-4, 1e-4)


def _layers(name, trains, steps, batch, inputs, hidden):
    x, pull = torch.randn(steps, batch, inputs), torch.randn(steps, batch, hidden)

    def step(layer):
        with torch.set_grad_enabled(trains):
            y = layer(x)[0]
        return torch.autograd.grad(y, list(layer.parameters()), pull) if trains else y

    ours, theirs = recurrent.twins(name, inputs, hidden)
    return {"ours": partial(step, ours), "torch": partial(step, theirs)}


def _forward_only(function, v, g, grad, dim):
    return (function(v.detach(), g.detach(), dim),)


def point_cliffs():
    yield from _sweep(POINTS, {"forward": _searches}, _distances_agree)


def recurrent_cliffs():
    passes = {
        f"{name}, {'both' if trains else 'forward'}": partial(_layers, name, trains)
        for name in ("LSTM", "GRU")
        for trains in (False, True)
    }
    yield from _sweep(LAYERS, passes, recurrent.agree)


def weight_norm_cliffs():
    steps = {"forward": _forward_only, "both": reparam.both_ways}
    yield from _sweep(WEIGHTS, {name: partial(reparam.contenders, step) for name, step in steps.items()}, reparam.agree)


@contextlib.contextmanager
def _a_core_taken():
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        rival.kill()
        rival.wait()


def crowded_machine():
    yield "work", "crowding", "speed that we keep", "that torch keeps", "speed-up when crowded"
    work = {
        "Chamfer, 8 × 1024": (_searches(8, 1024, 1024, 3, None), _distances_agree),
        "weight norm (1024, 1024)": (reparam.contenders(reparam.both_ways, (1024, 1024), 0), reparam.agree),
        "LSTM (75, 1, 512, 512)": (_layers("LSTM", False, 75, 1, 512, 512), recurrent.agree),
        "LSTM (100, 32, 128, 256), training": (_layers("LSTM", True, 100, 32, 128, 256), recurrent.agree),
    }
    crowds = {"8 threads": partial(threads, 8), "another process on one core": _a_core_taken}
    for name, (calls, agree) in work.items():
        with threads(2), freed_memory_kept():
            quiet = Race(calls, agree)
            for label, crowd in crowds.items():
                with crowd():
                    crowded = Race(calls, agree, seconds=2)
                kept = (f"{quiet.seconds(who) / crowded.seconds(who):.0%}" for who in calls)
                yield name, label, *kept, ratio(crowded.speedup())


if __name__ == "__main__":
    main(point_cliffs, recurrent_cliffs, weight_norm_cliffs, crowded_machine)
