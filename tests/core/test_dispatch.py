"""An operator is an ordinary torch citizen. Its kernels here are NumPy, which none of torch's tools can see through."""

import io
import logging

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusewright.core import dispatch
from fusewright.core.arguments import Schema
from fusewright.core.operators import Operator
from tests.other_threads import another_thread, every_hold, inside_a_context

ran = []


def plain(x, y, power):
    """`x ** power * y` and `x + y`. Without `y`, it is 1."""
    y = 1 if y is None else y
    return x**power * y, x + y


def _numbers(tensor, absent):
    return absent if tensor is None else np.asarray(tensor.detach().tolist())


def _forward(results, x, y, power):
    ran.append("forward")
    a, b = _numbers(x, None), _numbers(y, 1)
    for result, values in zip(results, (a**power * b, a + b, power * a ** (power - 1)), strict=True):
        result.copy_(torch.as_tensor(values))


def _backward(results, saved):
    ran.append("backward")
    (x, y, power), (slope,), (product, total) = saved.inputs, saved.outputs, (_numbers(g, 0) for g in saved.grads)
    found = product * _numbers(slope, None) * _numbers(y, 1) + total, product * _numbers(x, None) ** power + total
    for result, values in zip(results, found, strict=True):
        result.copy_(torch.as_tensor(values))


def _plan_forward(plan, x, y, power):
    results = tuple(plan.empty_like(x) for _ in range(3))
    plan.call(_forward, results, x, y, power)
    return results


def _plan_backward(plan, saved):
    results = [plan.empty_like(saved.inputs.x) for _ in range(2)]
    plan.call(_backward, results, saved)
    return {"x": results[0], "y": results[1]}


def _check(x, y, power):
    if y is not None and x.shape != y.shape:
        raise ValueError("shapes differ")


sample = Operator(
    "dispatch_sample",
    "Tensor x, Tensor? y, int power",
    outputs=3,
    differentiable=2,
    check=_check,
    reference=plain,
    allocate=lambda x, y, power: tuple(torch.empty_like(x) for _ in range(3)),
    forward=_plan_forward,
    backward=_plan_backward,
)


def loss(x, y, function=sample):
    product, total, *_ = function(x, y, 3)
    return (product.sin() + total.cos()).sum()


def plain_loss(x, y):
    return loss(x, y, plain)


def value_and_gradients(function, *inputs):
    value = function(*inputs)
    return value, *torch.autograd.grad(value, inputs)


@pytest.fixture
def inputs():
    """Plans exist for them already, so each test also shows that a plan's guard lets its case pass by."""
    inputs = tuple(torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    loss(*(tensor.detach() for tensor in inputs))
    value_and_gradients(loss, *inputs)
    ran.clear()
    return inputs


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


class Tagged(torch.Tensor):
    pass


class Loss(torch.nn.Module):
    def forward(self, x, y):
        return loss(x, y)


@pytest.mark.parametrize(
    "function",
    [
        loss,
        lambda x, y: checkpoint(loss, x, y, use_reentrant=False),
        lambda x, y: loss(x.as_subclass(Tagged), y).as_subclass(torch.Tensor),
        lambda x, y: torch.compile(loss, fullgraph=True, backend="aot_eager")(x, y),
        lambda x, y: torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)(x, y),
        lambda x, y: torch.compile(loss, fullgraph=True, backend="eager")(x, y),
    ],
    ids=["eager", "checkpoint", "subclass", "compile", "dynamic", "dynamo"],
)
def test_these_run_the_kernels(inputs, function):
    assert_close(value_and_gradients(function, *inputs), value_and_gradients(plain_loss, *inputs))
    assert set(ran) == {"forward", "backward"}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_gradient_no_node(inputs, context):
    with context():
        assert sample(*inputs, 3)[0].grad_fn is None
    assert ran == ["forward"]


def test_gradients_of_every_order_and_mode(inputs):
    def function(x, y):
        return sample(x, y, 3)[:2]

    batched = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


