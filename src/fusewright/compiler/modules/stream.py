"""A compiled module: one private copy with its state, and the graphs that it shares with the model's other streams."""

import contextlib
import inspect
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from fusewright.compiler.arrays import check_mapping, to_arrays, to_tensor
from fusewright.compiler.errors import InputError
from fusewright.compiler.exporting.exportable import Exportable, Shapes, fixed_sizes, requested_shapes
from fusewright.compiler.frontends.pytorch.traced import Trace
from fusewright.compiler.modules import layers
from fusewright.compiler.modules.copying import address_of, copy_beside, copy_for_storing, copy_of, freeze, tensors_of
from fusewright.compiler.modules.direct import MISS, Direct
from fusewright.compiler.modules.frames import MOST_FORMS, Form, ModuleFrames
from fusewright.compiler.modules.graphs import Weights
from fusewright.compiler.modules.stateless import without_state
from fusewright.compiler.passes.narrowing import narrow_weights
from fusewright.compiler.program import forms_from_data, forms_to_data
from fusewright.compiler.signature import CPU, Call, Input, Signature, bind, check_names, gather, positional_names
from fusewright.compiler.trees import describe, leaves, map_leaves, tensors_in
from fusewright.core import internals

_FAULTS = (RuntimeError, ValueError, LookupError, ZeroDivisionError, TypeError, AttributeError)


class _Model:
    """What the streams share. `start` is never run, so its tensors keep their addresses."""

    def __init__(self, start: nn.Module, storage: torch.dtype | None, signatures: list[Signature]) -> None:
        tensors = tensors_of(start)
        self.start, self.signatures = start, signatures
        self.first_shapes: dict[str, tuple[int, ...]] = {}  # of the first signature's inputs, for an export
        self.weights = Weights({address_of(tensor) for tensor in tensors if tensor.numel()}, storage, [])
        self.device = next((tensor.device for tensor in (*tensors, *start.parameters()) if not tensor.is_cpu), CPU)
        self.frames = {
            path: ModuleFrames(module, path, self.weights)
            for path, module in start.named_modules()
            if self.device == CPU and (not path or _is_worth_a_graph(module))
        }
        if isinstance(start, Trace) and self.frames:
            self.frames[""].whole.argument_names = signatures[0].order


