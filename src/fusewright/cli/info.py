"""`fusewright info`: what this machine runs, and where it falls back to plain torch."""

import importlib.metadata
import platform
import textwrap
from collections.abc import Callable, Iterator
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusewright.cli.checking import checks
from fusewright.core import cache, dispatch, threads
from fusewright.core.target import TARGET

_PACKAGES = ("fusewright", "torch", "numba", "llvmlite", "triton")


def info(
    check: Annotated[
        bool,
        typer.Option("--check", help="Also run each operator and the compiler against plain torch, on every device."),
    ] = False,
) -> None:
    """Show versions, the processor, the kernel cache, and which calls run on kernels."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in _facts():
        table.add_row(Text(name), Text(value))
    Console().print(table)
    if check:
        _check_devices()


def _check_devices() -> None:
    typer.echo("\nChecking. The first run compiles each kernel, which can take a few minutes.")
    outcomes = [
        _passes(f"{device}: {name}", run, _thread_counts(device))
        for device in _devices()
        for name, run in checks(device)
    ]
    if not all(outcomes):
        typer.echo(f"error: {outcomes.count(False)} of {len(outcomes)} checks failed", err=True)
        raise typer.Exit(1)
    typer.echo(f"All {len(outcomes)} checks passed.")


def _thread_counts(device: torch.device) -> list[int]:
    """One thread takes other paths through the CPU's kernels than several do."""
    return sorted({torch.get_num_threads(), 1} if device.type == "cpu" else {torch.get_num_threads()})


def _passes(name: str, run: Callable[[], None], thread_counts: list[int]) -> bool:
    before = torch.get_num_threads()
    try:
        for count in thread_counts:
            torch.set_num_threads(count)
            with torch.random.fork_rng(devices=[]):  # the inputs are drawn on the CPU
                torch.default_generator.manual_seed(0)
                run()
    except Exception as error:  # a kernel that doesn't build is a result too, and the others still get their turn
        typer.echo(f"FAILED  {name}\n{textwrap.indent(f'{type(error).__name__}: {error}', ' ' * 8)}")
        return False
    finally:
        torch.set_num_threads(before)
    typer.echo(f"ok      {name}")
    return True


def _facts() -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        yield package, _version(package)
    yield "instruction set", f"{TARGET.isa} ({TARGET.cpu}, {8 * TARGET.vector_bytes}-bit vectors)"
    yield "caches", f"{TARGET.l1_bytes >> 10} KB, {TARGET.l2_bytes >> 10} KB and {TARGET.l3_bytes >> 20} MB"
    why_serial = threads.why_serial()
    yield "threads", f"1, because {why_serial}" if why_serial else f"{threads.thread_count()}, from torch's pool"
    yield "kernel cache", str(cache.cache_folder())
    for device in _devices():
        yield str(device), _what_runs_on(device)
    yield (
        "on any device",
        "torch.func, forward mode, second derivatives, tracing, export and subclasses such as DTensor use the "
        "reference, because they must see torch's own operators. The fusewright logger names each such call at INFO.",
    )


def _what_runs_on(device: torch.device) -> str:
    reason = dispatch.WHY_NO_KERNELS or dispatch.why_not_on(device, gpu=True)
    slow = reason and f"the reference in plain torch, because {reason}"
    if device.type == "cpu":
        return slow or "kernels"
    model = f"{torch.cuda.get_device_name(device)}. " if device.type == "cuda" else ""
    runs = f"Nearest neighbours: the CPU's kernels, on a copy. Weight norm: {slow}"
    if not reason or dispatch.WHY_NO_KERNELS:
        runs = f"Nearest neighbours and weight norm: {slow or 'Triton kernels'}"
    return f"{model}{runs}. Recurrent layers: torch's own."


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(accelerator.type, index) for index in range(count) if accelerator)]
