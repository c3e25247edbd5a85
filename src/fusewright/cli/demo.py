"""`fusewright demo`: one model from training to streaming, checked at each step against stock PyTorch."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor

import fusewright as fw
from fusewright.cli.forecasting.model import Forecaster, train
from fusewright.cli.forecasting.picture import drawing
from fusewright.cli.forecasting.races import Result, race, training_races
from fusewright.cli.forecasting.scene import FRAMES, LEAD, Batch, Scene, trefoil
from fusewright.cli.forecasting.streaming import missing_packages, streaming_race
from fusewright.cli.messages import explain, tell

_PANELS = 6
_LOGGED_STEPS = 5
_LARGEST_DIFFERENCE = 1e-4  # float32 sums of a few thousand terms, taken in another order


def demo(
    file: Annotated[Path | None, typer.Argument(help="A scan or mesh to use in place of the generated knot.")] = None,
    picture: Annotated[Path, typer.Option(help="Where to save the forecast, as SVG.")] = Path("forecast.svg"),
    steps: Annotated[int, typer.Option(min=1, help="How many steps to train.")] = 300,
) -> None:
    """Train a model to forecast a moving shape, rescale, compile and stream it, and race PyTorch and ONNX Runtime."""
    torch.manual_seed(0)
    try:
        _check_destination(picture)
        scene = Scene(fw.read_points(file) if file else trefoil())
    except (ValueError, OSError, ImportError) as error:
        _fail(explain(error))
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(f"A model watches a moving shape for {FRAMES} frames, and forecasts it {LEAD} frames ahead.")
    console.print("The first run on a machine pauses to compile each kernel.")

    console.print("\n1. Train a weight-normed GRU with the Chamfer loss", style="bold")
    model = fw.apply_weight_norm(fw.accelerate(Forecaster()))
    _train(model, scene, steps, console)
    stock, unseen = _stock_twin(model), scene.draw(32)
    results = list(training_races(model, stock, unseen))

    with torch.no_grad():
        console.print("\n2. Rescale it for float16", style="bold")
        repaired = copy.deepcopy(stock)  # as it would ship, with the weight norm folded away
        _rescale(repaired, scene.draw(32).readings, unseen.readings, console)

        console.print("\n3. Compile it", style="bold")
        compiled, one = fw.compile(repaired, unseen.readings), unseen.readings[:1]
        results.append(race("compiled model", lambda: [compiled(one)], lambda: [stock(one)]))
        shown = scene.at(2 * math.pi * torch.arange(_PANELS) / _PANELS)
        _save(picture, shown, compiled(shown.readings), console)

        console.print("\n4. Stream it from an ONNX file, beside ONNX Runtime", style="bold")
        if missing := missing_packages():
            console.print(f"   Skipped. To see it: pip install {' '.join(missing)}")
        else:
            results.append(streamed := streaming_race(stock, one))
            ours, theirs = (1e6 * seconds / FRAMES for seconds in (streamed.ours, streamed.theirs))
            console.print(f"   A frame takes {ours:.0f} us here, and {theirs:.0f} us in ONNX Runtime.")

    console.print("\n5. Compare", style="bold")
    console.print(_table(results))
    if wrong := [result for result in results if not result.difference <= _LARGEST_DIFFERENCE]:
        causes = ", ".join(f"{result.name} differs from {result.peer}'s" for result in wrong)
        _fail(f"{causes}. Run: fusewright info --check")


def _check_destination(picture: Path) -> None:
    if picture.suffix.lower() != ".svg":
        raise ValueError(f"the picture is SVG, so its name must end in .svg: got {picture}")
    if picture.is_dir() or not picture.parent.is_dir():
        raise ValueError(f"the picture can't go to {picture}: that must be a file in a folder that exists")


def _train(model: Forecaster, scene: Scene, steps: int, console: Console) -> None:
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for step, loss in enumerate(progress.track(train(model, scene, steps), steps, description="Training"), 1):
            if step == 1 or step * _LOGGED_STEPS % steps < _LOGGED_STEPS:
                console.print(f"   step {step:4}  loss {loss:.4f}")


def _stock_twin(model: Forecaster) -> Forecaster:
    twin = Forecaster().eval()
    twin.load_state_dict(fw.remove_weight_norm(copy.deepcopy(model)).state_dict())
    return twin


def _rescale(model: Forecaster, measured: Tensor, unseen: Tensor, console: Console) -> None:
    def error_in_float16() -> str:
        forecast = copy.deepcopy(model).half()(unseen.half())
        return f"{(forecast - expected).abs().max() / expected.abs().max():.1%}"

    expected = model(unseen)
    overflows = ", ".join(fw.audit(model, measured).overflows) or "nothing"
    console.print(f"   Overflowing: {overflows}. The forecast in float16 is off by {error_in_float16()}.")
    plan = fw.rescale(model, measured)
    console.print(f"   After {len(plan)} changes by powers of two, it is off by {error_in_float16()}.")
    if not torch.equal(model(unseen), expected):
        _fail("rescaling changed the forecast in float32")
    console.print("   In float32 it keeps every bit.")


def _save(picture: Path, shown: Batch, forecast: Tensor, console: Console) -> None:
    ours, still = (fw.chamfer_distance(guess, shown.future) for guess in (forecast, shown.last_seen))
    console.print(f"   Chamfer distance from the truth: {ours:.4f}, against {still:.4f} for standing still.")
    try:
        picture.write_text(drawing(shown, forecast), encoding="utf-8")
    except OSError as error:
        _fail(explain(error))
    console.print(f"   The picture is in {picture}")


def _table(results: Sequence[Result]) -> Table:
    caption = (
        "The first three run forward and backward, the others on one sequence. "
        "These weights are so small that weight norm's time is nearly all Python."
    )
    table = Table("", "against", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), caption=caption, caption_justify="left")
    for heading in ("its time", "ours", "speed-up", "difference"):
        table.add_column(heading, justify="right")
    for name, ours, peer, theirs, difference in results:
        times = (f"{1e3 * seconds:.3f} ms" for seconds in (theirs, ours))
        table.add_row(name, peer, *times, f"{theirs / ours:.1f}x", f"{difference:.0e}")
    return table


def _fail(message: str) -> NoReturn:
    tell("error", message)
    raise typer.Exit(1)
