"""Every private name of torch's and Numba's that we rely on. `tests/core/test_internals.py` tests what we assume.

A release of either library can break only this file. Aliases cost no Python frame, and Dynamo knows them as it knows
the originals.
"""

import collections
import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch._jit_internal import _overload_method
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C


def c_function(name: str) -> int | None:
    """The address of a function of torch's stable C interface."""
    # Unix finds a symbol through the extension module's dependencies. Windows needs the library itself.
    for library in (_C.__file__, *(Path(torch.__file__).parent / "lib").glob("torch_cpu.dll")):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(str(library))[name], ctypes.c_void_p).value
    return None


def _handle_follows_header() -> bool:
    tensor = empty_strided_cpu((), (), torch.uint8)
    return ctypes.c_void_p.from_address(id(tensor) + TENSOR_HANDLE_OFFSET).value == tensor._cdata


# `torch.empty_strided` from a tuple, a tuple and a dtype. It skips the dispatcher, and takes a third of the time.
empty_strided_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu

# Raises a RuntimeError unless a one-element tensor is true, and is an operator that a compiled graph can hold.
assert_in_graph: Callable[[Tensor, str], None] = torch._assert_async

# That interface takes a pointer to an `at::Tensor`, which is the first field of a tensor's Python object.
# Should that change, plans read addresses in Python.
TENSOR_HANDLE_OFFSET = object.__basicsize__
TENSORS_ARE_HANDLES = _handle_follows_header() and c_function("torch_get_const_data_ptr") is not None

# What this thread is in. torch's public flags, such as `is_compiling`, are shared by all threads.

dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
functorch_is_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
torch_function_is_enabled: Callable[[], bool] = _C._is_torch_function_enabled


def has_pre_dispatch_mode() -> bool:
    """A mode that runs before autograd, as export's do, is not counted by `dispatch_mode_count`."""
    return bool(_C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch))


def dual_level_is_open() -> bool:
    """Whether any thread is in forward mode."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def jit_tracing_paused() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes_disabled = _python_dispatch._disable_current_modes
subclass_functions_disabled = _C.DisableTorchFunctionSubclass

# Objects by name in torch's thread-local state, which autograd hands on to its own threads.
has_thread_local: Callable[[str], bool] = _C._is_key_in_tls
thread_local: Callable[[str], Any] = _C._get_obj_in_tls
set_thread_local: Callable[[str, Any], None] = _C._stash_obj_in_tls
drop_thread_local: Callable[[str], None] = getattr(_C, "_remove_obj_from_tls", lambda key: set_thread_local(key, {}))

# Dynamo


dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version  # it changes whenever an entry does


def dynamo_is_imported() -> bool:
    """If not, nothing is compiled, and the import would take seconds."""
    return "torch._dynamo" in sys.modules


def constant_under_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo: it is called as Dynamo traces."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled_alone(function: _Function) -> _Function:
    """Dynamo may inline it. Called from uncompiled code, it and all that it calls run as they are."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@constant_under_dynamo
def graph_must_be_whole() -> bool:
    """While Dynamo traces: whether a break would be an error, as with `fullgraph=True`."""
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return bool(frame.one_graph or torch._dynamo.utils._get_error_on_graph_break())


def dynamo_trace() -> Any:
    """What Dynamo has recorded of the frame that this thread is tracing. None if there is none."""
    frame = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None) if dynamo_is_imported() else None
    return frame and frame.output


