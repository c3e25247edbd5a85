"""What `fw.compile` returns, and its stored form."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fusewright.compiler.exporting.exportable import Exportable, Shapes
from fusewright.compiler.program import Program
from fusewright.compiler.signature import Input
from fusewright.core.internals import hide_from_dynamo

_PICKLE_FORMAT = 2


class Runner(Protocol):
    """A `Program`, or a module's `Stream`."""

    @property
    def inputs(self) -> list[Input]: ...
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def run(self, arrays: Mapping[str, Any]) -> list[np.ndarray]: ...
    def listing(self, stage: str) -> list[str]: ...
    def reset(self) -> None: ...
    def branch(self) -> "Runner": ...
    def exportable(self, shapes: Shapes) -> Exportable: ...
    def to_data(self) -> dict[str, Any]: ...


class CompiledModel:
    """A frozen model for inference. Call it like its source, or use `run` for arrays. Threads may share it.

    Where a module keeps state, so does this, and `copy.deepcopy` gives another stream on the same weights.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @property
    def inputs(self) -> list[Input]:
        """The `name`, `dtype` and `shape` of each tensor that `run` takes."""
        return list(self.runner.inputs)

    @hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.runner.call(args, kwargs)

    def run(self, arrays: Mapping[str, Any]) -> list[np.ndarray]:
        """Run on arrays given by name, and return the outputs as a flat list of arrays.

        The parts of a nested argument have dotted names, such as `hx.0` and `hx.1`.
        """
        return self.runner.run(arrays)

    def reset(self) -> None:
        """Return to the state that the source had when it was compiled."""
        self.runner.reset()

    def listing(self, stage: str = "graph") -> str:
        """The model as text after a stage: `frontend`, a pass's name, `graph` for all passes, `loops` or `llvm`."""
        return "\n".join(self.runner.listing(stage))

    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        target: str | None = None,
        shapes: Shapes | None = None,
    ) -> tuple[Path, Path]:
        """Write `NAME.h` and `libNAME.a`, a C library that needs neither Python nor torch, and return their paths.

        `target` is `x86-64`, `x86-64-avx2`, `x86-64-avx512`, `aarch64` or `aarch64-dotprod`, each for Linux. By
        default it is this very processor. `shapes` fixes sizes: `{"x": (None, 1, 64)}` for an input, or `{"batch": 1}`
        for a named size.
        """
        from fusewright.compiler.exporting.files import export

        return export(lambda: self.runner.exportable({} if shapes is None else shapes), Path(folder), name, target)

    def __repr__(self) -> str:
        return self.listing()

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModel":
        return CompiledModel(self.runner.branch())

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (_PICKLE_FORMAT, self.runner.to_data())

    def __setstate__(self, state: tuple[int, bytes]) -> None:
        """Format 1 named this class, and nested the rest."""
        from fusewright.compiler.migration import migrate

        _check_format(state[0], 1)
        self.runner = migrate(state[1])


def restore(version: int, data: dict[str, Any]) -> CompiledModel:
    """Pickles name this function, so it stays here."""
    _check_format(version, _PICKLE_FORMAT)
    if data["kind"] == "program":
        return CompiledModel(Program.from_data(data))
    if data["kind"] == "onnx":
        from fusewright.compiler.onnx_programs import ByRank

        return CompiledModel(ByRank.from_data(data))
    from fusewright.compiler.modules.stream import Stream

    return CompiledModel(Stream.from_data(data))


def _check_format(found: int, known: int) -> None:
    if found != known:
        raise ValueError(f"this model has the format {found}, of a later fusewright: upgrade, or compile it again")
