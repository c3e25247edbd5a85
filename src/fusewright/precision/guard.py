"""The check on calls, by which each module of a rescaled model gives its callers what it gave before.

Every changed module, and every module above one, has a `Guard` as its `forward`. The outermost guard of a call looks
up the verdict for that form of call, and converts the arguments and the result. Those inside it pass straight on.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusewright.core.internals import (
    constant_under_dynamo,
    dispatch_mode_count,
    dynamo_trace,
    forward_pre_hooks_of,
    hide_from_dynamo,
    is_in_backward,
    is_jit_tracing,
    is_symbolic_tracing,
    tree_leaves,
)
from fusewright.precision.compiled import Premises, adapt_trace, check_trace, tie_to_weights
from fusewright.precision.following import Verdict, follow
from fusewright.precision.forms import convert, form, is_cache, pack, unpack
from fusewright.precision.hooks import UserHook, user_hooks
from fusewright.precision.records import Record, record_of, records
from fusewright.precision.replicas import (
    UNCHECKED,
    Batch,
    check_model,
    is_concrete,
    is_dense_float,
    replicate,
    running,
    tensors_in,
    verdict_around,
)
from fusewright.precision.watching import Watch, check_weights, note_rehearsal, structure, switches
from fusewright.precision.writers import admit_optimisers, own_writes, sealed_buffers

T = TypeVar("T")

_NO_CALL = "no call"
_MOST_VERDICTS = 256
_CACHE_MARK = "_filled_by_rescaled_model"
_NO_FX = "`torch.fx` can't check a call of a rescaled model. Trace the original, and rescale that."
_NO_HOOKS = "A hook inside a rescaled model would see scaled values in compiled code. Remove it first."
_checking = threading.Lock()  # a rehearsal sets process-wide flags of torch's, and takes them back


class Guard:
    """Pickles name this class."""

    __slots__ = ("__dict__", "__weakref__", "_around", "inner", "module")

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, vars(module).get("forward")
        self.frozen: nn.Module | None = None  # a twin to judge by, where the module itself is rewritten by a compiler
        self._forget()

    def _forget(self) -> None:
        self._watch: Watch | None = None
        self._premises: set[Premises] = set()  # of the frames that Dynamo has compiled
        self._structure: list[Any] = []
        self._verdicts: dict[Any, Verdict] = {}
        self._around: Any = _NO_CALL  # the verdict of the call around its last one

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "inner": self.inner, "frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.inner, self.frozen = state["module"], state["inner"], state["frozen"]
        self._forget()
        admit_optimisers(self.module)

    @property
    def __wrapped__(self) -> Any:
        """Libraries read a forward's signature."""
        return self.inner or type(self.module).forward.__get__(self.module)

    __name__ = "forward"

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._traced(args, kwargs)
        around, module = verdict_around.get(), self.module
        if around is self._around and self.inner is None:  # nearly every call, so it touches little memory
            return type(module).forward(module, *args, **kwargs)
        if around is UNCHECKED or (around is not None and module in around.reached):
            self._around = around
            return self.forward(*args, **kwargs)
        if around is not None and module in around.unreached:
            running.recheck(around, module)
            return self.forward(*args, **kwargs)
        if self.is_recomputed():
            with own_writes(sealed_buffers(module.modules())):
                return _within(self._around, self.forward, *args, **kwargs)
        self._around = _NO_CALL
        return self._outermost(Batch(args, kwargs))

    def is_recomputed(self) -> bool:
        """Whether a checkpoint is running it again, on values from inside a call that has returned."""
        return not is_dynamo_compiling() and self._around is not _NO_CALL and is_in_backward()

    def _outermost(self, call: Batch) -> Any:
        verdict = self._verdict(call)
        watch = None if self.frozen is not None else self._watch
        if verdict.scales_cache:
            _check_caches(call)
        args = convert(call.args, verdict.boundary.args, "An argument")
        kwargs = convert(call.kwargs, verdict.boundary.kwargs, "An argument")
        recheck, running.recheck = running.recheck, partial(self._recheck, call)
        try:
            result = _within(verdict, self.forward, *args, **kwargs)
        finally:
            running.recheck = recheck
            if watch and _is_recorded():
                _apart(watch.note_own_writes)
            elif watch:
                watch.note_own_writes()

        leaves = tree_leaves(result)
        if len(leaves) != len(verdict.boundary.result):  # a setting, such as `config.output_hidden_states`, has changed
            verdict = self._verdict(call, again=True)
        for cache in filter(is_cache, leaves) if verdict.scales_cache else ():
            setattr(cache, _CACHE_MARK, True)
        return convert(result, verdict.boundary.result, f"A result of {type(self.module).__name__}", -1)

    def _recheck(self, call: Batch, verdict: Verdict, entered: nn.Module) -> None:
        """The call's values have led it into a module that neither the plan's inputs nor its own rehearsal reached."""
        try:
            found = self._verdict(call, again=True)
        except (RuntimeError, IndexError):  # the call has already changed its arguments
            found = verdict
        if entered not in found.reached or found.boundary != verdict.boundary:
            raise ValueError(
                f"This call reaches a {type(entered).__name__} that the inputs of `rescale` never did, where its "
                "scale can't be checked. Undo the plan and rescale again with such a call among the inputs."
            )
        verdict.reached |= found.reached

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.frozen is None:
            adapt_trace(Guard)
        if running.inside:
            return self.forward(*args, **kwargs)
        tensors: list[Tensor] = []
        packed = pack((args, kwargs), tensors)
        refusal, *boundary = _judge_once(self, packed, *tensors)
        if refusal:
            raise ValueError(refusal)
        args, kwargs = convert(args, boundary[0], ""), convert(kwargs, boundary[1], "")
        return convert(_within(UNCHECKED, self.forward, *args, **kwargs), boundary[2], "", -1)

    @hide_from_dynamo
    def _verdict(self, call: Batch, again: bool = False) -> Verdict:
        if not (again or _is_recorded()) and (watch := self._valid_watch()):
            verdict = self._verdicts.get((self.module.training, watch.switches, form(call)))
            if verdict is not None and not verdict.depends_on_values:
                return verdict
        return _apart(self._judge, call, again)

    def _judge(self, call: Batch, again: bool) -> Verdict:
        module = self.frozen.train(self.module.training) if self.frozen is not None else self.module
        if any(isinstance(leaf, torch.fx.Proxy) for leaf in tree_leaves(call)):
            raise ValueError(_NO_FX)
        if (found := structure(module)) != self._structure or (self._zeros() and not self._valid_watch()):
            self._structure, self._verdicts = found, {}
        self._watch = None
        check_weights(module)

        key = self.module.training, switches(module), form(call)
        if again or key not in self._verdicts or self._verdicts[key].depends_on_values:
            verdict = self._adopted(follow(module, call, self.method), module)
            note_rehearsal(module, verdict.written)
            if (earlier := self._verdicts.get(key)) and earlier.boundary == verdict.boundary:
                verdict.reached |= earlier.reached
            verdict.reached |= {part for _, part, record in records(self.module) if not record.is_unreached}
            verdict.unreached = {part for _, part, _ in records(self.module)} - verdict.reached
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts = {}
            self._verdicts[key] = verdict
        watch = Watch(module, self._zeros())
        self._watch = watch if watch.is_concrete else None
        return self._verdicts[key]

    def _adopted(self, verdict: Verdict, judged: nn.Module) -> Verdict:
        if self.frozen is not None:
            own = dict(self.module.named_modules())
            twins = {part: own[name] for name, part in judged.named_modules() if name in own}
            verdict.reached = {twins[part] for part in verdict.reached if part in twins}
            verdict.hooked = {twins[part]: each for part, each in verdict.hooked.items() if part in twins}
        known = (record_of(self.module) or Record()).hooks
        for part in self.module.modules():
            for table, key in user_hooks(part):
                if key not in known and not isinstance(table[key], Unscaled):
                    table[key] = Unscaled(table[key], is_before=table is forward_pre_hooks_of(part))
        return verdict

    def _valid_watch(self) -> Watch | None:
        watch = self._watch
        if watch is None or self.frozen is not None:
            return watch
        return watch if watch.has_same_modules() and watch.has_same_weights() else None

    def _zeros(self) -> set[str]:
        return {name for verdict in self._verdicts.values() for name in verdict.zeros}


