"""What `test_processes` runs under limits that would spoil other tests: `python resources.py NAME`. Linux only."""

import gc
import itertools
import mmap
import resource
import sys
from functools import partial
from pathlib import Path

import torch

import fusewright as fw

CALLS = 100_000


def memory_in_use():
    """Mapped bytes, and resident ones."""
    return [mmap.PAGESIZE * int(pages) for pages in Path("/proc/self/statm").read_text().split()[:2]]


def calls_on(size):
    """Each needs at least `16 * size` new bytes."""
    x, v, steps = torch.rand(size, 3), torch.rand(size, 4), torch.rand(size, 1, 4)
    layer = fw.GRU(4, 8).requires_grad_(False)
    return {
        "chamfer": partial(fw.chamfer, x, x),
        "knn": partial(fw.knn, x, x, 2),
        "pairwise_chamfer": partial(fw.pairwise_chamfer, x[None], x[None]),
        "weight_norm": partial(fw.weight_norm, v, torch.rand(size, 1)),
        "GRU": partial(layer, steps),
        "compile": partial(fw.compile(layer), steps),
    }


def run_out_of_memory():
    small, large = calls_on(3000), calls_on(10_000_000)
    before = {name: call() for name, call in small.items()}
    torch.testing.assert_close(before, before)  # its first call imports a lot
    resource.setrlimit(resource.RLIMIT_AS, (memory_in_use()[0] + (32 << 20), resource.RLIM_INFINITY))
    for name, call in large.items():
        try:
            call()
        except (MemoryError, RuntimeError) as error:
            message = str(error)
        else:
            message = "no error"
        assert "allocate" in message, f"{name}: {message}"
        torch.testing.assert_close(small[name](), before[name], rtol=0, atol=0)


def train_a_little(sizes, layer):
    """Every family, forward and backward, on more shapes than any cache of plans holds."""
    points = layer(torch.rand(next(sizes), 3))[0]
    fw.chamfer_distance(points, torch.rand(5, 3)).backward()


def call_many_times():
    small = calls_on(4)
    sizes, layer = itertools.cycle(range(1, 300)), fw.apply_weight_norm(fw.GRU(3, 3), "weight_hh_l0")
    runs = [(name, small[name], CALLS) for name in ("chamfer", "weight_norm", "GRU", "compile")]
    gc.disable()  # or else cycles would show or not, by when it runs
    for name, call, count in [*runs, ("training", partial(train_a_little, sizes, layer), CALLS // 40)]:
        for _ in range(600):  # twice through the sizes, so the caches of plans are full
            call()
        while gc.collect():  # what a compilation leaves takes several rounds
            pass
        before = memory_in_use()[1]
        for _ in range(count):
            call()
        growth = memory_in_use()[1] - before
        assert not gc.collect(), f"{name} leaves reference cycles"
        # The smallest object, once in each of the quick calls, would be 1.6 MB.
        assert growth < 1 << (20 if count == CALLS else 19), f"{name} grew by {growth} bytes"


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
