"""What `audit` and `rescale` share: their model and inputs, progress, and errors."""

import contextlib
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fusewright.cli.messages import explain, tell
from fusewright.cli.model_inputs import read_arrays
from fusewright.conversion.samples import as_feed
from fusewright.conversion.sources import Progress, Request

Model = Annotated[
    str, typer.Argument(help="A transformers or diffusers folder, a hub name, or an ONNX file.", show_default=False)
]
Prompts = Annotated[list[str] | None, typer.Option(help="A text to run the model on. Repeat it for more.")]
Inputs = Annotated[Path | None, typer.Option(help="An .npz file of inputs by name, for a model that reads no text.")]


def request_for(prompts: list[str] | None, inputs: Path | None) -> Request:
    if prompts and inputs:
        raise ValueError("give --prompt or --inputs, not both")
    arrays = read_arrays(inputs)
    if inputs and not any(array.size for array in arrays.values()):
        raise ValueError(f"{inputs} holds no arrays, or only empty ones")
    return Request(prompts or [], as_feed(arrays))


@contextlib.contextmanager
def at_work(failure: int) -> Iterator[Progress]:
    """Gives a way to show each step. An error is printed, and ends the command with the status `failure`."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the libraries' are for programmers
        if threading.current_thread() is threading.main_thread():  # so that a kill leaves no half-written files
            for kill in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
                if signal.getsignal(kill) is not signal.SIG_IGN:  # as `nohup` leaves it
                    before = signal.signal(kill, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, kill, before)
        try:
            yield lambda step: tell(f"{time.monotonic() - start:3.0f} s", step)
        except (ValueError, OSError, ImportError, MemoryError) as error:
            tell("error", explain(error))
            raise typer.Exit(failure) from None