def test_one_tensor_in_two_places_or_none(inputs):
    x, _ = inputs
    for function in (lambda x: sample(x, x, 3)[0], lambda x: sample(x, x * 2, 3)[0], lambda x: sample(x, None, 3)[1]):
        assert torch.autograd.gradcheck(function, x)
        assert torch.autograd.gradgradcheck(function, x)


def test_a_differentiated_backward_of_an_output_that_ignores_the_wanted_input(inputs):
    ignoring = Operator(
        "dispatch_ignoring",
        "Tensor x, Tensor y",
        outputs=2,
        differentiable=2,
        check=lambda x, y: None,
        reference=lambda x, y: (x * 2, y * 2),
        allocate=lambda x, y: (torch.empty_like(x), torch.empty_like(y)),
        forward=lambda plan, x, y: (plan.empty_like(x), plan.empty_like(y)),
        backward=None,
    )
    x, y = inputs
    assert torch.autograd.grad(ignoring(x, y.detach())[1].sum(), x, create_graph=True, allow_unused=True) == (None,)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacfwd,
        torch.func.hessian,
        torch.func.vmap,
        torch.func.functionalize,
        lambda f: torch.func.vmap(torch.func.grad(f)),
        lambda f: torch.compile(torch.func.grad(f), fullgraph=True, backend="aot_eager"),
        lambda f: torch.compile(torch.func.vmap(f), fullgraph=True, backend="aot_eager"),
    ],
    ids=["grad", "jacfwd", "hessian", "vmap", "functionalize", "vmap-grad", "compiled-grad", "compiled-vmap"],
)
def test_torch_func(inputs, transform):
    inputs = [tensor.detach() for tensor in inputs]
    assert_close(transform(loss)(*inputs), transform(plain_loss)(*inputs))


def test_vmap_over_a_backward_that_was_recorded_outside_it(inputs):
    def jacobian(function):
        product = function(*inputs, 3)[0]
        rows = torch.eye(6, dtype=torch.float64).view(6, 2, 3)
        return torch.func.vmap(lambda row: torch.autograd.grad(product, inputs, row, retain_graph=True))(rows)

    assert_close(jacobian(sample), jacobian(plain))


def test_a_dual_gradient_through_a_backward_that_was_recorded_before(inputs):
    def tangent(function):
        product = function(*inputs, 3)[0]
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones_like(product), torch.full_like(product, 2))
            return forward_ad.unpack_dual(torch.autograd.grad(product, inputs[0], dual)[0]).tangent

    assert_close(tangent(sample), tangent(plain))


def test_a_tensor_that_escaped_from_torch_func(inputs):
    escaped = []
    torch.func.grad(lambda x: (escaped.append(x), x.sum())[1])(inputs[0].detach())
    assert_close(loss(escaped[0], inputs[1]), plain_loss(*inputs))


