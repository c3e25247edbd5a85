"""What we assume of each private name. After an upgrade of torch or Numba, look here first."""

import contextlib
import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.core import internals


class Passive(internals.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Tagged(torch.Tensor): ...


def inside(wrapper, question):
    """The answer while a function runs under `wrapper`, and the answer on another thread meanwhile."""
    answers = []

    def function(x):
        with ThreadPoolExecutor(1) as pool:
            answers.append((bool(question()), bool(pool.submit(question).result())))
        return x.sum()

    wrapper(function, torch.ones(2))
    return answers[0]


def within(context):
    def wrapper(function, x):
        with context():
            function(x)

    return wrapper


def jit_trace(function, x):
    torch.jit.trace(function, x, check_trace=False)


def torch_func(function, x):
    torch.func.grad(function)(x)


def pre_dispatch(function, x):
    make_fx(function, pre_dispatch=True)(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("question", "wrapper"),
    [
        (internals.dispatch_mode_count, within(Passive)),
        (internals.functorch_is_active, torch_func),
        (internals.is_jit_tracing, jit_trace),
        (internals.has_pre_dispatch_mode, pre_dispatch),
        (lambda: not internals.torch_function_is_enabled(), within(internals.subclass_functions_disabled)),
    ],
)
def test_these_speak_of_one_thread(question, wrapper):
    assert not question()
    assert inside(wrapper, question) == (True, False)


def test_forward_mode_is_open_for_all_threads():
    assert not internals.dual_level_is_open()
    assert inside(within(forward_ad.dual_level), internals.dual_level_is_open) == (True, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("pause", "question", "wrapper"),
    [
        (internals.jit_tracing_paused, internals.is_jit_tracing, jit_trace),
        (internals.dispatch_modes_disabled, internals.dispatch_mode_count, within(Passive)),
    ],
)
def test_pauses_end(pause, question, wrapper):
    def paused_and_resumed():
        with pause():
            paused = not question()
        return paused and question()

    assert inside(wrapper, paused_and_resumed)[0]


def test_a_guard_tells_tensors_apart():
    x, y = torch.zeros(3, 3), torch.zeros(2)
    guard = internals.tensor_guard(x, y)
    assert guard(x + 1, torch.zeros(5)[3:])
    others = [x.T, x[:2], x[None], x.double(), x.clone().requires_grad_(), x.to("meta"), x.to_sparse(), x._neg_view()]
    others += [torch._efficientzerotensor(3, 3), x.as_subclass(Tagged), None, 3, x.numpy(), [x]]
    assert not any(guard(other, y) for other in others)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrapper",
    [torch_func, jit_trace, pre_dispatch, within(torch.inference_mode), within(lambda: torch.autocast("cpu"))],
)
def test_a_guard_sees_what_its_thread_is_in(wrapper):
    x = torch.zeros(3)
    guard = internals.tensor_guard(x)
    assert inside(wrapper, lambda: guard(x)) == (False, True)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode, lambda: torch.device("meta")])
def test_the_quick_allocator(context):
    with context():
        made = internals.empty_strided_cpu((2, 3), (1, 2), torch.float16)
        assert made.is_inference() == torch.is_inference_mode_enabled()
    assert (made.shape, made.stride(), made.dtype, made.is_cpu) == ((2, 3), (1, 2), torch.float16, True)
    assert made.data_ptr() % 64 == 0


def test_an_autograd_function_attaches_its_node_to_the_very_tensor_that_it_returns():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, hidden, x: hidden[0])
        backward = staticmethod(lambda ctx, grad: (None, 2 * grad))

    x, result = torch.ones(2, requires_grad=True), torch.zeros(2)
    assert internals.direct_apply(Doubling)((result,), x) is result
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [2, 2]