class Stream:
    def __init__(self, model: _Model, state: nn.Module | None = None) -> None:
        self._model, self._turn = model, threading.RLock()
        self._begin(state)

    @classmethod
    def of_module(
        cls, source: nn.Module, storage: torch.dtype | None, example: Call | None, signature: Signature | None
    ) -> "Stream":
        with torch.inference_mode(False), torch.no_grad():
            stream = cls(_Model(freeze(source), storage, [signature] if signature else []))
        if example := example or _own_example(stream._module, stream._model.device):
            stream._prepare(*example)
        return stream

    def _begin(self, state: nn.Module | None) -> None:
        with torch.inference_mode(False):
            module = copy_of(self._model.start) if state is None else copy_beside(state, self._model.start)
        self._own = {tensor.untyped_storage() for tensor in tensors_of(module)}
        for path, part in module.named_modules():
            layers.adapt(part)
            if path in self._model.frames and not isinstance(part, torch.jit.ScriptModule):
                self._model.frames[path].attach(part)
        self._module, self._is_fresh = module, state is None
        self._direct: Direct | None = None
        self._sound: Form | None = None  # a form whose constants are known to be current

    @property
    def inputs(self) -> list[Input]:
        return self._model.signatures[0].inputs if self._model.signatures else []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        direct = self._direct
        if direct is not None and (result := direct.call(args, kwargs)) is not MISS:
            return result
        try:
            args, kwargs = self._admit(args, kwargs)
            with _Inference():
                return self._call_guarded(args, kwargs)
        except _FAULTS:
            with self._explaining(args, kwargs):
                raise

    def _call_guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        root = self._model.frames.get("")
        with self._turn:
            form = self._sound
            if form and form.check({"self": self._module, "args": args, "kwargs": kwargs}):
                direct = self._direct = self._directly(form, args, kwargs)
            else:
                direct = None
            if direct is None:
                return self._call_in_turn(root, args, kwargs)
        result = direct.call(args, kwargs)  # with no state to guard, threads needn't wait for each other
        if result is MISS:
            with self._turn:
                return self._call_in_turn(root, args, kwargs)
        return result

    def _call_in_turn(self, root: ModuleFrames | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._direct = self._sound = None
        was_fresh, self._is_fresh = self._is_fresh, False
        if root and root.whole.is_outermost:
            count = len(root.whole.forms)
            result, form = root.replay(self._module, args, kwargs)
            if form and form.direct:
                self._is_fresh, self._sound, self._direct = was_fresh, form, self._directly(form, args, kwargs)
            if len(root.whole.forms) > count or not self._model.signatures:
                self._note(args, kwargs)
        else:
            result = self._module(*args, **kwargs)
            if not self._model.signatures:
                self._note(args, kwargs)
        if any(map(self._is_exposed, tensors_in(result))):
            return map_leaves(lambda _, leaf: leaf.detach().clone() if self._is_exposed(leaf) else leaf, result)
        return result

    def _is_exposed(self, leaf: Any) -> bool:
        """Writing to such a result would change the model."""
        return isinstance(leaf, Tensor) and leaf.layout is torch.strided and leaf.untyped_storage() in self._own

    def _directly(self, form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Direct | None:
        forms, tensors = map_leaves(_form, (args, kwargs)), []  # type: ignore[var-annotated]
        is_plain = _is_plain(forms) and gather(forms, (args, kwargs), tensors)
        try:
            return Direct(form, self._module, forms, tensors) if is_plain else None
        except InputError:  # the graph refuses these sizes, so Python will say why
            return None

    def _admit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """A trace says what it takes, and takes it by position."""
        if not isinstance(self._module, Trace):
            return args, kwargs
        signature = self._model.signatures[0]
        tensors = iter(signature.admit(bind(signature.order, args, kwargs)))
        return map_leaves(lambda _, form: next(tensors) if type(form) is Input else form, signature.positional), {}

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        is_trace = isinstance(self._module, Trace)
        order = self._model.signatures[0].order if is_trace else positional_names(self._module.forward, len(args))
        arguments = bind(order, args, kwargs)
        return {name: arguments[name] for name in (*order, *arguments) if name in arguments}, order

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """So that `inputs` and `run` know this form of call."""
        with contextlib.suppress(InputError):
            arguments, order = self._named(args, kwargs)
            signature, known = Signature(map_leaves(_form, arguments), order), self._model.signatures
            if _is_plain(signature.parameters) and all(signature.names != other.names for other in known):
                known.extend([signature][: MOST_FORMS - len(known)])
            if known and known[0].names == signature.names and not self._model.first_shapes:
                tensors = (leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor))
                self._model.first_shapes = {
                    name: tuple(x.shape) for name, x in zip(signature.names, tensors, strict=True)
                }

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Nothing runs, unless the capture fails. Then a spare copy shows whether the example is at fault."""
        root = self._model.frames.get("")
        with self._explaining(args, kwargs), _Inference():
            args, kwargs = self._admit(args, kwargs)
            if root and not root.prepare(self._module, args, kwargs):
                spare = copy_of(self._model.start)
                own_args, own_kwargs = copy_of((args, kwargs), UntypedStorage.clone)
                with _same_random_state():
                    spare(*own_args, **own_kwargs)
                root.whole.accept_failure()
        self._note(args, kwargs)

    @contextlib.contextmanager
    def _explaining(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """An operator deep in the model knows nothing of the call, so its error gains the inputs."""
        try:
            yield
        except (InputError, NotImplementedError, torch.OutOfMemoryError):
            raise
        except _FAULTS as error:
            if "DefaultCPUAllocator" in str(error):  # out of memory, for which the CPU has no class of its own
                raise
            arguments, _ = self._named(args, kwargs)
            message = f"the model can't run on {describe(arguments)}: {str(error).rstrip('.')}."
            if any(isinstance(leaf, np.ndarray) for leaf in leaves(arguments)):
                raise TypeError(f"{message} A call takes tensors, and `run` takes arrays.") from error
            if isinstance(error, TypeError | AttributeError):
                _check_binding(self._module, args, kwargs)
                raise
            wanted = "".join(f" It was compiled for {signature}." for signature in self._model.signatures[:1])
            raise InputError(message + wanted) from error

    def run(self, arrays: Mapping[str, Any]) -> list[np.ndarray]:
        direct = self._direct
        if direct is not None and type(arrays) is dict and (result := direct.run(arrays)) is not MISS:
            return result
        check_mapping(arrays)
        tensors = {name: to_tensor(name, array, self._model.device) for name, array in arrays.items()}
        signature = next((known for known in self._model.signatures if set(known.names) == tensors.keys()), None)
        if signature is None:
            if isinstance(self._module, Trace):
                check_names(tensors, self._model.signatures[0].names)
            args, kwargs = (), _nest(tensors)
        else:
            args, kwargs = _as_call(signature, tensors)
        result = self.call(args, kwargs)
        if direct := self._direct:
            names = {id(tensor): name for name, tensor in tensors.items()}
            direct.expect((args, kwargs), names, arrays)
        return to_arrays(result)

    def listing(self, stage: str) -> list[str]:
        name = f"{type(self._module).__name__}.forward"
        if not self._model.frames:
            return [f"# {name} runs as Python, on torch's kernels, on {self._model.device}"]
        lines = [line for frames in self._model.frames.values() for line in frames.listing(stage)]
        return lines or [f"# {name} will be captured at its first call"]

    def reset(self) -> None:
        with self._turn:
            if not self._is_fresh:
                self._begin(None)

    def branch(self) -> "Stream":
        with self._turn:
            return Stream(self._model, None if self._is_fresh else self._module)

    def exportable(self, shapes: Shapes) -> Exportable:
        """For the form of call that `inputs` shows."""
        model = self._model
        if not model.signatures:
            raise InputError("an export needs to know the module's inputs: give fw.compile an example of plain tensors")
        if model.device != CPU:
            raise InputError(
                f"a library runs on the CPU, and the module is on {model.device}: move it, and compile that"
            )
        signature, requested = model.signatures[0], requested_shapes(self.inputs, shapes)
        tensors = {
            form.name: _sample(form, wanted, model.first_shapes.get(form.name), form.name in shapes)
            for form, wanted in zip(signature.inputs, requested, strict=True)
        }
        example = _as_call(signature, tensors)
        with self._explaining(*example), torch.inference_mode(False), _Inference(), _same_random_state():
            exportable = without_state(model.start, example, signature.names)
            if storage := model.weights.storage:
                exportable.graph = narrow_weights(exportable.graph, storage)
        exportable.fixed = fixed_sizes(exportable.graph, requested)
        return exportable

    def to_data(self) -> dict[str, Any]:
        """The graphs stay behind, since their guards are about this process."""
        with self._turn, torch.inference_mode(False):
            modules = copy_for_storing([self._model.start, *[self._module] * (not self._is_fresh)])
        for part in (part for module in modules for part in module.modules()):
            layers.restore(part)
            internals.redirect_calls(part, None)
        is_trace = isinstance(self._module, Trace)
        return {
            "kind": "trace" if is_trace else "module",
            "modules": [(m.count, m.tensors, m.steps, m.results) for m in modules] if is_trace else modules,
            "storage": self._model.weights.storage,
            "first_shapes": self._model.first_shapes,
            "signatures": forms_to_data([(known.parameters, known.order) for known in self._model.signatures]),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Stream":
        modules = [Trace(*parts) for parts in data["modules"]] if data["kind"] == "trace" else data["modules"]
        with torch.inference_mode(False):
            start, *state = copy_of(modules, UntypedStorage.clone)
        signatures = [Signature(*parts) for parts in forms_from_data(data["signatures"])]
        model = _Model(start, data["storage"], signatures)
        model.first_shapes = data["first_shapes"]
        return cls(model, *state)


class _Inference:
    """`torch.no_grad` without autocast, in a third of the time."""

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._autocast = internals.autocast_disabled() if internals.autocast_is_enabled() else None
        internals.set_grad_enabled(False)
        if self._autocast:
            self._autocast.__enter__()

    def __exit__(self, *error: Any) -> None:
        internals.set_grad_enabled(self._had_grad)
        if self._autocast:
            self._autocast.__exit__(*error)


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _is_worth_a_graph(module: nn.Module) -> bool:
    """Where Python calls it. One of torch's lone operators would gain nothing, unless its weights are packed."""
    is_stock = type(module).__module__.startswith(("torch.", "fusewright."))
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return isinstance(module, nn.RNNBase) or not is_stock or (any(True for _ in module.children()) and not is_container)


def _own_example(module: nn.Module, device: torch.device) -> Call | None:
    """A lone layer or cell needs none from the user."""
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase) or "forward" not in vars(module):
        return None
    shape = (2,) * (1 + isinstance(module, nn.RNNBase)) + (module.input_size,)
    return (torch.zeros(shape, dtype=next(module.parameters()).dtype, device=device),), {}


