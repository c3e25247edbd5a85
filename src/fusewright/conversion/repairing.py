"""The two commands' work: open a stored model, and audit it or write its repair."""

import contextlib
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from fusewright.conversion.folders import Folder
from fusewright.conversion.hub import find_folder, library
from fusewright.conversion.scoring import ACCURATE, LOOSEST, Outputs, Reference
from fusewright.conversion.sources import Progress, Repair, Request, Source
from fusewright.precision.auditing import Audit, audit_of
from fusewright.precision.search import TOLERATED_EXCESS
from fusewright.precision.tables import number, table

_KINDS = {"tensor": ("tensor", "tensors"), "gain": ("gain", "gains"), "eps": ("eps", "eps")}
_REFUSED = (
    f"The limit is {ACCURATE:.0%}, or bfloat16's error up to {LOOSEST:.0%}, so nothing was written. If those inputs "
    "have larger values, measure more inputs or ask for more --headroom. If not, the model needs more digits than "
    "float16 has, as where huge terms cancel."
)


class Score(NamedTuple):
    error: float
    divergence: float | None


class Report(NamedTuple):
    output: Path
    measured: str
    repair: Repair
    plain: Score
    written: Score

    def __str__(self) -> str:
        counts = Counter((change.kind, change.name) for change in self.repair.attempt.changes)
        kinds = Counter(kind for kind, _ in counts)
        parts = [f"{kinds[kind]} {words[kinds[kind] > 1]}" for kind, words in _KINDS.items() if kinds[kind]]
        scaled = ", ".join(parts) or "nothing"
        rows = [("on other inputs", "error", "KL divergence")]
        for name, score in (("plain float16", self.plain), (self.output.name, self.written)):
            rows.append((name, _shown(score.error), _shown(score.divergence or 0.0)))
        lines = [
            f"Wrote {self.output} in float16. Scaled {scaled}.",
            f"The headroom is {number(self.repair.attempt.headroom)}, measured on {self.measured}.",
            *self.repair.notes,
            "",
            table([row[: 2 if self.written.divergence is None else 3] for row in rows], text_columns=1),
        ]
        return "\n".join(lines)


def open_source(model: str, progress: Progress, allow_unreached: bool = False) -> Source:
    progress(f"reading {model}")
    if not Path(model).is_file() and not (model.endswith(".onnx") and not Path(model).is_dir()):
        return Folder(find_folder(model), progress, allow_unreached)
    if Path(model).suffix in (".safetensors", ".bin", ".json"):
        raise ValueError(f"{model} is only a part of a model: give its folder")
    library("onnx")
    from fusewright.conversion.onnx.source import OnnxSource

    return OnnxSource(Path(model), progress)


def audit_source(source: Source, request: Request, progress: Progress) -> Audit:
    samples = source.samples(request._replace(alone=True))
    progress(f"measuring every value on {samples.description}")
    return audit_of(source.trace(samples.measured), torch.float16)


def check_output(output: Path) -> None:
    is_empty_folder = output.is_dir() and not output.is_symlink() and not any(output.iterdir())
    if (output.exists() or output.is_symlink()) and not is_empty_folder:
        raise ValueError(f"{output} exists, and is never overwritten: remove it, or choose another name")


def rescale_source(source: Source, request: Request, output: Path, headroom: float, progress: Progress) -> Report:
    """Nothing appears at `output` until the written model has passed its check."""
    if source.path.is_file() and output.is_dir():
        raise ValueError(f"{output} is a folder: name a file, such as {output / source.path.name}")
    samples = source.samples(request)
    with _staged(output) as (place, scratch):
        progress("running in float32, and in plain float16")
        measured, unseen = (Reference(partial(source.run, feeds)) for feeds in (samples.measured, samples.unseen))

        def score(outputs: Outputs) -> Score:
            return Score(unseen.error(outputs), unseen.divergence(outputs) if source.gives_logits else None)

        plain = score(source.run(samples.unseen, torch.float16))
        progress(f"measuring every value on {samples.description}")
        repair = source.repair(samples.measured, measured, headroom, scratch)
        progress("writing")
        source.write(repair, place)
        progress("checking what was written, on other inputs")
        outputs = source.run_written(place, samples.unseen)
        written = score(outputs)
        if written.error > ACCURATE:
            error, theirs = unseen.beside_bfloat16(outputs)
            found = f"an output is {_percent(error)}, and in bfloat16 it is {_percent(theirs)}"
            if unseen.closeness(outputs).excess > TOLERATED_EXCESS:
                raise ValueError(f"the repair holds on {samples.description}, but on other inputs {found}. {_REFUSED}")
            repair.notes.append(f"The error is above {ACCURATE:.0%}, though no worse than bfloat16's: {found}.")
    return Report(output, samples.description, repair, plain, written)


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[tuple[Path, Path]]:
    """A path of the same name in a hidden folder, whose files are moved out at the end; and a folder to try things."""
    output = output.resolve()
    beside = next(folder for folder in output.parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".fusewright-", dir=beside) as hidden:
        stage, scratch = Path(hidden, "stage"), Path(hidden, "scratch")
        stage.mkdir()
        scratch.mkdir()
        yield stage / output.name, scratch
        made = sorted(stage.iterdir(), key=lambda path: path.name == output.name)  # its external data goes first
        for path in made:
            check_output(output.with_name(path.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        for path in made:
            path.rename(output.with_name(path.name))


def _percent(error: float) -> str:
    return f"off by {error:.1%}" if error < math.inf else "not finite"


def _shown(error: float) -> str:
    return f"{error:.1e}" if error < math.inf else "not finite"