def test_dynamo_calls_a_constant_function_as_it_traces():
    calls = []
    constant = internals.constant_under_dynamo(lambda: calls.append(1) or 5)
    compiled = torch.compile(lambda x: x * constant(), backend="eager", fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [5] * 3
    assert calls == [1]
    assert internals.dynamo_is_imported()


def test_an_assertion_on_a_tensor():
    internals.assert_in_graph(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        internals.assert_in_graph(torch.tensor(False), "fails")


def test_questions_about_tensors():
    x = torch.ones(3)
    assert [internals.has_storage(t) for t in (x, x.to_sparse())] == [True, False]
    assert [internals.is_zero_tensor(t) for t in (x * 0, torch._efficientzerotensor(3))] == [False, True]
    assert [internals.is_alias_of(x, t) for t in (x[1:].detach(), x.clone())] == [True, False]
    assert not internals.has_other_views(x)
    array = x.numpy()
    assert internals.has_other_views(x)
    del array
    x[1:].add_(1)
    x.data.add_(1)
    assert internals.version_of(x) == 1
    assert internals.tree_leaves(internals.tree_map_only(int, str, {"a": [1, (2.0,)]})) == ["1", 2.0]


@pytest.mark.parametrize("write", [lambda x: x.add_(0), lambda x: x.data[1].zero_(), lambda x: x.numpy()])
def test_a_dropped_lazy_clone_leaves_a_dirty_bit(write):
    x = torch.ones(3, 3)
    address = internals.read_address(x)
    internals.lazy_clone(x)
    assert (x @ x).sum() == 27
    assert internals.is_copied_on_write(x)
    write(x)
    assert not internals.is_copied_on_write(x)
    assert internals.read_address(x) == address


def test_a_mark_lasts_only_while_its_storage_is_copied_on_write():
    x = torch.ones(3)
    internals.lazy_clone(x)
    vars(x.untyped_storage())[internals.MARK] = 1
    internals.lazy_clone(x)
    assert internals.MARK in vars(x.untyped_storage())
    internals.lazy_clone(x.zero_())
    assert internals.MARK not in vars(x.untyped_storage())


def test_a_borrowed_storage_leaves_the_owner_marked():
    x = torch.arange(4.0)
    internals.lazy_clone(x)
    borrowed = torch.empty(0).set_(internals.borrowed_storage(x[1:]))
    assert borrowed.tolist() == [1, 2, 3]
    assert borrowed.data_ptr() == internals.read_address(x) + 4
    assert internals.is_copied_on_write(x)


def test_a_trace_can_be_read_guarded_and_wrapped():
    layer, table, x, seen, checks = nn.LayerNorm(2), {}, torch.ones(2), [], []

    @internals.constant_under_dynamo
    def look():
        trace = internals.dynamo_trace()
        changes = [(layer, "eps"), (layer, "training"), (table, "key"), ({}, "key")]
        first = next(iter(internals.traced_tensors(trace.graph)))
        seen.append((internals.traced_input(first) is x, [internals.is_changed_in(trace, *each) for each in changes]))
        internals.guard_trace(trace, lambda: checks.pop() if checks else True, "a test")
        internals.wrap_compiled_graph(trace, lambda _, compiled: lambda *args: [-compiled(*args)[0]])

    @torch.compile(backend="eager", fullgraph=True)
    def function(x):
        y, layer.eps, table["key"] = x + 1, 1.0, 1
        look(), look()
        return y

    assert internals.dynamo_trace() is None
    assert function(x).tolist() == function(x).tolist() == [-2, -2]
    assert seen[-1] == (True, [True, False, True, False])
    seen.clear(), function(x)
    assert not seen
    checks.append(False), function(x)
    assert seen


def test_a_compiled_function_knows_what_it_was_made_from():
    for function in (lambda: 0, nn.Identity().forward):
        assert internals.uncompiled(torch.compile(function, backend="eager")) is function
        assert internals.uncompiled(function) is function


def test_ddp_says_when_it_has_overwritten_buffers(tmp_path):
    distributed, norm, seen = torch.distributed, nn.BatchNorm1d(2), []

    def ask_as_a_later_rank(*_):
        with mock.patch.object(ddp, "process_group", mock.Mock(rank=lambda: 1)):
            seen.append(internals.ddp_has_overwritten_buffers())
        assert not internals.ddp_has_overwritten_buffers()

    norm.register_forward_hook(ask_as_a_later_rank)
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        ddp = nn.parallel.DistributedDataParallel(norm)
        with torch.no_grad():  # it sends them once more after training, and no further
            ddp(torch.ones(3, 2)), ddp(torch.ones(3, 2)), norm(torch.ones(3, 2))
    finally:
        distributed.destroy_process_group()
    assert seen == [True, False, False]


@pytest.mark.parametrize("change", [lambda table: table.update(a=2), lambda table: table.update(b=1), dict.clear])
def test_a_dict_has_a_version(change):
    version = internals.dict_version(table := {"a": 1})
    assert internals.dict_version(table) == version
    change(table)
    assert internals.dict_version(table) != version


def test_a_fake_tensor_knows_its_real_one():
    with torch._subclasses.FakeTensorMode() as mode:
        made_up = torch.ones(1)
    x = torch.ones(1)
    assert internals.real_tensor_of(mode.from_tensor(x)) is x
    assert internals.real_tensor_of(made_up) is None


def test_compilation_traces_with_these_stand_ins():
    kinds = []
    record = lambda x: (kinds.append(type(x)), x + 1)[1]  # noqa: E731
    make_fx(record, tracing_mode="fake")(torch.ones(1))
    torch._functorch.aot_autograd.aot_function(record, lambda graph, _: graph)(torch.ones(1))
    assert set(kinds) == {internals.FakeTensor, internals.FunctionalTensor}


def test_a_modules_tables_are_its_own():
    module, child = nn.Linear(2, 2, bias=False), nn.ReLU()
    module.first = module.second = child
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert internals.parameters_of(module) == {"weight": module.weight, "bias": None}
    assert internals.children_of(module) == {"first": child, "second": child}
    assert internals.buffers_of(module).keys() == internals.non_persistent_buffers_of(module) == {"passing"}
    internals.parameters_of(module)["bias"] = bias = nn.Parameter(torch.ones(2))
    assert module.bias is bias
    for table, register in (
        (internals.forward_pre_hooks_of, module.register_forward_pre_hook),
        (internals.forward_hooks_of, module.register_forward_hook),
        (internals.load_state_dict_pre_hooks_of, module.register_load_state_dict_pre_hook),
    ):
        handle = register(print)
        assert list(table(module)) == [handle.id]


def test_what_rescaling_reaches_into():
    layer, x, seen = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3), []
    assert torch.equal(internals.convolve_as(layer, x, layer.weight, layer.bias), layer(x))
    assert internals.output_padding_of(nn.ConvTranspose1d(2, 2, 1, 2), x, [6], [2], [0], [1], 1, [1]) == [1]
    assert internals.schema_of(torch.ops.aten.relu.default).arguments[0].name == "self"
    assert internals.tree_unflatten(*internals.tree_flatten({"a": (1, [2])})) == {"a": (1, [2])}
    assert layer.register_state_dict_post_hook(lambda *_: None).id in internals.state_dict_hooks_of(layer)

    layer.weight.register_hook(lambda _: seen.append(internals.is_in_backward()))
    layer(x).sum().backward()
    assert [*seen, internals.is_in_backward()] == [True, False]
    vars(layer)["_apply"] = lambda _: internals.convert_tensors(layer, torch.Tensor.double, True)
    assert nn.Sequential(layer).half()[0].weight.dtype == torch.float64


def test_torchs_layers():
    layer = nn.GRU(2, 3)
    assert internals.flat_weight_names_of(layer) == list(dict(layer.named_parameters()))
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert all(issubclass(kind, internals.NormBase) for kind in (nn.BatchNorm2d, nn.InstanceNorm2d))
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert type(normed.parametrizations.weight[0]) is internals.WeightNormParametrization


def test_thread_local_objects_belong_to_one_thread_and_reach_its_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.thread_local("sample")))
    internals.set_thread_local("sample", {"a": 1})
    assert inside(within(contextlib.nullcontext), lambda: internals.has_thread_local("sample")) == (True, False)
    (x * 2).backward()
    internals.drop_thread_local("sample")
    assert seen == [{"a": 1}]
    assert not (internals.has_thread_local("sample") and internals.thread_local("sample"))


