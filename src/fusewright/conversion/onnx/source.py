"""An ONNX file as a source. What no scaling can fit stays in float32."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fusewright.compiler.frontends.onnx.loading import all_nodes
from fusewright.compiler.frontends.onnx.structure import Node
from fusewright.conversion.onnx.exceptions import always_wide, floats_of
from fusewright.conversion.onnx.feeding import samples_for
from fusewright.conversion.onnx.reading import File, captured_by
from fusewright.conversion.onnx.running import CastRunner, Runner
from fusewright.conversion.onnx.tracing import Trace
from fusewright.conversion.onnx.writing import write
from fusewright.conversion.samples import Feed, Samples
from fusewright.conversion.scoring import Outputs, Reference, thinned
from fusewright.conversion.sources import Progress, Repair, Request
from fusewright.precision import search
from fusewright.precision.changes import Change
from fusewright.precision.graph import Graph
from fusewright.precision.search import Attempt
from fusewright.precision.solver import Solver, cannot_fit
from fusewright.precision.tables import number, table

# Each round lets scaling push typical values less far down, in octaves from the smallest normal number, and so leaves
# more nodes in float32. The first that is accurate is taken.
_FLOORS = (None, -2, 2, 8)


class OnnxSource:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self._progress, self._file = path, progress, File(path)
        self.gives_logits = self._file.body.outputs[0].name == "logits"

    def samples(self, request: Request) -> Samples:
        samples = samples_for(self._file, request)
        self._first_outputs = samples.measured[0], _outputs(Runner(self._file), samples.measured[:1])[0]
        self._always_wide = always_wide(self._file)  # that run has shown each value's dtype
        if not request.alone and {torch.float16, torch.bfloat16} & {*self._file.dtypes.values()}:
            raise ValueError(f"{self.path} is already in half precision: give the float32 file that it was made from")
        return samples

    def run(self, feeds: Sequence[Feed], dtype: torch.dtype) -> Outputs:
        if dtype != torch.float32:
            return _outputs(CastRunner(self._file, dtype, self._always_wide), feeds)
        first, known = self._first_outputs
        return [known if feed is first else _outputs(Runner(self._file), [feed])[0] for feed in feeds]

    def trace(self, feeds: Sequence[Feed]) -> Graph:
        self._trace = Trace(self._file, self._always_wide)
        return self._trace.graph(feeds)

    def repair(self, feeds: Sequence[Feed], reference: Reference, headroom: float, scratch: Path) -> Repair:
        graph, trace = self.trace(feeds), self._trace
        if not trace.touched:
            raise ValueError(f"{self.path} has no float32 arithmetic outside subgraphs, so nothing can become float16")
        narrow = [value for value in graph.values if (value.whole or value).narrow]
        rounds: list[tuple[Attempt, dict[Node, str]]] = []
        solvers: list[Solver] = []

        def attempts() -> Iterator[Attempt]:
            for floor in _FLOORS:
                for value in narrow:
                    value.narrow = True
                peaks = cannot_fit(graph, torch.float16, headroom, floor)
                for value in narrow:
                    value.narrow = (value.whole or value) not in peaks
                wide = {
                    node: f"a value reaches {number(max(peaks[each] for each in values & peaks.keys()))}"
                    for node, values in trace.touched.items()
                    if values & peaks.keys()
                } | self._always_wide
                solvers.append(solver := Solver(graph, torch.float16))
                is_roomy = solver.headroom(unchanged := [0] * len(graph.variables)) >= headroom
                plain = unchanged if is_roomy else solver.solve(headroom)
                # The solver gives up headroom to avoid underflow. Here a few more nodes in float32 can keep both.
                least = headroom if floor is None else min(headroom, solver.headroom(plain))
                for lift in (False, True):
                    solution = solver.solve(headroom, lift=True) if lift else plain
                    if solver.headroom(solution) < least:
                        continue
                    changes = list(search.changes_of(graph, solution, trace.named.__getitem__))
                    if not any((changes, wide.keys()) == (each.changes, kept.keys()) for each, kept in rounds):
                        self._progress(f"trying {len(changes)} changes in float16, with {len(wide)} nodes in float32")
                        self._write(changes, wide, candidate := scratch / "candidate.onnx")
                        closeness = reference.closeness(self.run_written(candidate, feeds))
                        candidate.unlink()  # it may still be mapped, so it is not written over
                        candidate.with_suffix(".onnx.data").unlink(missing_ok=True)
                        rounds.append((Attempt(closeness, changes, solver.headroom(solution)), wide))
                        yield rounds[-1][0]

        best = search.preferred(search.until_good(attempts()), graph, solvers[0], torch.float16)
        self._wide = next(wide for attempt, wide in rounds if attempt is best)
        fixed = {each.name for each in self._file.proto.graph.input} - {each.name for each in self._file.inputs}
        note = f"{len(fixed)} input(s) with an initializer, such as {min(fixed, default='')}, are now constants."
        return Repair(best, [*[note] * bool(fixed), self._listing()])

    def write(self, repair: Repair, path: Path) -> None:
        self._write(repair.attempt.changes, self._wide, path)

    def run_written(self, path: Path, feeds: Sequence[Feed]) -> Outputs:
        return _outputs(Runner(File(path)), feeds)

    def _write(self, changes: Sequence[Change], wide: dict[Node, str], path: Path) -> None:
        write(self._file, path, changes, self._trace.names, wide)

    def _listing(self) -> str:
        file = self._file
        nodes = [
            node for node in file.body.nodes if node in self._wide and (floats_of(file, node) or captured_by(node))
        ]
        if not nodes:
            return "Every node is in float16."
        rows = [(self._trace.labels[node], node.operator, self._wide[node]) for node in nodes]
        inner = sum(len(list(all_nodes([file.protos[node]]))) - 1 for node in nodes)
        title = f"{len(nodes)} of {len(file.body.nodes)} nodes stay in float32"
        title += f", and the {inner} inside them" * bool(inner)
        return f"{title}:\n{table([('node', 'operator', 'reason'), *rows], text_columns=3)}"


def _outputs(runner: Runner, feeds: Sequence[Feed]) -> Outputs:
    return [thinned(runner.run(feed)) for feed in feeds]
