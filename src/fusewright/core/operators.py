"""One operator, four ways to run it, and the choice between them.

| the call | runs |
| --- | --- |
| is ordinary, on the CPU | its plan, which also records an autograd node where one is needed |
| is ordinary, on a GPU | the GPU's kernels, and records the same node |
| is under `torch.compile` or a dispatch mode, or has a tensor subclass | the registered operator |
| meets an obstacle: a device without kernels, `torch.func`, forward mode, tracing | the reference |
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from fusewright.core.arguments import Gradients, Results, Saved, Schema, blanked, filled, tensors_in, those
from fusewright.core.dispatch import (
    are_ordinary,
    needs_gradient,
    needs_registered_operator,
    obstacle,
    report_slow_path,
    untraced,
)
from fusewright.core.gpu import serves, why_no_kernels
from fusewright.core.internals import direct_apply, dispatch_mode_count, dual_level_is_open
from fusewright.core.plans import Plan, Plans
from fusewright.core.registration import Registration

__all__ = ["Gradients", "Node", "Operator", "Results", "Saved", "Unplanned"]


class Unplanned(NamedTuple):
    """Both passes as functions of real tensors."""

    forward: Callable[..., Results]
    backward: Callable[[Saved], Gradients]


class Operator:
    """Makes kernels an ordinary torch operator. `operator(*arguments)` returns a tuple.

    Args:
        parameters: the argument list of a torch schema. It may have `Tensor?`, `Tensor[]` and `Tensor?[]`.
        outputs: how many results there are, or None where that varies. A result may be None.
        differentiable: how many of them, from the first, carry gradients; by default all. The rest are saved.
        check: raises for bad arguments. It runs before all else, except for a call that fits an earlier plan.
        reference: the leading results, at least the differentiable ones, in plain torch.
        allocate: the results unset, in plain torch. `torch.compile` calls it with symbolic sizes.
        forward: the planner `forward(plan, *arguments)`, which returns the results.
        backward: the planner `backward(plan, saved)`, which returns the gradients, in any layout.
        gpu: the passes for CUDA and ROCm devices.
        saves: `allocate` and both `forward`s take one more argument, which says whether a backward pass may follow.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        *,
        outputs: int | None,
        differentiable: int | None = None,
        check: Callable[..., object],
        reference: Callable[..., Results],
        allocate: Callable[..., Results],
        forward: Callable[..., Results],
        backward: Callable[[Plan, Saved], Gradients],
        gpu: Unplanned | None = None,
        saves: bool = False,
    ) -> None:
        self.name, self.reference, self._check, self._allocate = name, reference, check, allocate
        self._forward, self._backward, self._gpu = forward, backward, gpu
        self.schema = Schema(parameters, outputs, differentiable, saves)
        self._plans = Plans(self._plan_call)
        self._forward_plans = Plans(forward, self._check_forward)
        self._backward_plans = Plans(self._plan_backward, self._check_backward)
        self._record = _autograd_function(name)
        self._registration = Registration(
            name,
            self.schema,
            gpu=gpu is not None,
            allocate=allocate,
            forward=self.forward,
            backward=self._backward_by_kernels,
            gradients=self.gradients,
        )
        self.registered = self._registration.operator

    def __call__(self, *arguments: Any) -> Results:
        if not (is_dynamo_compiling() or dispatch_mode_count() or dual_level_is_open()):  # guards see all else
            if (results := self._plans.last(arguments)) is not NotImplemented:
                return results
            if (results := self._plans.replay(arguments)) is not NotImplemented:
                return results
        untraced(self._check, *arguments)
        tensors = tensors_in(arguments)
        if not are_ordinary(tensors, self._gpu is not None):
            if reason := obstacle(tensors, self._gpu is not None):
                report_slow_path(self.name, reason)
                return self.reference(*arguments)
            return self._registration.forward(arguments, needs_gradient(tensors))
        if not (self._gpu and serves(tensors[0])):
            return self._plans(*arguments)
        flags = [needs_gradient((tensor,)) for tensor in tensors]
        with torch.no_grad():
            results = self._gpu.forward(*arguments, *self.schema.flag(any(flags)))
        if any(flags):
            self._record(*Node(self, arguments, flags).recording(tensors, results))
        return results

    def forward(self, *arguments: Any) -> Results:
        """The kernels alone, on ordinary tensors, with no autograd. With `saves`, that argument comes last."""
        if not (self._gpu and serves(first := tensors_in(arguments)[0])):
            return self._forward_plans(*arguments)
        self._check_forward(*arguments)
        with torch.no_grad():
            if first.is_cuda and (reason := why_no_kernels(first.device.index)):
                report_slow_path(self.name, reason)  # a program that was traced elsewhere
                return self.reference(*arguments[: len(self.schema.names)])
            return self._gpu.forward(*arguments)

    def gradients(self, saved: Saved) -> list[Any]:
        """The backward pass, by whichever way suits it: a gradient or None for each wanted tensor, in order."""
        if not tensors_in(saved.grads):
            return saved.in_order({})
        tensors = tensors_in(saved)
        reason = "its backward is being differentiated" if torch.is_grad_enabled() else None
        if reason := reason or obstacle(tensors, self._gpu is not None):
            report_slow_path(self.name, reason)
            return self._backward_by_reference(saved)
        if needs_registered_operator(tensors):
            return self._registration.backward(saved)
        return self._backward_by_kernels(saved)

    def _plan_call(self, plan: Plan, *arguments: Any) -> Results:
        tensors = tensors_in(arguments)
        flags = [plan.needs_gradient(tensor) for tensor in tensors]
        results = tuple(self._forward(plan, *arguments, *self.schema.flag(any(flags))))
        if any(flags):
            plan.call(self._record, *Node(self, arguments, flags).recording(tensors, results), detached=False)
        return results

    def _plan_backward(self, plan: Plan, saved: Saved) -> list[Any]:
        return saved.in_order(self._backward(plan, saved))

    def _check_forward(self, *arguments: Any) -> None:
        self._check(*arguments[: len(self.schema.names)])

    def _check_backward(self, saved: Saved) -> None:
        """A hook, or a write to `.data`, may have brought back other tensors than were saved."""
        self._check(*saved.inputs)
        results = self._allocate(*saved.inputs, *self.schema.flag(True))
        for found, result in zip((*saved.grads, *saved.outputs), results, strict=True):
            if found is not None and result is not None and (found.shape, found.dtype) != (result.shape, result.dtype):
                raise ValueError(
                    f"the inputs of {self.name} have changed since its forward pass: a result of {found.dtype} "
                    f"{tuple(found.shape)} does not fit them, as they give {result.dtype} {tuple(result.shape)}"
                )

    def _backward_by_kernels(self, saved: Saved) -> list[Any]:
        if self._gpu and serves(tensors_in(saved.inputs)[0]):
            self._check_backward(saved)
            return saved.in_order(self._gpu.backward(saved))
        return self._backward_plans(saved)

    def _backward_by_reference(self, saved: Saved) -> list[Any]:
        create_graph, flags = torch.is_grad_enabled(), saved.flags()
        with torch.enable_grad():
            # An alias of its own keeps apart arguments that are, or come from, one tensor.
            tensors = [
                (t.view_as(t) if t.requires_grad else t.detach().requires_grad_()) if wanted else t
                for t, wanted in zip(tensors_in(saved.inputs), flags, strict=True)
            ]
            results = self.reference(*filled(saved.inputs, tensors))
        used = [grad is not None and result.requires_grad for result, grad in zip(results, saved.grads, strict=False)]
        outputs, grads, inputs = those(results, used), those(saved.grads, used), those(tensors, flags)
        return list(torch.autograd.grad(outputs, inputs, grads, create_graph=create_graph, allow_unused=True))