def test_a_python_node_says_when_it_is_freed():
    class Saving(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 1)
        backward = staticmethod(lambda ctx, grad: grad)

    y = Saving.apply(torch.ones((), requires_grad=True))
    for retain in (True, False):
        y.backward(retain_graph=retain)
        assert internals.is_freed(y.grad_fn) != retain


def test_fx_asks_its_root_for_a_name_as_it_traces():
    root, seen = nn.ReLU(), []
    setattr(root, internals.NAME_GETTER, lambda: seen.append(internals.is_symbolic_tracing()) or "ReLU")
    repr(root), torch.fx.symbolic_trace(root)
    assert seen == [False, True]


def test_every_other_hook_that_a_call_can_run_is_seen():
    module, every = nn.Identity(), nn.modules.module
    module.register_forward_pre_hook(print)
    for register in (
        *(module.register_forward_hook, module.register_full_backward_hook, module.register_full_backward_pre_hook),
        *(every.register_module_forward_hook, every.register_module_forward_pre_hook),
        *(every.register_module_full_backward_hook, every.register_module_full_backward_pre_hook),
    ):
        assert internals.has_only_pre_hooks(module)
        with register(print):
            assert not internals.has_only_pre_hooks(module)
    theirs, ours = (set(function.__code__.co_names) for function in (module._call_impl, internals.has_only_pre_hooks))
    assert {name for name in theirs - ours if name.endswith("_hooks")} == {"_forward_pre_hooks"}


