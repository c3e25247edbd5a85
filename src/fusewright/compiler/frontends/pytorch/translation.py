"""Runs an fx graph on fake tensors, and builds the typed graph from the ATen operators that it reaches."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.compiler.errors import ShapeError, UnsupportedError
from fusewright.compiler.frontends.pytorch import layers, movement, transformers  # noqa: F401, as importing them fills the table
from fusewright.compiler.frontends.pytorch.aliases import Alias
from fusewright.compiler.frontends.pytorch.recurrent import LAYERS
from fusewright.compiler.frontends.pytorch.symbols import SYMBOLIC, Symbols
from fusewright.compiler.frontends.pytorch.table import RULES, Declined, Rule, Site, Untranslatable
from fusewright.compiler.graph import ops
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Type, Value, map_attribute
from fusewright.core import internals
from fusewright.core.internals import FakeTensor, TorchDispatchMode, is_alias_of, schema_of, tree_leaves

_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")  # arguments that change no value
_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = {*_REAL, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_ANNOTATIONS = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size")
_DEPENDENT_ON_STRIDES = ("aten::as_strided", "aten::_reshape_alias", "aten::set_", "aten::resize")


class Translation(TorchDispatchMode):
    """Give it the inputs and constants, `run` it, and finish `g` with the values of the results.

    It sits below autograd, where `linear` and `layer_norm` still arrive whole. An operator takes its rule, or else
    torch's decomposition if all of that has rules, or else becomes a call into torch.
    """

    def __init__(self, fake_mode: Any, calls_torch: bool = True, g: Builder | None = None) -> None:
        super().__init__()
        self.g, self._fake_mode, self._calls_torch = g or Builder(), fake_mode, calls_torch
        self.symbols = Symbols(self.g)
        self.aliases: dict[Tensor, Alias] = {}
        self.draws: list[Value] = []  # random numbers, which move the generator on even if nothing reads them
        self._is_decomposing = False

    def track(self, example: Tensor, value: Value) -> Tensor:
        """A new fake tensor with the example's layout, which stands for the value."""
        if type(example) is not FakeTensor or example.layout != torch.strided or example.is_nested:
            raise Untranslatable("it takes a tensor that is not plain and dense")
        with self._fake_mode, internals.enable_python_dispatcher():
            fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
        self.aliases[fake] = Alias(fake, value)
        return fake

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], autograd: bool = False) -> Any:
        with contextlib.nullcontext() if autograd else internals.below_autograd(), self.recording():
            return _Interpreter(module, self).run(*inputs)

    @contextlib.contextmanager
    def recording(self) -> Any:
        with self._fake_mode, internals.enable_python_dispatcher(), self:
            yield

    def scan(self, step: fx.GraphModule, states: Any, sequences: Any, fixed: Any) -> list[Tensor]:
        """Torch's `scan` operator, which is also what a capture sees of ours: the last states, then the outputs."""
        g, made = self.g, list[Tensor]()

        def body(index: Any, old: list[Value]) -> ops.Step:
            with self._fake_mode, internals.enable_python_dispatcher():
                examples = [*states, *(x.new_empty(x.shape[1:]) for x in sequences)]
            values = [*old, *(ops.step_of(g, x, index) for x in wholes)]
            made.extend(self.run(step, [*map(self.track, examples, values), *fixed]))
            results = [*map(self.value_of, made)]
            return ops.Step(results[: len(states)], results[len(states) :])

        with self._building():
            for leaf in fixed:
                self.value_of(leaf)  # whatever that adds must lie outside the loop
            wholes = [*map(self.value_of, sequences)]
            last, outputs = ops.scan(g, wholes[0].shape[0], [*map(self.value_of, states)], body)
            with self._fake_mode, internals.enable_python_dispatcher():
                stacks = [y.new_empty((sequences[0].shape[0], *y.shape)) for y in made[len(states) :]]
            return [*map(self.track, (*states, *stacks), (*last, *outputs))]

    def value_of(self, leaf: Any) -> Any:
        """For a tensor or a symbolic number."""
        return self.alias_of(leaf).read() if isinstance(leaf, Tensor) else self.symbols.number(leaf)

    def alias_of(self, tensor: Tensor) -> Alias:
        if tensor not in self.aliases:
            if isinstance(tensor, FakeTensor):
                raise Untranslatable("it uses a tensor that no operator made")
            with internals.dispatch_modes_disabled():
                self.aliases[tensor] = Alias(tensor, self.g.constant(tensor.detach().clone()))
        return self.aliases[tensor]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op)
        if schema.name.startswith(("prim::", "aten::sym_", "aten::is_", "profiler::")) or schema.name in _ANNOTATIONS:
            return op(*args, **kwargs)
        with internals.enable_python_dispatcher():
            if schema.name in LAYERS:
                with self:
                    if (result := LAYERS[schema.name](*args, **kwargs)) is not NotImplemented:
                        return result
            if schema.name.startswith(_DEPENDENT_ON_STRIDES):
                raise (Declined if self._is_decomposing else Untranslatable)(f"{op} depends on strides")
            if not schema.returns:
                return self._assert(op, args)
            return (self._write if schema.is_mutable else self._compute)(op, args, kwargs)

    def _assert(self, op: Any, args: Sequence[Any]) -> None:
        if schema_of(op).name not in ("aten::_assert_scalar", "aten::_assert_async"):
            raise Untranslatable(f"{op} is called for its effect")
        message = str(args[1] if args[1:] else "an assertion failed").replace("{", "{{").replace("}", "}}")
        with self._building():
            truth = self.value_of(args[0])
            if isinstance(truth, Value):
                self.g.check(0, message, truth=ops.cast(self.g, truth, torch.bool))
            else:
                self.g.check(truth - 1, message)

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """As the operator that returns the new value, and a write of that."""
        pure, target = _pure_form(op), kwargs["out"] if "out" in kwargs else args[0]
        with self:
            new = pure(*args, **{name: given for name, given in kwargs.items() if name != "out"})
        alias = self.alias_of(target)
        if torch.Tag.inplace_view in op.tags:
            if alias.fake is target:
                alias.fake = torch.ops.aten.alias.default(target)  # which keeps the old layout
            self.aliases[op(*args, **kwargs)] = self.aliases[new]
            return target
        if new.shape != target.shape or not torch.can_cast(new.dtype, target.dtype):
            raise Untranslatable(f"{op} changes a tensor's type")
        with self._building():
            alias.write(self.g, ops.cast(self.g, self.aliases[new].read(), target.dtype))
        op(*args, **kwargs)  # torch remembers small constants, and must see them change
        return target

    def _compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        fakes = tree_leaves(result)
        if not fakes:
            return result
        if not all(isinstance(fake, Tensor) for fake in fakes):
            return self._read_number(op, args, result)
        if any(fake.layout != torch.strided or fake.is_nested for fake in fakes):
            raise Untranslatable(f"{op} makes a tensor that is not dense")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(result is tensor for tensor in tensors):
            return result

        for attempt in self._rules(op, args, kwargs, [*tensors, *fakes]):
            with contextlib.suppress(Declined, ShapeError, UnsupportedError):
                return self._record(functools.partial(attempt, fakes), tensors, result)
        if (decomposed := self._decompose(op, args, kwargs, fakes)) is not NotImplemented:
            return decomposed
        if self._is_decomposing:
            raise Declined
        if not self._calls_torch:
            raise Untranslatable(f"{op} has no native code")
        return self._record(functools.partial(self._opaque, op, args, kwargs, fakes), tensors, result)

    def _read_number(self, op: Any, args: Sequence[Any], number: Any) -> Any:
        """An element is a new symbol, or a prediction to check. All else that a fake tensor answers always holds."""
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(number)):
            raise Untranslatable(f"{op} gives both tensors and other things")
        if schema_of(op).name in ("aten::item", "aten::_local_scalar_dense"):
            with self._building():
                value = ops.reshape(self.g, self.value_of(args[0]), ())
                is_float = value.dtype.is_floating_point
                read = ops.cast(self.g, value, torch.float64 if is_float else torch.int64)
                symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else set()
                for symbol in (new := symbols - self.symbols.bound.keys() - self.symbols.on_demand.keys()):
                    self.symbols.bound[symbol] = read if is_float else self.g.read_sizes(read)[0]
                if not (new or is_float or value.dtype.is_complex):
                    is_right = ops.apply(self.g, "eq", read, self.symbols.number(number) + 0)
                    self.g.check(0, "a tensor is not as it was predicted", truth=is_right)
        return number

    def _rules(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> list[Any]:
        schema, named = schema_of(op), {}
        for position, parameter in enumerate(schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
            if parameter.name not in _PLACEMENT:
                named["x" if parameter.name in ("self", "input") else parameter.name] = given
        is_plain = all(tensor.dtype in _DTYPES for tensor in tensors)

        def attempt(rule: Rule, fakes: list[Tensor], read: Callable[[Any], Any]) -> Any:
            if not rule.finds_sizes and any(size is None for fake in fakes for size in self._shape(fake)):
                raise Declined
            types = [Type(fake.dtype, self._shape(fake)) for fake in fakes]
            return rule.function(Site(self.g, types, lambda: _promoted(*args[:2])), **map_attribute(read, named))

        fitting = [rule for rule in RULES.get(schema.name, ()) if _takes(rule.signature, named)]
        return [functools.partial(attempt, rule) for rule in fitting if is_plain or rule.moves_only]

    def _shape(self, fake: Tensor) -> tuple[Any, ...]:
        """With None for a size that this very operator finds."""
        known = self.symbols.bound.keys() | self.symbols.on_demand.keys()
        is_new = [isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= known for size in fake.shape]
        return tuple(None if new else self.symbols.number(size) for size, new in zip(fake.shape, is_new, strict=True))

    def _record(self, build: Callable[[Callable[[Any], Any]], Any], tensors: list[Tensor], result: Any) -> Any:
        """`build(read)` adds the nodes. It runs again for a view whose base has been written to."""

        def values(swap: dict[Tensor, Value]) -> list[Value]:
            made = build(lambda leaf: (isinstance(leaf, Tensor) and swap.get(leaf)) or self.value_of(leaf))
            return [made] if isinstance(made, Value) else list(made)

        def typed(fake: Tensor, value: Value) -> Value:
            for size, found in zip(fake.shape, value.shape, strict=False):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.symbols.bound.setdefault(size.node.expr, found)
            if value.dtype != fake.dtype or value.rank != fake.ndim:
                raise Declined
            shape = [mine if size is None else size for size, mine in zip(self._shape(fake), value.shape, strict=True)]
            return ops.assume(self.g, value, shape, "an operator")

        def view(position: int, parent: Tensor, whole: Value) -> Value:
            return ops.assume(self.g, values({parent: whole})[position], made[position].shape, "a view")

        fakes = tree_leaves(result)
        with self._building():
            made = [typed(fake, value) for fake, value in zip(fakes, values({}), strict=True)]
            for position, (fake, value) in enumerate(zip(fakes, made, strict=True)):
                parent = next((tensor for tensor in tensors if is_alias_of(tensor, fake)), None)
                if parent is None:
                    self.aliases[fake] = Alias(fake, value)
                elif parent is not fake:
                    viewing = functools.partial(view, position, parent)
                    self.aliases[fake] = Alias(fake, value, self.alias_of(parent), viewing)
        return result

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fakes: list[Tensor]) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags or any(None in self._shape(fake) for fake in fakes):
            return NotImplemented
        outer, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                result = op.decompose(*args, **kwargs)
                if result is NotImplemented and op in _decompositions():
                    result = _decompositions()[op](*args, **kwargs)
        except (Declined, RuntimeError):
            return NotImplemented
        finally:
            self._is_decomposing = outer
        return result

    def _opaque(self, op: Any, args: Any, kwargs: Any, fakes: list[Tensor], read: Callable[[Any], Any]) -> Any:
        if any(isinstance(leaf, torch.SymFloat | torch.Generator) for leaf in tree_leaves((args, kwargs))):
            raise Untranslatable(f"{op} takes a generator, or a float that depends on sizes")
        if any(fake.is_conj() or fake.is_neg() for fake in fakes):
            raise Untranslatable(f"{op} makes a conjugate view")
        args, kwargs = map_attribute(read, (tuple(args), dict(kwargs)))
        values = ops.opaque(self.g, str(op), args, [(fake.dtype, self._shape(fake)) for fake in fakes], kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws.append(values[0])
        return values

    @contextlib.contextmanager
    def _building(self) -> Any:
        """The builder folds constants, which are real tensors."""
        with (
            internals.dispatch_modes_disabled(),
            internals.no_python_dispatcher(),
            torch.autocast("cpu", enabled=False),
        ):
            yield


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, translation: Translation) -> None:
        super().__init__(module)
        self.extra_traceback, self._translation = False, translation

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", None) == "wrap_with_set_grad_enabled":  # how export keeps a `no_grad` block
            return _Interpreter(args[1], self._translation).run(*args[2:])
        if target is torch.ops.higher_order.scan:
            return self._translation.scan(*args)
        return super().call_function(target, args, kwargs)


def _takes(signature: Any, named: dict[str, Any]) -> bool:
    try:
        signature.bind(None, **named)
    except TypeError:
        return False
    return True


def _promoted(*operands: Any) -> torch.dtype:
    examples = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    alike: list[Any] = [
        torch.empty([1] * operand.ndim, dtype=operand.dtype, device="meta")
        if isinstance(operand, Tensor)
        else examples.get(type(operand), operand)
        for operand in operands
    ]
    return torch.result_type(*alike)


@functools.cache
def _pure_form(op: Any) -> Any:
    """`add.Tensor`, for `add_.Tensor` or `add.out`."""
    schema = schema_of(op)
    written = [given.name for given in schema.arguments if given.alias_info and given.alias_info.is_write]
    space, _, name = schema.name.partition("::")
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [
        (given.name.replace("input", "self"), str(given.type)) for given in schema.arguments if given.name != "out"
    ]
    for packet in (getattr(getattr(torch.ops, space), name + suffix, None) for suffix in ("", "_functional")):
        for overload in packet.overloads() if packet and written in (["self"], ["out"]) else ():
            other = schema_of(pure := getattr(packet, overload))
            found = [(given.name.replace("input", "self"), str(given.type)) for given in other.arguments]
            if found == wanted and not other.is_mutable and len(other.returns) == 1:
                return pure
    raise Untranslatable(f"{op} writes to its arguments")


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    more = [aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d, aten.upsample_linear1d]
    more += [aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.native_group_norm, aten.lerp]
    return {**internals.core_aten_decompositions(), **internals.get_decompositions(more)}