class Node:
    """What the autograd nodes of all calls with one plan share: the settings, and the plans of their backward pass."""

    def __init__(self, operator: Operator, arguments: Sequence[Any], flags: Sequence[bool]) -> None:
        """`flags` says, for each tensor among the arguments, whether it needs a gradient."""
        settings = blanked(arguments)

        def saved(tensors: Results, grads: Results) -> Saved:
            return operator.schema.saved(filled(settings, tensors), tensors[len(flags) :], grads, flags)

        # Bound methods would make a cycle, and a dropped plan would then wait for a full garbage collection.
        self._plans = Plans(
            lambda plan, *passed: (None, *operator._plan_backward(plan, saved(*passed))),
            lambda *passed: operator._check_backward(saved(*passed)),
        )
        self._operator, self._flags, self._saved = operator, flags, saved

    def recording(self, tensors: Sequence[Any], results: Results) -> tuple[Any, ...]:
        """The arguments of the autograd function. Differentiable results aren't saved, so they may change in place."""
        differentiable, outputs = self._operator.schema.split(results)
        return (self, differentiable, (*tensors, *outputs)), *those(tensors, self._flags)

    def differentiate(self, tensors: Results, grads: Results) -> Results:
        """None, and then the wanted gradients. `tensors` are those among the arguments, and then the saved results."""
        is_plain = not (is_dynamo_compiling() or dispatch_mode_count() or dual_level_is_open())
        if is_plain and (found := self._plans.last((tensors, grads))) is not NotImplemented:
            return found
        present = tensors_in((tensors, grads))
        if not torch.is_grad_enabled() and are_ordinary(present) and tensors_in(grads) and not self._on_gpu(tensors):
            return self._plans(tensors, grads)
        return None, *self._operator.gradients(self._saved(tensors, grads))

    def _on_gpu(self, tensors: Results) -> bool:
        return self._operator._gpu is not None and serves(tensors[0])


def _autograd_function(name: str) -> Callable[..., Any]:
    """It attaches a node to results that exist already. The tuple hides them from autograd until they are returned."""

    def forward(ctx: Any, recording: tuple[Node, Results, Results], *inputs: Any) -> Results:
        ctx.node, results, ctx.to_save = recording  # what `save_for_backward` does, without its Python frame
        ctx.materialize_grads = False
        return results

    def backward(ctx: Any, *grads: Any) -> Results:
        return ctx.node.differentiate(ctx.saved_tensors, grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return direct_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))