def test_what_weight_norm_reaches_into():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert internals.parametrization_cache() is None
    with nn.utils.parametrize.cached():
        assert layer.weight is internals.parametrization_cache()[id(layer), "weight"]

    internals.add_parametrized_class(plain := nn.Linear(2, 2))
    assert type(plain).__bases__ == (nn.Linear,)
    assert type(plain).__module__ == nn.utils.parametrize.__name__
    assert set(internals.lone_parametrization(layer, "weight")) == {"original0", "original1"}
    layer.parametrizations.weight.register_forward_hook(print)
    assert not internals.lone_parametrization(layer, "weight")

    gru = nn.GRU(2, 3)
    internals.parameters_of(gru).update({name: nn.Parameter(value * 2) for name, value in gru.named_parameters()})
    internals.init_flat_weights(gru)
    assert gru._flat_weights[0] is gru.weight_ih_l0
    assert not internals.parameters_of(internals.replicate_as_plain_module(gru))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_the_compiler_assumes_of_modules():
    layer, x = nn.Identity(), torch.ones(1)
    assert internals.without_torch_compile(torch.compile(layer)) is layer is internals.without_torch_compile(layer)
    assert internals.script_object_of(torch.jit.trace(layer, x)).forward(x) is x
    layer.register_forward_hook(lambda *_: "hooked")
    internals.redirect_calls(layer, lambda _: "redirected")
    assert (layer(x), internals.call_with_hooks(layer, x)) == ("redirected", "hooked")
    assert not internals.has_global_hooks()
    with nn.modules.module.register_module_forward_hook(print):
        assert internals.has_global_hooks()


def test_what_the_compiler_assumes_of_the_dispatcher():
    x, seen = torch.ones(2, 2), []
    clone = internals.lazy_clone(x)
    assert (clone.add_(1).sum(), x.sum()) == (8, 4)
    assert internals.parse_schema("a::b(Tensor(a!) x) -> ()").arguments[0].alias_info.is_write
    with torch.autocast("cpu"):
        assert internals.autocast_is_enabled()
        with internals.autocast_disabled():
            assert (x @ x).dtype == torch.float32
    with torch.enable_grad():
        internals.set_grad_enabled(False)
        assert not torch.is_grad_enabled()

    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return seen.append(function) or x

    with internals.below_autograd(), Noting():
        nn.functional.linear(x, x)
    assert seen == [torch.ops.aten.linear.default]


def test_a_composite_operator_can_be_traced_as_another_function():
    def traced():
        graph = make_fx(lambda x: torch.square(x), tracing_mode="symbolic")(torch.ones(2)).graph
        return {node.target for node in graph.nodes}

    with internals.traced_as(torch.ops.aten.square.default, torch.sin):
        assert torch.ops.aten.sin.default in traced()
        assert torch.square(torch.tensor(3.0)) == 9
    assert torch.ops.aten.sin.default not in traced()


@pytest.mark.parametrize(
    ("mark", "inlined"), [(internals.never_compiled_alone, True), (internals.hide_from_dynamo, False)]
)
def test_dynamo_passes_over_marked_functions(mark, inlined):
    marked = mark(eval("lambda: torch.compiler.is_dynamo_compiling()"))  # the mark stays on the code, so each needs new

    def caller(x):
        before = marked()
        internals.break_graph("a reason")
        return x + before

    assert torch.compile(caller, backend="eager")(torch.zeros(())) == inlined
    with pytest.raises(Exception, match="a reason"):
        torch.compile(lambda x: internals.break_graph("a reason"), backend="eager", fullgraph=True)(torch.ones(1))


