"""`fusewright export`: a model as a C library."""

from pathlib import Path
from typing import Annotated

import typer

import fusewright as fw
from fusewright.cli.messages import explain, say, tell
from fusewright.cli.model_inputs import Storage, parse_shapes
from fusewright.cli.progress import compile_progress
from fusewright.core.target import EXPORT_TARGETS


def export(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a PyTorch one that you trust.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for NAME.h and libNAME.a.")],
    name: Annotated[str, typer.Option(help="It starts each function's name.")] = "model",
    target: Annotated[
        str | None, typer.Option(help=f"{', '.join(EXPORT_TARGETS)}. By default, this very processor.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Fix an input's shape, as name=-1,1,64 with -1 for a dynamic size, or a size, as batch=1."),
    ] = None,
    weights: Annotated[Storage, typer.Option(help="How to store the weights.")] = Storage.float32,
) -> None:
    """Write a model as a C header and a static library, which need neither Python nor torch."""
    try:
        shapes = parse_shapes(shape or [], may_be_dynamic=True)
        with compile_progress():
            paths = fw.compile(model, weights=weights.dtype).export(output, name, target=target, shapes=shapes)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        tell("error", explain(error))
        raise typer.Exit(1) from None
    for path in paths:
        say(f"{path}: {path.stat().st_size:,} bytes")