def _as_call(signature: Signature, tensors: Mapping[str, Any]) -> Call:
    kwargs = map_leaves(lambda _, form: tensors[form.name] if type(form) is Input else form, signature.parameters)
    return ((), kwargs) if signature.positional is None else (tuple(kwargs.values()), {})


def _sample(form: Input, wanted: Sequence[int | None] | None, seen: Sequence[int] | None, is_named: bool) -> Tensor:
    """Dynamo fixes a size of 1, so one that was asked to stay dynamic is at least 2. Ones are valid indices."""
    if wanted is None or (seen is None and None in wanted and not is_named):
        raise InputError(
            f"an export needs the shape of {form}: give it in shapes, with None for a dynamic size, "
            "or to the command in --shape, with -1"
        )
    pairs = zip(wanted, seen or [2] * len(wanted), strict=True)
    shape = [max(known, 2 * is_named) if size is None else size for size, known in pairs]
    return torch.ones(shape, dtype=form.dtype, device=CPU)


def _form(name: str, leaf: Any) -> Any:
    return Input(name, leaf.dtype, (None,) * leaf.ndim, leaf.device) if isinstance(leaf, Tensor) else leaf


def _is_plain(forms: Any) -> bool:
    return all(leaf is None or type(leaf) in (Input, bool, int, float, str) for leaf in leaves(forms))


def _check_binding(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"{error}: got {list(kwargs)} by name, and the model's inputs are {list(signature.parameters)}"
        ) from None


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    """From `{"hx.0": h, "hx.1": c}` to `{"hx": (h, c)}`."""
    nested = {name: value for name, value in flat.items() if "." not in name}
    for head in dict.fromkeys(name.partition(".")[0] for name in flat if "." in name):
        parts = _nest({name.partition(".")[2]: value for name, value in flat.items() if name.startswith(f"{head}.")})
        positions = [str(position) for position in range(len(parts))]
        nested[head] = tuple(parts[position] for position in positions) if set(positions) == set(parts) else parts
    return nested
