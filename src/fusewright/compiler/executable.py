"""A graph, ready to run: as native code on the CPU, and by its operators' meanings on any other device."""

import ctypes
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.compiler.arrays import from_numpy
from fusewright.compiler.errors import InputError, spell
from fusewright.compiler.graph import printing, storing
from fusewright.compiler.graph.interpreter import CPU, Interpreter
from fusewright.compiler.graph.nodes import Graph, Value
from fusewright.compiler.native import building
from fusewright.compiler.native import printing as native_printing
from fusewright.compiler.native.calling import Function, Measures
from fusewright.compiler.native.lowering import why_in_torch
from fusewright.compiler.native.weights import ALIGNMENT, aligned_bytes
from fusewright.compiler.passes import PASSES
from fusewright.compiler.passes.narrowing import narrow_weights
from fusewright.core import internals
from fusewright.core.dispatch import report_slow_path, why_not_on
from fusewright.core.dtypes import holder
from fusewright.core.frames import address_of
from fusewright.core.placeholders import contiguous_strides
from fusewright.core.threads import thread_count

STAGES = ("frontend", *(each.__name__ for each in PASSES), "graph", "loops", "llvm")

_logger = logging.getLogger("fusewright")
_PLAIN = (Tensor, torch.nn.Parameter)
_LARGEST_OFFSET = 1 << 42  # a tensor whose storage was freed gives its bare offset as its address
_addressof, _as_bytes = ctypes.addressof, (ctypes.c_char * 0).from_buffer  # NumPy's own way takes four times as long