class MethodGuard(Guard):
    """Stands for another method than `forward`, which a plan was made for. Pickles name this class."""

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__(module)
        self.method = method

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"method": self.method}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.method = state["method"]

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), self.method).__get__(self.module)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._traced(args, kwargs)
        around = verdict_around.get()
        if around is UNCHECKED or (around is not None and self.module in around.reached):
            return self.forward(*args, **kwargs)
        return self._outermost(Batch(args, kwargs))


class ReaderGuard(MethodGuard):
    """Stands for a method that may read its module's scaled weights, such as `forward_features`. Pickles name it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_inner = running.inside if is_dynamo_compiling() else verdict_around.get() is not None
        if is_inner or not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            return self.forward(*args, **kwargs)  # without a tensor it manages the module, and must not be rehearsed
        return super().__call__(*args, **kwargs)


def module_and_method(model: Any) -> tuple[nn.Module, str]:
    """Of a module, or of a bound method such as `vae.decode`."""
    method = "forward"
    if isinstance(model, Guard):
        model, method = model.module, model.method
    elif isinstance(model, MethodType) and isinstance(model.__self__, nn.Module):
        # A decorator may have given the function another name.
        names = [name for kind in type(model.__self__).__mro__ for name, f in vars(kind).items() if f is model.__func__]
        names = [name for name in names if getattr(type(model.__self__), name) is model.__func__]
        if not names:
            raise TypeError(f"{model.__name__} must be a method of {type(model.__self__).__name__}'s own class")
        model, method = model.__self__, "forward" if {"forward", "__call__"} & {*names} else names[0]
    check_model(model)
    return model, method


class Unscaled(UserHook):
    """Shows a hook the values that it would see in the original model. Pickles name this class."""

    def __init__(self, hook: Any, is_before: bool) -> None:
        super().__init__(hook)
        self.is_before = is_before

    def __call__(self, module: nn.Module, *sides: Any) -> Any:
        around = None if is_dynamo_compiling() else verdict_around.get()
        boundary = None if around is None or around is UNCHECKED else around.hooked.get(module)
        if boundary is None:
            return _within(None, self.hook, module, *sides)

        what = f"A value that a hook on {type(module).__name__} reads"
        exponents = boundary[: len(sides)] if self.is_before else (*boundary[: len(sides) - 1], boundary.result)
        plain = [convert(side, each, what, -1) for side, each in zip(sides, exponents, strict=True)]
        returned = _within(None, self.hook, module, *plain)
        # What it was shown goes back too, since it may have written into that.
        if not self.is_before:
            return convert(plain[-1] if returned is None else returned, boundary.result, what)
        if len(sides) == 2:
            return tuple(convert(*pair, what) for pair in zip(returned or plain, exponents, strict=True))
        returned = plain[0] if returned is None else returned
        return convert(returned if isinstance(returned, tuple) else (returned,), boundary.args, what)


def refuse_scripting() -> None:
    """`torch.jit.script` calls this first. Pickles name it."""
    raise ValueError("`torch.jit.script` would drop a rescaled model's check on calls. Trace or export it instead.")


def name_unless_traced(name: str) -> str:
    """torch.fx goes round its root's guard, and would read scaled tensors as they are. Pickles name this."""
    if is_symbolic_tracing():
        raise ValueError(_NO_FX)
    return name


