"""`fusewright rescale`: write a float16 model that stock tools run."""

import math
from pathlib import Path
from typing import Annotated

import typer

from fusewright.cli.messages import printable
from fusewright.cli.stored_models import Inputs, Model, Prompts, at_work, request_for
from fusewright.conversion.pages import give_back_large_blocks
from fusewright.conversion.repairing import check_output, open_source, rescale_source


def rescale(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new folder, or a new ONNX file.", show_default=False)
    ],
    prompt: Prompts = None,
    inputs: Inputs = None,
    headroom: Annotated[float, typer.Option(help="How many times larger than those measured values may grow.")] = 4,
    allow_unreached: Annotated[
        bool,
        typer.Option("--allow-unreached", help="Go on although the inputs leave some of a folder's weights unused."),
    ] = False,
) -> None:
    """Repair a model's float16 overflow, and write it in float16."""
    with at_work(failure=1) as progress:
        if not 1 <= headroom < math.inf:
            raise ValueError(f"--headroom must be a finite number, 1 or more: got {headroom}")
        check_output(output)
        give_back_large_blocks()
        request = request_for(prompt, inputs)
        report = rescale_source(open_source(model, progress, allow_unreached), request, output, headroom, progress)
    typer.echo(printable(report))
