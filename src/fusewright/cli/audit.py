"""`fusewright audit`: does a stored model fit float16?"""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from fusewright.cli.messages import printable
from fusewright.cli.stored_models import Inputs, Model, Prompts, at_work, request_for
from fusewright.conversion.pages import give_back_large_blocks
from fusewright.conversion.repairing import audit_source, open_source

_OVERFLOWS, _FAILED = 1, 2


def audit(
    model: Model,
    prompt: Prompts = None,
    inputs: Inputs = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw range against depth into this image.")] = None,
) -> None:
    """Find where a model overflows float16. The exit status is 0 if it fits, 1 if not, and 2 after an error."""
    with at_work(_FAILED) as progress:
        if plot and not importlib.util.find_spec("matplotlib"):
            raise ValueError('--plot needs matplotlib, from the extra "plot": pip install "fusewright[plot]"')
        give_back_large_blocks()
        request = request_for(prompt, inputs)
        report = audit_source(open_source(model, progress), request, progress)
        typer.echo(report.to_json() if json else printable(report))
        if plot:
            report.plot(plot)
    raise typer.Exit(_OVERFLOWS if report.overflows else 0)
