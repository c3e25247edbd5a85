"""What a graph of Dynamo's does to the memory of its inputs."""

from pathlib import Path

import torch
from torch import Tensor, UntypedStorage, nn

from fusewright.core.internals import FakeTensor, traced_tensors, version_of

_GUARDS = str(Path("precision", "guard.py"))  # in the stack trace of all that a guarded call does


def weights_only_read(graph: torch.fx.Graph) -> list[int]:
    """The places of the parameters that it neither writes nor returns. None counts if it records a gradient."""
    fakes = traced_tensors(graph)
    memory = {node: _memory(fake) for node, fake in fakes.items()}
    inputs = graph.find_nodes(op="placeholder")
    weights = {memory[node] for node in inputs if isinstance(fakes.get(node), nn.Parameter)} - {None}
    if any(fake.requires_grad and node not in inputs and memory[node] not in weights for node, fake in fakes.items()):
        return []
    weights -= {memory.get(node) for node in (*graph.output_node().all_input_nodes, *_written(graph))}
    return [at for at, node in enumerate(inputs) if memory.get(node) in weights]


def written_outside_calls(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The inputs that it writes, and uses outside every guard. The others that it writes are the model's own state."""
    fakes = traced_tensors(graph)
    outside = (node for node in graph.nodes if node.op.startswith("call") and _GUARDS not in (node.stack_trace or ""))
    used = {_memory(fakes[each]) for node in outside for each in node.all_input_nodes if each in fakes}
    return [node for node in _written(graph) if _memory(fakes[node]) in used]


def _written(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The inputs that it writes, through `.data` too, or gives other memory."""
    fakes = traced_tensors(graph)
    targets = [node for node, fake in fakes.items() if not fake.is_inference() and version_of(fake)]
    for node in graph.nodes:  # a fake tensor's version misses the `_foreach` operators
        name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
        if name.endswith("_") and not name.endswith("__"):
            torch.fx.map_arg(node.args[:1], targets.append)
    written = {_memory(fakes[node]) for node in targets if node in fakes} - {None}
    return [node for node, fake in fakes.items() if node.op == "placeholder" and _memory(fake) in written]


def _memory(fake: Tensor) -> UntypedStorage | None:
    return fake.untyped_storage() if type(fake) is FakeTensor and fake.layout is torch.strided else None