def test_dynamos_names_exist():
    """The compiler's tests of modules, with their guards and side effects, show how these behave."""
    assert all(getattr(internals, name) for name in internals.LATE_TORCH_NAMES)
    assert hasattr(internals.pgo, internals.SIZE_HISTORY)
    assert hasattr(internals.references, internals.GENERAL_VIEW)
    assert hasattr(*internals.CONVOLUTION_CHOICE)
    assert hasattr(internals.shape_config, "use_duck_shape")


class Overloaded(nn.Module):
    @internals.script_overload
    def forward(self, x: int) -> int:
        pass

    @internals.script_overload
    def forward(self, x: str) -> str:  # noqa: F811
        pass

    def forward(self, x):  # noqa: F811
        return x + x


class Caller(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Overloaded()

    def forward(self):
        return self.inner(1), self.inner("a")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_compiles_each_overload():
    assert torch.jit.script(Caller())() == (2, "aa")


def test_the_c_interface_reads_a_tensor_through_its_python_object():
    assert internals.TENSORS_ARE_HANDLES
    assert internals.c_function("torch_parallel_for")
    assert internals.c_function("no_such_function") is None
    read = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
        internals.c_function("torch_get_const_data_ptr")
    )
    for tensor in (torch.ones(4)[1:], nn.Parameter(torch.ones(2)), torch.ones(2).as_subclass(Tagged)):
        address = ctypes.c_void_p()
        assert read(id(tensor) + internals.TENSOR_HANDLE_OFFSET, ctypes.byref(address)) == 0
        assert address.value == tensor.data_ptr()


def test_dynamo_says_whether_its_graph_may_break():
    for fullgraph in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: x + internals.graph_must_be_whole(), backend="eager", fullgraph=fullgraph)
        assert compiled(torch.zeros(())) == fullgraph


def test_dynamo_keeps_torchs_scan_as_one_node():
    def sums(x):
        return internals.scan_by_operator(lambda total, x: (total + x, total.clone()), torch.zeros(()), x, True)

    graphs = []
    last, before = torch.compile(sums, backend=lambda graph, _: graphs.append(graph) or graph)(torch.arange(4.0))
    assert (last, before.tolist()) == (6, [6, 5, 3, 0])
    assert len(graphs[0].graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan)) == 1


def test_a_replayed_view_has_its_own_gradient_after_a_write():
    with internals.views_replayed(True):
        base = torch.ones(2, 3, requires_grad=True) * 2
        row = base[0]
        base.mul_(2)
        assert row.grad_fn.name() == "SelectBackward0"


def test_weight_norm_is_made_of_other_operators():
    v, g = torch.randn(2, 3), torch.randn(2, 1)
    torch.testing.assert_close(internals.weight_norm_operator(v, g, 0), v * g / v.norm(dim=1, keepdim=True))
    assert internals.weight_norm_operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


_NUMBA = """
import sys
from fusewright.core import internals
assert internals.numba_compiler_lock() is None and "numba" not in sys.modules and not internals.dynamo_is_imported()
assert all(getattr(internals, name) for name in internals.NUMBA_NAMES)
with internals.numba_compiler_lock():
    assert internals.numba_compiler_lock().is_locked()

import numba
compiled = numba.njit("void(f8[:])", no_cpython_wrapper=True, **internals.NO_REFERENCE_COUNTS)(lambda x: None)
assert "NRT_" not in compiled.inspect_llvm(compiled.signatures[0])
library = internals.JITCodeLibrary(internals.cpu_target.target_context.codegen(), "sample")
internals.mark_finalized(library)
try:
    library.create_ir_module("late")
except RuntimeError as error:
    assert "finalized" in str(error)
else:
    raise AssertionError("the library is still open")
"""


def test_numbas_names_exist_and_wait_to_be_asked_for():
    """Every kernel that is compiled tests how they behave."""
    subprocess.run([sys.executable, "-c", _NUMBA], check=True)
