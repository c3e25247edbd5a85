"""`fusewright check`: does an ONNX model compile, does it agree with ONNX Runtime, and how fast is it?"""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from fusewright.cli.messages import explain, say
from fusewright.cli.model_inputs import Shapes, Storage, first_run, parse_shapes, read_arrays
from fusewright.cli.progress import compile_progress
from fusewright.compiler.errors import printable, spell
from fusewright.compiler.sources import compile_onnx

_ROUNDS = 15
_TURN_SECONDS = 0.02
_MOST_SECONDS = 10  # a slow model gets fewer rounds
_SPIN_SECONDS = 0.05  # idle threads spin about this long, and would take a core from the other runtime


def check(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)],
    shape: Annotated[
        list[str] | None,
        typer.Option(help="An input's shape, as name=100,1,64, or a named size, as batch=8. Others are small."),
    ] = None,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file of inputs by name. The rest are generated.")] = None,
    weights: Annotated[
        Storage, typer.Option(help="How to store the weights, to compare with float32.")
    ] = Storage.float32,
    threads: Annotated[int | None, typer.Option(min=1, help="For both runtimes. By default, torch's.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Fail if the largest difference is above this.")
    ] = None,
    graph: Annotated[bool, typer.Option("--graph", help="Print the compiled graph too.")] = False,
    stage: Annotated[
        list[str] | None, typer.Option(help="Print the model after a stage: frontend, a pass, graph, loops or llvm.")
    ] = None,
) -> None:
    """Compile an ONNX model, and compare its results and latency with ONNX Runtime's."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        stages = [*(stage or []), *["graph"] * graph]
        difference = _report(model, parse_shapes(shape or []), read_arrays(inputs), weights.dtype, stages)
        if tolerance is not None and difference is None:
            raise ValueError("there is nothing to hold to the tolerance without ONNX Runtime's results")
        if tolerance is not None and difference is not None and not difference <= tolerance:
            raise ValueError(f"the largest difference, {difference:.3g}, is above the tolerance, {tolerance:.3g}")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        typer.echo(f"error: {printable(explain(error))}", err=True)
        raise typer.Exit(1) from None
    finally:
        torch.set_num_threads(before)


def _report(
    path: Path, shapes: Shapes, given: dict[str, Any], storage: torch.dtype | None, stages: list[str]
) -> float | None:
    with compile_progress():
        model = compile_onnx(path, storage)
        for stage in stages:  # first, since they help most where the run fails
            say(model.listing(stage))
        feed, ours = first_run(model, shapes, given)
    for name, array in feed.items():
        say(f"input {printable(name)}: {spell(array.dtype, array.shape)}{'' if name in given else ', generated'}")
    if opaque := [line.strip() for line in model.listing().splitlines() if line.endswith("# a call into torch")]:
        say("\n".join([f"{len(opaque)} operator(s) are not native code:", *(f"  {line}" for line in opaque)]))

    calls: dict[str, Callable[[], Any]] = {"fusewright": lambda: model.run(feed)}
    if storage:
        with compile_progress():
            plain = compile_onnx(path, None)
        calls["ours, float32"] = functools.partial(plain.run, feed)
        if plain.listing() == model.listing():
            say("--weights changes no weight of this file. If it is quantised already, check its float32 original.")
        for number, pair in enumerate(zip(ours, calls["ours, float32"](), strict=True)):
            say(f"error of output {number} against float32: {_error(*pair)}")
        if given.keys() < feed.keys():
            say("The error depends on the data, so judge it on real --inputs.")
    largest = None
    if peer := _onnx_runtime(path, feed):
        calls["ONNX Runtime"], names = peer
        differences = [_difference(a, b) for a, b in zip(ours, calls["ONNX Runtime"](), strict=True)]
        for name, array, difference in zip(names, ours, differences, strict=True):
            say(f"output {printable(name)}: {spell(array.dtype, array.shape)}, differs by {difference:.3g}")  # type: ignore[arg-type]
        say(f"largest difference from ONNX Runtime: {(largest := max(differences)):.3g}")
    latency = _latencies(calls)
    say(f"latency on {torch.get_num_threads()} thread(s):")
    for name, seconds in latency.items():
        ratio = "" if name == "fusewright" else f", {seconds / latency['fusewright']:.2f} times ours"
        say(f"  {name:<15}{seconds * 1e3:.4g} ms{ratio}")
    return largest


def _onnx_runtime(path: Path, feed: dict[str, Any]) -> tuple[Callable[[], Any], list[str]] | None:
    """A call of it, and the outputs' names."""
    if importlib.util.find_spec("onnxruntime") is None:
        say("ONNX Runtime is not installed, so there is nothing to compare with: pip install onnxruntime")
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        session.run(None, feed)
    except Exception as error:  # its exceptions share no other base
        say(f"ONNX Runtime can't run this model: {printable(error)}")
        return None
    return lambda: session.run(None, feed), [output.name for output in session.get_outputs()]


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Infinite where the shapes differ, or where only one side is NaN."""
    if ours.shape != theirs.shape:
        return np.inf
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(np.nan_to_num(np.abs(a[differ] - b[differ]), nan=np.inf, posinf=np.inf).max(initial=0))


def _error(found: np.ndarray, exact: np.ndarray) -> str:
    if found.shape != exact.shape:
        return f"its shape is {found.shape}, and not {exact.shape}"
    if exact.dtype.kind != "f":
        return f"{np.count_nonzero(found != exact)} of {exact.size} values differ"
    is_finite = np.isfinite(exact)
    a, b = found[is_finite].astype(np.float64), exact[is_finite].astype(np.float64)
    relative = f", {np.linalg.norm(a - b) / np.linalg.norm(b):.2%} in norm" if b.any() else ""
    lone = np.count_nonzero(np.isnan(found) != np.isnan(exact))
    return f"at most {_difference(found, exact):.3g}{relative}" + (f", and {lone} NaN on one side only" if lone else "")


def _latencies(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Medians over turns that alternate, so that a busy spell hits both."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _MOST_SECONDS
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_SPIN_SECONDS if torch.get_num_threads() > 1 and len(calls) > 1 else 0)
            call()
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < _TURN_SECONDS or not count:
                call()
                count += 1
            turns[name].append(elapsed / count)
        if time.perf_counter() > deadline:
            break
    return {name: statistics.median(seconds) for name, seconds in turns.items()}