def test_a_gradient_that_is_only_said_to_be_zero(inputs):
    x, y = inputs
    sample(x, y, 3)[0].backward(torch._efficientzerotensor(x.shape, dtype=x.dtype))
    assert ran == ["forward"]
    assert not x.grad.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_holds_standard_operators(inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Loss(), inputs), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "fusewright" not in str(traced.inlined_graph)
    assert_close(traced(inputs[1], inputs[0]), plain_loss(inputs[1], inputs[0]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_standard_operators(inputs, strict):
    program = torch.export.export(Loss(), inputs, strict=strict)
    assert not any("fusewright" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(inputs[1], inputs[0]), plain_loss(inputs[1], inputs[0]))


@pytest.mark.parametrize("options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str)
def test_make_fx_records_the_call(inputs, options):
    graph = make_fx(lambda x, y: loss(x, y), **options)(*inputs)
    assert_close(graph(inputs[1], inputs[0]), plain_loss(inputs[1], inputs[0]))


def test_a_dispatch_mode_sees_both_kernels(inputs):
    with Recorder() as recorder:
        found = value_and_gradients(loss, *inputs)
    assert_close(found, value_and_gradients(plain_loss, *inputs))
    assert {"fusewright.dispatch_sample.default", "fusewright.dispatch_sample_backward.default"} <= set(recorder.names)


def test_a_subclass_with_its_own_operators_gets_the_reference(inputs):
    x, y = (tensor.detach() for tensor in inputs)
    found = loss(TwoTensor(x, y), TwoTensor(y, x))
    assert_close((found.a, found.b), (plain_loss(x, y), plain_loss(y, x)))
    assert not ran


def test_compiled_code_keeps_the_reference_for_such_a_subclass(inputs):
    x, y = (tensor.detach() for tensor in inputs)
    found = torch.compile(loss, fullgraph=True, backend="aot_eager")(TwoTensor(x, y), TwoTensor(y, x))
    assert_close((found.a, found.b), (plain_loss(x, y), plain_loss(y, x)))
    assert not ran


def test_tensors_without_data(inputs):
    with torch._subclasses.FakeTensorMode() as mode:
        assert value_and_gradients(loss, *map(mode.from_tensor, inputs))[1].shape == (2, 3)
    assert sample(*(tensor.to("meta") for tensor in inputs), 3)[0].is_meta
    assert not ran


def test_the_registered_operator(inputs):
    torch.library.opcheck(sample.registered, (*inputs, 3))
    with pytest.raises(ValueError, match="shapes differ"):
        sample.registered(inputs[0], inputs[1][0], 3)


def test_compiled_autograd(inputs):
    value = loss(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        value.backward()
    assert_close([tensor.grad for tensor in inputs], value_and_gradients(plain_loss, *inputs)[1:])


def test_a_caller_that_dynamo_gives_up_on(inputs):
    skipped = torch.compiler.disable(loss, recursive=False)

    @torch.compile(backend="aot_eager")
    def step(x, y):
        skipped(x, y).backward()

    step(*inputs)
    assert_close([tensor.grad for tensor in inputs], value_and_gradients(plain_loss, *inputs)[1:])


def test_outputs_may_change_in_place_and_inputs_may_not(inputs):
    x, y = inputs
    sample(x, y, 3)[1].mul_(2).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
    value = loss(x, y)
    x.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


def test_the_slow_path_is_reported_once(inputs, caplog, monkeypatch):
    monkeypatch.setattr(dispatch, "_reported", set())
    with caplog.at_level(logging.INFO, "fusewright"):
        loss(*inputs)
        for _ in range(2):
            torch.func.grad(loss)(*inputs)
    assert caplog.messages == ["dispatch_sample uses its reference in plain torch, because it runs under torch.func."]


@every_hold
def test_what_another_thread_does_changes_nothing(inputs, hold):
    with another_thread(hold):
        assert not dispatch.is_intercepted(inputs)
        assert dispatch.are_ordinary(inputs)
        found = value_and_gradients(loss, *inputs)
    assert ran == ["forward", "backward"]
    assert_close(found, value_and_gradients(plain_loss, *inputs))


def test_modes_that_overlap_leave_no_trace(inputs, monkeypatch):
    for flag in [name for name in vars(torch.utils._python_dispatch) if name.startswith("_is_in_")]:
        monkeypatch.setattr(torch.utils._python_dispatch, flag, getattr(torch.utils._python_dispatch, flag))
    first = Recorder().__enter__()
    with another_thread(inside_a_context(Recorder)):
        first.__exit__(None, None, None)
    assert dispatch.are_ordinary(inputs)


@pytest.mark.parametrize("parameters", ["Tensor x, int k=1", "Tensor x, *, int k", "Tensor"])
def test_a_parameter_is_a_type_and_a_name(parameters):
    with pytest.raises(ValueError, match="a type and a name"):
        Schema(parameters, 1, None, False)


def test_inputs_that_were_swapped_before_the_backward(inputs):
    value = loss(*inputs)
    for tensor in inputs:
        tensor.data = torch.zeros(7, dtype=torch.float64)
    with pytest.raises(ValueError, match="have changed since its forward pass"):
        value.backward()


def _scaled(tensors, shifts, factors):
    return tuple(
        factor * t * t + (0 if s is None else s) for t, s, factor in zip(tensors, shifts, factors, strict=True)
    )


def _plan_scaled(plan, tensors, shifts, factors):
    results = [plan.empty_like(tensor) for tensor in tensors]
    plan.call(lambda into, *call: torch._foreach_copy_(into, _scaled(*call)), results, tensors, shifts, factors)
    return results


def _plan_scaled_backward(plan, saved):
    found = {"tensors": [], "shifts": []}
    for tensor, factor, grad in zip(saved.inputs.tensors, saved.inputs.factors, saved.grads, strict=True):
        found["tensors"].append(grad and plan.empty(tensor.shape, tensor.dtype))
        found["shifts"].append(grad and plan.copy(plan.empty_like(grad), grad))
        if grad:
            plan.call(lambda into, t, f, g: into.copy_(2 * f * t * g), found["tensors"][-1], tensor, factor, grad)
    return found


scaled = Operator(
    "dispatch_lists",
    "Tensor[] tensors, Tensor?[] shifts, int[] factors",
    outputs=None,
    check=lambda *_: None,
    reference=_scaled,
    allocate=lambda tensors, *_: tuple(map(torch.empty_like, tensors)),
    forward=_plan_scaled,
    backward=_plan_scaled_backward,
)


def _plan_cube(plan, x, needs_gradient):
    cube, square = plan.empty_like(x), plan.empty_like(x) if needs_gradient else None
    plan.call(lambda cube, square, x: (cube.copy_(x**3), square is None or square.copy_(x * x)), cube, square, x)
    return cube, None, square


def _plan_cube_backward(plan, saved):
    assert saved.grads[1] is None
    grad = plan.empty_like(saved.inputs.x)
    plan.call(lambda into, square, grad: into.copy_(3 * square * grad), grad, saved.outputs[0], saved.grads[0])
    return {"x": grad}


cube = Operator(
    "dispatch_saving",
    "Tensor x",
    outputs=3,
    differentiable=2,
    check=lambda x: None,
    reference=lambda x: (x**3, None),
    allocate=lambda x, needs_gradient: (torch.empty_like(x), None, torch.empty_like(x) if needs_gradient else None),
    forward=_plan_cube,
    backward=_plan_cube_backward,
    saves=True,
)


def _under_a_mode(function):
    def run(*inputs):
        with Recorder():
            return function(*inputs)

    return run


ROUTES = {
    "eager": lambda f: f,
    "mode": _under_a_mode,
    "compile": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_lists_with_gaps_repeats_and_unused_results(inputs, route):
    def total(x, y, function=scaled):
        first, _, third, fourth = function([x.T, y, x, x.detach()], [None, x, y, y], [2, 3, 4, 5])
        return first.sin().sum() + third.cos().sum() + fourth.sum()

    assert_close(
        value_and_gradients(route(total), *inputs), value_and_gradients(lambda *a: total(*a, _scaled), *inputs)
    )
    assert torch.autograd.gradgradcheck(total, inputs)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_results_of_none_and_values_saved_only_for_a_gradient(inputs, route):
    x, run = inputs[0], route(lambda x: cube(x))
    assert run(x.detach())[1:] == (None, None)
    assert run(x)[1] is None
    assert_close(torch.autograd.grad(run(x)[0].sum(), x)[0], 3 * x * x)
    assert torch.autograd.gradgradcheck(lambda x: cube(x)[0], x)


def test_a_graph_captured_without_gradients_can_be_differentiated(inputs):
    x = inputs[0]
    graph = make_fx(lambda x: cube(x)[0])(x.detach())
    assert_close(torch.autograd.grad(graph(x).sum(), x)[0], 3 * x * x)
