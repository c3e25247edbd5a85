"""What all benchmarks share: interleaved timing, peak memory, and tables that can be written into the docs."""

import argparse
import contextlib
import ctypes
import gc
import multiprocessing
import platform
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import chart

THREADS = (1, 2)

_DOCS = Path(__file__).resolve().parents[1] / "docs"
_NAMES = {"znver3": "Zen 3", "znver5": "Zen 5", "avx2": "AVX2", "avx512": "AVX-512"}
_TURN_SECONDS = 0.015  # long enough for the clock, short enough that a noisy spell hits every contender


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def freed_memory_kept():
    """By default glibc returns large blocks to the system now and then, and page faults would decide every race."""
    tune = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda option, value: None
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    tune(trim_threshold, 2**31 - 1), tune(mmap_max, 0)
    try:
        yield
    finally:  # the most that glibc's own adjustment reaches
        tune(trim_threshold, 64 << 20), tune(mmap_threshold, 32 << 20), tune(mmap_max, 65_536)


class Race:
    """Times named calls in turns, after checking that they agree. The first is ours.

    `agree(ours, theirs)` raises where two results differ. Before each turn it waits up to `rest` seconds for the
    process to fall idle, since some peers' threads go on spinning and would take a core from the next contender.
    """

    def __init__(self, calls, agree=torch.testing.assert_close, seconds=1.0, least_rounds=5, rest=0.0):
        self.ours, *self.peers = calls
        expected = calls[self.ours]()
        for peer in self.peers:
            agree(expected, calls[peer]())
        del expected

        repeats = {name: max(1, round(_TURN_SECONDS / _time(call, 1))) for name, call in calls.items()}
        self.turns = {name: [] for name in calls}
        deadline = time.perf_counter() + seconds
        while len(self.turns[self.ours]) < least_rounds or time.perf_counter() < deadline:
            for name, call in calls.items():
                _wait_until_idle(rest)
                if repeats[name] > 1:
                    call()  # the last contender left its own data in the caches
                self.turns[name].append(_time(call, repeats[name]))

    def seconds(self, name=None):
        return statistics.median(self.turns[name or self.ours])

    @property
    def fastest_peer(self):
        return min(self.peers, key=self.seconds)

    def speedup(self, peer=None):
        """The median, over the rounds, of a peer's time divided by ours. By default the peer is the fastest."""
        pairs = zip(self.turns[peer or self.fastest_peer], self.turns[self.ours], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def _wait_until_idle(most, nap=0.005):
    for _ in range(round(most / nap)):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def _time(call, repeats):
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats
    finally:
        gc.enable()


def peak_bytes(prepare, *arguments):
    """How far resident memory rises during the call that `prepare(*arguments)` returns. Linux only.

    It runs in a fresh process, whose allocator has no freed memory to reuse. `prepare` should load the kernels.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_peak, prepare, arguments).result()


def _measure_peak(prepare, arguments):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    call = prepare(*arguments)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def relative_errors(results, exact):
    """The largest error of each result, over its largest value."""
    return [
        ((found - right).abs().max() / right.abs().max()).item() for found, right in zip(results, exact, strict=True)
    ]


def header(*leading):
    return *leading, *(text for count in THREADS for text in (f"time, {count} thread{'s' * (count > 1)}", "speed-up"))


def beside(ours, theirs, form):
    """Our figure and a peer's, where less is better. Ours is in bold where it prints as the larger."""
    shown, other = form.format(ours), form.format(theirs)
    return f"**{shown}**" if ours > theirs and shown != other else shown, other


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def ratio(speedup):
    """In bold where it prints as less than 1."""
    text = f"{speedup:.2f}×" if speedup < 9.995 else f"{speedup:.0f}×"
    return f"**{text}**" if round(speedup, 2) < 1 else text


def main(*tables):
    """Print each table. A table is a function that yields its header and then its rows.

    With `--write` it also replaces the text between `<!-- its_name -->` and `<!-- end -->` in the docs, and redraws
    the chart.
    """
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(by_name)}; all by default")
    parser.add_argument("--write", action="store_true", help="put the figures into the docs")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(by_name):
        parser.error(f"no table is called {', '.join(sorted(unknown))}")
    unfinished = []
    for name in options.tables or by_name:
        torch.manual_seed(0)
        print(f"\n{name}\n")
        lines = []
        try:
            for line in _markdown(by_name[name]()):
                print(line, flush=True)
                lines.append(line)
        except FileNotFoundError as error:  # the other tables may need no outside file
            unfinished.append(f"{name} lacks a file: {error}")
            continue
        if options.write:
            _publish(name, "\n".join(lines))
            chart.redraw()
    if unfinished:
        raise SystemExit("\n".join(unfinished))


def _markdown(rows):
    for number, row in enumerate(rows):
        yield f"| {' | '.join(map(str, row))} |"
        if number == 0:
            yield "|" + " --- |" * len(row)


def _publish(name, table):
    from fusewright.core.target import TARGET, choose_target  # the GPU's benchmark runs without LLVM

    processor, build = (_NAMES.get(name, name) for name in (choose_target(None).cpu, TARGET.isa))
    table += f"\n\n*{processor}, {build} build.*"
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in _DOCS.rglob("*.md"):
        text, found = place.subn(lambda _: table + "\n", page.read_text(encoding="utf-8"), count=1)
        if found:
            page.write_text(text, encoding="utf-8")
            return
    raise SystemExit(f"no page in docs/ has a place for <!-- {name} -->")