def freeze_guards(model: nn.Module) -> list[nn.Module]:
    """Let a compiler rewrite its private copy. Calls are judged by a twin of it, whose modules are returned."""
    guards = {name: record.guard for name, _, record in records(model) if record.guard and record.guard.frozen is None}
    if not guards:
        return []
    twin = replicate(model, lambda stored: stored.tensor)
    for name, guard in guards.items():
        guard.frozen = twin.get_submodule(name)
    return list(twin.modules())


def _within(verdict: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if is_dynamo_compiling():  # a traced call has no verdict to guard on
        inside, running.inside = running.inside, verdict is not None
        try:
            return function(*args, **kwargs)
        finally:
            running.inside = inside
    token, inside, running.inside = verdict_around.set(verdict), running.inside, verdict is not None
    try:
        return function(*args, **kwargs)
    finally:
        verdict_around.reset(token)
        running.inside = inside


@constant_under_dynamo
def _judge_once(guard: Guard, packed: Any, *tensors: Tensor) -> tuple[Any, ...]:
    """Dynamo calls this as it traces, and keeps the result as a constant."""
    trace = dynamo_trace() if guard.frozen is None else None
    zeros = [*guard._zeros()]  # a refusal may be for one of these
    try:
        verdict = _apart(lambda: guard._judge(Batch(*unpack(packed, iter(tensors))), True))
        if verdict.hooked:
            raise ValueError(_NO_HOOKS)
        zeros = verdict.zeros
        if trace:
            check_trace(trace, guard.module, zeros, verdict.written)
    except ValueError as error:
        return str(error), (), (), ()
    finally:
        if trace:
            tie_to_weights(trace, Premises(guard.module, zeros), guard._premises)
    return "", *verdict.boundary


def _is_recorded() -> bool:
    return is_jit_tracing() or dispatch_mode_count() > 0


def _apart(function: Callable[..., T], *args: Any) -> T:
    """On a new thread, where none of the caller's modes, transforms or tracers sees it."""
    with _checking, ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def _check_caches(call: Batch) -> None:
    for cache in filter(is_cache, tree_leaves(call)):
        filled = (tensor.any() for tensor in tensors_in(cache) if is_dense_float(tensor) and is_concrete(tensor))
        if not hasattr(cache, _CACHE_MARK) and any(filled):
            raise ValueError(
                "The rescaled model keeps scaled values in its cache, and did not fill this one. Let it fill its own, "
                "or rescale with `use_cache=True` among the inputs."
            )