def guard_trace(trace: Any, check: Callable[[], bool], description: str) -> None:
    """The compiled frame runs only while `check` is true, and is traced again if not. Other guards go first."""

    def build(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(lambda _: check(), [description], None)

    trace.guards.add(torch._dynamo.source.GlobalStateSource().make_guard(build))


def wrap_compiled_graph(trace: Any, wrap: Callable[[torch.fx.GraphModule, Callable[..., Any]], Any]) -> None:
    """Once, unless it is exported or stored. `wrap` gets the graph and what the backend has made of it."""
    if not trace.export and trace.package is None and "call_user_compiler" not in vars(trace):
        backend = trace.call_user_compiler
        trace.call_user_compiler = lambda graph, inputs: wrap(graph, backend(graph, inputs))


def match_forwards_by_type(trace: Any, kind: type) -> None:
    """Dynamo knows a module's own `forward` by its identity, though it has traced into one of this type."""

    def build(builder: Any, guard: Any) -> None:
        (builder.TYPE_MATCH if type(builder.get(guard)) is kind else builder.CLOSURE_MATCH)(guard)

    for guard in trace.guards:
        if guard.create_fn is torch._dynamo.guards.GuardBuilder.CLOSURE_MATCH and guard.name.endswith(".forward"):
            guard.create_fn = build


def uncompiled(function: Any) -> Any:
    """What `torch.compile` or `torch.compiler.disable` was given, if it returned this function."""
    if not dynamo_is_imported() or (inner := torch._dynamo.eval_frame.innermost_fn(function)) is function:
        return function
    is_shim = getattr(inner, "__globals__", None) is vars(torch._dynamo.external_utils)  # around torch's own code
    return inner.__wrapped__ if is_shim else inner  # type: ignore[attr-defined]


def is_changed_in(trace: Any, holder: Any, name: str) -> bool:
    """Whether the trace has changed a dict, or that attribute of another object. The real one has yet to change."""
    effects = trace.side_effects
    if holder not in effects:
        return False
    if isinstance(holder, dict):
        return effects.is_modified(effects[holder])
    return effects.has_pending_mutation_of_attr(effects[holder], name)


def traced_tensors(graph: torch.fx.Graph) -> dict[torch.fx.Node, Tensor]:
    """The fake tensor of each node that has one, in a graph of Dynamo's."""
    return {node: fake for node in graph.nodes if isinstance(fake := node.meta.get("example_value"), Tensor)}


def traced_input(node: torch.fx.Node) -> Any:
    """While Dynamo traces, the real object that a placeholder stands for."""
    return getattr(node.meta.get("grapharg"), "example", None)


def scan_by_operator(step: Callable[..., Any], states: Any, sequences: Any, reverse: bool) -> Any:
    """Dynamo keeps it as one node, `higher_order.scan`, with a graph of `states, outputs = step(states, xs)`."""
    return torch._higher_order_ops.scan(step, states, sequences, reverse=reverse)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A check, in C, that as many distinct tensors are like these. It keeps none of them alive.

    It compares types, dtypes, devices, `requires_grad`, shapes, strides, and dispatch keys. The keys include the
    thread's, so they differ under `torch.func`, autocast, inference mode and tracing, though not in a dispatch mode.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Tensors

FakeTensor = torch._subclasses.FakeTensor
FunctionalTensor = torch._subclasses.functional_tensor.FunctionalTensor
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
read_address: Callable[[Tensor], int] = Tensor.const_data_ptr  # type: ignore[attr-defined]  # it counts as no write
is_copied_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
version_of: Callable[[Tensor], int] = attrgetter("_version")  # it counts writes in place, but none through `.data`
schema_of: Callable[[Any], Any] = attrgetter("_schema")
MARK = "_unwritten_since"  # an attribute of a storage, which holds only while that is copied on write


def lazy_clone(tensor: Tensor) -> Tensor:
    """It shares memory until either side is written to."""
    if not is_copied_on_write(tensor):
        vars(tensor.untyped_storage()).pop(MARK, None)
    return torch._lazy_clone(tensor)


def borrowed_storage(tensor: Tensor) -> torch.UntypedStorage:
    """The memory from a tensor's first entry on, which it neither owns nor keeps alive."""
    size = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    return _C._construct_storage_from_data_pointer(read_address(tensor), tensor.device, size)


def real_tensor_of(fake: Any) -> Tensor | None:
    """The one that a fake tensor was made from."""
    made = fake.fake_mode.fake_tensor_converter.meta_converter
    return next((real for real, key in made.describer.lookup_tensor.items() if made.tensor_memo.get(key) is fake), None)


def has_other_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2  # the tensor, and that Python object


# Autograd


def is_in_backward() -> bool:
    """Whether this thread is in a backward pass, as it is when a checkpoint runs its function again."""
    return _C._current_graph_task_id() >= 0


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that serves `torch.func`, in either pass."""
    node: Any = function._backward_cls
    node.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_freed(node: Any) -> bool:
    """Whether a backward pass has freed what a Python node saved. Unlike `saved_tensors`, it recomputes nothing."""
    try:
        getattr(node, "_raw_saved_tensors", None)
    except RuntimeError:
        return True
    return False


# Modules

BatchNorm, NormBase, WeightNormParametrization = _BatchNorm, _NormBase, _WeightNorm
script_overload = _overload_method
add_parametrized_class: Callable[[nn.Module], None] = parametrize._inject_new_class
replicate_as_plain_module: Callable[[nn.Module], nn.Module] = nn.Module._replicate_for_data_parallel
_read_attribute = nn.Module.__getattr__
is_symbolic_tracing: Callable[[], bool] = torch.fx._symbolic_trace.is_fx_symbolic_tracing
NAME_GETTER = "_get_name"  # the one method of its root that torch.fx calls on the instance, and not on the class


def ddp_has_overwritten_buffers() -> bool:
    """Whether a call of DDP is running, which began by copying the first rank's buffers to this one."""
    ddp: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    return bool(ddp is not None and ddp.will_sync_module_buffers() and ddp.process_group.rank())


def parametrization_cache() -> dict[tuple[int, str], Any] | None:
    """Inside `parametrize.cached()`, the weights by their module's `id` and their name."""
    return parametrize._cache if parametrize._cache_enabled else None


def lone_parametrization(module: Any, name: str) -> dict[str, Any]:
    """The parameters of a chain, if reading the attribute would run one step on them and nothing else."""
    chain = module._modules["parametrizations"]._modules[name]
    for part in (chain, chain._modules["0"]):
        if part._forward_pre_hooks or part._forward_hooks or "forward" in part.__dict__:  # offloading tools set that
            return {}
    return {} if parametrize._cache_enabled or len(chain._modules) > 1 else chain._parameters


def has_only_pre_hooks(module: nn.Module) -> bool:
    """Whether a call would run the module's own pre-hooks and then its class's `forward`, unseen by any tracer."""
    every = nn.modules.module
    return not (
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_pre_hooks
        or every._global_forward_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
        or "forward" in module.__dict__
        or is_jit_tracing()
        or nn.Module.__getattr__ is not _read_attribute  # torch.fx replaces it
    )


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, with its entries of None. It is several times quicker than the attributes."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it has every name of a child that has several."""
    return module._modules


def non_persistent_buffers_of(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def state_dict_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


def convert_tensors(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    """What `.half()` and `.to()` do. They look for it as the module's attribute `_apply`."""
    return type(module)._apply(module, function, recurse)


def convolve_as(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return layer._conv_forward(input, weight, bias)


def output_padding_of(layer: Any, *arguments: Any) -> list[int]:
    return layer._output_padding(*arguments)


def load_state_dict_pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def init_flat_weights(layer: nn.RNNBase) -> None:
    layer._init_flat_weights()


def flat_weight_names_of(layer: nn.RNNBase) -> list[str]:
    return layer._flat_weights_names


# The PyTorch frontend

below_autograd = _C._AutoDispatchBelowAutograd  # where a dispatch mode sees `linear`, and not what it is made of
call_with_hooks: Callable[..., Any] = nn.Module._call_impl
parse_schema: Callable[[str], Any] = _C.parse_schema
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
autocast_is_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_disabled = _C._DisableAutocast
views_replayed = torch.autograd.grad_mode._force_original_view_tracking  # a write's gradient needs no `as_strided`
weight_norm_operator = torch.ops.aten._weight_norm.default
shape_config = importlib.import_module("torch.fx.experimental._config")


def script_object_of(module: torch.jit.ScriptModule) -> Any:
    return module._c


def without_torch_compile(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def redirect_calls(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """As `module.compile()` does."""
    vars(module)["_compiled_call_impl"] = function


def has_global_hooks() -> bool:
    return len(nn.modules.module._global_forward_hooks) + len(nn.modules.module._global_forward_pre_hooks) > 0


def hide_from_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its import of Dynamo, and at no cost to a call."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return never_compiled_alone(function)


@contextlib.contextmanager
def traced_as(operator: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, tracers take the composite operator for this function. Calls on real tensors don't."""
    kernels = operator.py_kernels
    operator.py_kernels = {**kernels, _C.DispatchKey.CompositeImplicitAutograd: function}
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels = kernels
        operator._dispatch_cache.clear()


class _Globals:
    """Its attributes are a function's globals."""


def globals_by_identity() -> contextlib.AbstractContextManager[Any]:
    """Dynamo finds a function's globals by importing their `__name__`, which for a file that was run or loaded by
    hand is no module, or another one. Meanwhile it takes the very dict."""
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator
    from torch._dynamo.variables.builder import VariableBuilder

    by_name, sources = InliningInstructionTranslator.get_globals_source_and_value, dict[Any, Any]()

    def by_identity(frame: Any, name: str) -> Any:
        scope = frame.f_globals
        if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
            return by_name(frame, name)
        if (key := (id(frame.output), id(scope))) not in sources:  # a trace may start again, with a new output
            (holder := _Globals()).__dict__ = scope
            sources[key] = holder, GlobalSource(frame.output.install_global("___globals", holder)), frame.output
        holder, source, _ = sources[key]
        return holder, VariableBuilder(frame, source)(holder), AttrSource(source, name)

    return mock.patch.object(InliningInstructionTranslator, "get_globals_source_and_value", by_identity)


def breaking_at_arrays() -> contextlib.AbstractContextManager[Any]:
    """Without its own NumPy, Dynamo runs an array's methods as it traces, `+=` too. This leaves them to Python."""
    import numpy as np
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.variables.builder import VariableBuilder

    wrap = VariableBuilder._wrap

    def wrap_or_break(builder: Any, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            unimplemented(gb_type="It uses a NumPy array", context="", explanation="", hints=[])
        return wrap(builder, value)

    return mock.patch.object(VariableBuilder, "_wrap", wrap_or_break)


def bounded_deques() -> contextlib.AbstractContextManager[Any]:
    """Dynamo forgets the `maxlen` of a deque from outside the frame, so an `append` would push nothing out.

    It replays a change as `clear` and `extend`, which is right for any bound, but which it refuses if it knows of one.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable

    track, replay, deques = SideEffects.track_mutable, SideEffects.codegen_update_mutated, list[Any]()

    def with_its_bound(effects: Any, item: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if type(item) is collections.deque:
            deques.append(variable)
            variable.maxlen = ConstantVariable.create(item.maxlen)
            install_guard(AttrSource(variable.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
        return track(effects, item, variable, *args, **kwargs)

    def without_bounds(*args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            for variable in deques:
                stack.enter_context(mock.patch.object(variable, "maxlen", ConstantVariable.create(None)))
            replay(*args, **kwargs)

    return mock.patch.multiple(SideEffects, track_mutable=with_its_bound, codegen_update_mutated=without_bounds)


def build_guards(output: Any, code: Any) -> tuple[Any, list[Any]]:
    """And the objects that they know by `id`. Dynamo doesn't keep those alive, and another could take a dead one's."""
    known: list[Any] = []
    manager = torch._dynamo.guards.CheckFunctionManager
    with mock.patch.object(manager, "id_ref", lambda _, found, name: known.append(found) or id(found)):  # type: ignore[func-returns-value]
        return output.build_guards(code).guard_manager, known


def side_effects_of(output_graph: Any) -> list[Any]:
    """The objects from outside a captured frame that it changes."""
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    changed = output_graph.side_effects._get_modified_vars()
    return [v for v in changed if isinstance(v.mutation_type, AttributeMutationExisting | ValueMutationExisting)]


# Each of these is imported when it is first asked for, since Dynamo takes seconds.

LATE_TORCH_NAMES = {
    "CodeState": "torch._dynamo.pgo",
    "CompileContext": "torch._guards",
    "CompileId": "torch._guards",
    "FakeTensorMode": "torch._subclasses",
    "InstructionTranslatorBase": "torch._dynamo.symbolic_convert",
    "SubgraphTracer": "torch._dynamo.output_graph",
    "SymNodeVariable": "torch._dynamo.variables.tensor",
    "TensorVariable": "torch._dynamo.variables.tensor",
    "compile_context": "torch._guards",
    "config": "torch._dynamo",
    "convert_frame": "torch._dynamo",
    "core_aten_decompositions": "torch._decomp",
    "dynamo_timed": "torch._dynamo.utils",
    "enable_python_dispatcher": "torch._dispatch.python",
    "get_decompositions": "torch._decomp",
    "get_metrics_context": "torch._dynamo.utils",
    "graph_break": "torch._dynamo",
    "make_contiguous_strides_for": "torch._prims_common",
    "no_python_dispatcher": "torch._dispatch.python",
    "pgo": "torch._dynamo",
}
references = torch._refs
GENERAL_VIEW = "_reshape_view_helper_core_alg"  # in `references`: how a fake tensor takes another shape
CONVOLUTION_CHOICE = _C, "_select_conv_backend"  # how a fake convolution finds its kernel, and so its layout
SIZE_HISTORY = "_CODE_STATE"  # in `pgo`: the sizes that each frame has seen, from which Dynamo makes some dynamic

# Numba. Each name is imported when it is first asked for, since a process with a warm cache never needs it.

NUMBA_NAMES = {
    "AbstractTemplate": "numba.core.typing.templates",
    "Compiler": "numba.core.compiler",
    "Conversion": "numba.core.typeconv",
    "JITCodeLibrary": "numba.core.codegen",
    "cgutils": "numba.core",
    "cpu_target": "numba.core.registry",
    "infer_global": "numba.core.typing.templates",
}
NO_REFERENCE_COUNTS = {"_nrt": False}  # an option of `njit`


def __getattr__(name: str) -> Any:
    if not (module := NUMBA_NAMES.get(name) or LATE_TORCH_NAMES.get(name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(module), name)


def mark_finalized(library: Any) -> None:
    """Numba then links a code library into its callers without compiling it."""
    library._finalized = True


def numba_compiler_lock() -> Any:
    """None until Numba is imported."""
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