class Executable:
    """Takes and gives flat lists. Threads may share it, and its results share no memory with anything.

    `storage` is a narrower dtype for the weights, which replace the graph's own. An input of the wrong dtype, shape
    or device is an `InputError` that names it, and so is a call that fails one of the graph's checks.
    The last `joined` tensors of a result lie side by side in one allocation, so they should be freed together.
    """

    def __init__(
        self, graph: Graph, device: torch.device = CPU, storage: torch.dtype | None = None, joined: int = 0
    ) -> None:
        self.device, self._joined = device, joined
        self._dtypes = [value.dtype for value in graph.outputs]
        self._array_dtypes = [_numpy_dtype(dtype) for dtype in self._dtypes]
        self._takes_arrays = all(_numpy_dtype(value.dtype) is not None for value in (*graph.inputs, *graph.outputs))
        # The last call's form, and what followed from it. A stream of equal frames checks nothing more.
        self._last_tensors: tuple[Any, Any] = None, None
        self._last_arrays: tuple[Any, Any, Any] = None, None, None
        self._function: Function | None = None
        self._on_device: dict[Value, Tensor] = {}
        with (
            internals.dispatch_modes_disabled(),
            torch.device(CPU),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            self.graph = narrow_weights(graph, storage) if storage else graph
            if reason := why_not_on(device, gpu=False):
                report_slow_path("a compiled model", reason)
                read = {value for node in self.graph.nodes for value in node.reads()}
                self._on_device = {v: v.data.to(holder(device, v.dtype)) for v in read if v.data is not None}
                return
            *_, (_, final) = self._stages()
            for node in final.walk():
                if reason := why_in_torch(node):
                    name = node.attributes.get("function", node.operator)
                    _logger.info("A compiled model leaves native code for %s, because %s.", name, reason)
            self._function = Function(building.build(final))

    def _stages(self) -> Iterator[tuple[str, Graph]]:
        yield "frontend", (graph := self.graph)
        for each in PASSES:
            yield each.__name__, (graph := each(graph))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        function = self._function
        if function is None:
            return self._interpret(tensors)
        form: list[Any] = [thread_count()]
        plain: list[Tensor] = []
        for tensor in tensors:
            plain.append(tensor := tensor if _is_plain(tensor) else self._plain(tensor, len(plain)))
            form += tensor.shape, tensor.dtype
        last, launch = self._last_tensors
        if form != last:
            self._last_tensors = form, (launch := self._launcher(function, self._measure(function, form)))
        return launch(plain)

    def for_alike(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The call without its checks, for one who has compared types, shapes, strides and dispatch keys with these."""
        function, threads = self._function, thread_count()
        if function is None or not all(map(_is_plain, tensors)):
            return self
        measures = self._measure(function, [threads, *(part for x in tensors for part in (x.shape, x.dtype))])
        launch = self._launcher(function, measures)
        return lambda tensors: launch(tensors) if thread_count() == threads else self(tensors)

    def _launcher(self, function: Function, measures: Measures) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        pairs = zip(measures.shapes, self._dtypes, strict=True)
        results = [(shape, contiguous_strides(shape), dtype) for shape, dtype in pairs]
        apart, empty = results[: len(results) - self._joined], internals.empty_strided_cpu
        together = _side_by_side(results[len(apart) :]) if self._joined else None

        def launch(tensors: Sequence[Tensor]) -> list[Tensor]:
            addresses, outputs = [], []
            for tensor in tensors:
                address = tensor.data_ptr()
                addresses.append(address if address > _LARGEST_OFFSET else address_of(tensor))
            for result in apart:
                outputs.append(output := empty(*result))
                addresses.append(output.data_ptr())
            if together:
                outputs += (parts := together())
                addresses += map(Tensor.data_ptr, parts)
            function(measures, addresses, outputs, _same)
            return outputs

        return launch

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same for NumPy arrays of any strides. A bfloat16 result comes as float32."""
        function = self._function
        if function is None or not self._takes_arrays:
            tensors = [from_numpy(np.array(array, order="C")).to(self.device) for array in arrays]
            return [(x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy() for x in self(tensors)]
        form: list[Any] = [thread_count()]
        addresses: list[int] = []
        copies = []  # they must outlive the call
        for array in arrays:
            form += array.shape, array.dtype
            try:
                addresses.append(_addressof(_as_bytes(array)))  # type: ignore[arg-type]
            except (TypeError, ValueError):  # it is strided or read-only
                copies.append(array := np.asarray(array, order="C"))
                addresses.append(array.ctypes.data)
        last, measures, results = self._last_arrays
        if form != last:
            measures = self._measure(function, form)
            self._last_arrays = form, measures, (results := list(zip(measures.shapes, self._array_dtypes, strict=True)))
        outputs = []
        for shape, dtype in results:
            outputs.append(output := np.empty(shape, dtype))
            addresses.append(_addressof(_as_bytes(output)))  # type: ignore[arg-type]
        function(measures, addresses, outputs, Tensor.numpy)
        return outputs

    def _plain(self, tensor: Tensor, position: int) -> Tensor:
        name = self.graph.inputs[position].name if position < len(self.graph.inputs) else position
        if (tensor.device != self.device and tensor.device.index is not None) or tensor.device.type != self.device.type:
            raise InputError(f"input {name!r} is on {tensor.device}, and the model is on {self.device}")
        if tensor.layout is not torch.strided or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"a compiled model takes ordinary tensors, and can't be traced again: {name!r} is not one")
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def _sizes(self, form: list[Any]) -> dict[Any, int]:
        """The inputs' dynamic sizes, from their shapes and dtypes in turn."""
        if len(form) != 2 * len(self.graph.inputs):
            raise InputError(f"got {len(form) // 2} inputs for {len(self.graph.inputs)}")
        found: dict[Any, int] = {}
        for value, shape, dtype in zip(self.graph.inputs, form[::2], form[1::2], strict=True):
            fits = len(shape) == len(value.shape) and _TORCH_DTYPES.get(dtype, dtype) is value.dtype
            for wanted, size in zip(value.shape, shape, strict=False):
                fits &= size == (wanted if type(wanted) is int else found.setdefault(wanted, size))
            if not fits:
                expected = spell(value.dtype, [found.get(size, size) for size in value.shape])
                raise InputError(f"input {value.name!r} doesn't fit: got {spell(dtype, shape)}, expected {expected}")
        return found

    def _measure(self, function: Function, form: list[Any]) -> Measures:
        return function.measure(list(self._sizes(form[1:]).values()), form[0])

    def _interpret(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [self._plain(tensor, position) for position, tensor in enumerate(tensors)]
        self._sizes([part for tensor in tensors for part in (tensor.shape, tensor.dtype)])
        can_autocast = torch.amp.is_autocast_available(self.device.type)
        with torch.no_grad(), torch.autocast(self.device.type if can_autocast else "cpu", enabled=False):
            results = Interpreter(dict(self._on_device), {}, self.device).run(self.graph, tensors)
            return [result.clone(memory_format=torch.contiguous_format) for result in results]

    def listing(self, stage: str = "graph") -> list[str]:
        """The model after one of `STAGES`. `graph` is after all the passes."""
        if stage not in STAGES:
            raise ValueError(f"the stage must be one of {', '.join(STAGES)}: got {stage!r}")
        stages = dict(self._stages())
        graph = stages.get(stage) or [*stages.values()][-1]
        if stage == "loops":
            return native_printing.listing(building.to_program(graph))
        return building.to_llvm(graph).splitlines() if stage == "llvm" else printing.listing(graph, why_in_torch)

    def to_data(self) -> dict[str, Any]:
        return {**storing.to_data(self.graph), "device": str(self.device)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Executable":
        return cls(storing.from_data(data), torch.device(data["device"]))


def _is_plain(x: Tensor) -> bool:
    return type(x) in _PLAIN and x.is_cpu and not x.is_neg() and not x.is_conj() and x.is_contiguous()


def _side_by_side(results: Sequence[tuple[Any, Any, torch.dtype]]) -> Callable[[], list[Tensor]]:
    """Apart, large tensors make the allocator return their pages after each call, and fault them in for the next."""
    lengths = (-(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT for shape, _, dtype in results)
    *starts, total = itertools.accumulate(lengths, initial=0)

    def allocate() -> list[Tensor]:
        block = torch.from_numpy(aligned_bytes(total + ALIGNMENT))
        return [
            block.view(dtype).as_strided(shape, strides, start // dtype.itemsize)
            for (shape, strides, dtype), start in zip(results, starts, strict=True)
        ]

    return allocate


def _same(tensor: Tensor) -> Tensor:
    return tensor


_NAMES = (
    "bool",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
)
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}


def _numpy_dtype(dtype: torch.dtype) -> Any:
    return next((theirs for theirs, ours in _TORCH_DTYPES.items() if ours is dtype), None)
