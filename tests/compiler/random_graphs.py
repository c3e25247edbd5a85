"""Seeded random graphs over every native operator, each with inputs at several sizes."""

import contextlib
import random

import torch

from fusewright.compiler.errors import ShapeError
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.elementwise import COMPARISONS, OF_FLOATS
from fusewright.compiler.graph.ops import layers
from fusewright.compiler.graph.ops.views import with_size
from fusewright.compiler.graph.recurrence import GATES

STEPS = 14
FLOATS = [torch.float32] * 8 + [torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64] * 3 + [torch.int32, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, torch.bool, torch.bool]
ROUNDING = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
STAIRS = ("floor", "ceil", "trunc", "round")
# Where each function is smooth, so that it doesn't magnify its operand's rounding.
SMOOTH = dict.fromkeys(("log", "log1p", "sqrt"), (0.5, 9)) | dict.fromkeys(("asin", "acos", "tan"), (-0.8, 0.8))


class RandomGraph:
    """Each step adds to a pool of values, so fewer `steps` give the start of the same graph.

    Data is made of small quarters, whose sums are exact. `tolerance` is 0 for a value that nothing has rounded, and
    only such a value may meet a function that jumps.
    """

    def __init__(self, seed, steps=STEPS):
        self.g, self.random, self.data = Builder(), random.Random(seed), torch.Generator().manual_seed(seed)
        is_large = seed % 5 == 4  # enough work for threads and for tiles
        self.lengths = [1, 3, 16, 33, 64, 100, 257] if is_large else [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31]
        self.most_elements, self.longest = (600_000, 70) if is_large else (20_000, 19)
        self.symbols = [self.g.symbol(name) for name in "nm"[: seed % 3]]
        self.tolerance, self.pool, self.extra, self.depth = {}, [], [], 0
        for symbol in self.symbols:
            self.g.input(f"sized_{symbol}", torch.float32, [symbol])
        while len(self.pool) < 2:
            with contextlib.suppress(ShapeError):
                self.pool.append(self.fresh(self.choose(DTYPES), self.shape(), is_input=True))
        self.grow(steps)
        read = {value for node in self.g.graph.nodes for value in node.reads()}
        ends = [value for value in self.pool[2:] if value not in read]
        self.graph = self.g.finish([*ends, *self.extra, self.pool[-1], self.choose(self.pool)])

    def calls(self):
        lengths = [(self.longest, 5), (3, self.longest - 2), (1, 1), (0, 2), (8, 0)]
        for pair in lengths[: 5 if self.symbols else 2]:
            known = dict(zip("nm", pair, strict=True))
            yield [
                self.scrambled(self.tensor(value.dtype, [sizes.evaluate(size, known) for size in value.shape]))
                for value in self.graph.inputs
            ]

    def grow(self, steps):
        for _ in range(steps):
            with contextlib.suppress(ShapeError):
                make, x = self.choose(MAKERS), self.choose(self.pool[-3:] if self.chance(0.7) else self.pool)
                first = len(self.g.graph.nodes)
                try:
                    self.pool.append(self.affordable(make(self, x)))
                finally:
                    self.track_rounding(self.g.graph.nodes[first:])

    def track_rounding(self, nodes):
        for node in nodes:
            inherited = max((self.tolerance.get(value, 0) for value in node.reads()), default=0)
            for inner in node.graphs:
                self.track_rounding(inner.nodes)
                inherited = max(inherited, *(self.tolerance.get(value, 0) for value in inner.outputs))
            function = node.attributes.get("function")
            for value in node.outputs:
                sums = function in ("add", "sub", "sum") or node.operator in ("cumsum", "cast")
                rounds = node.operator in ("matmul", "conv", "recurrent") or (sums and value.dtype.itemsize < 4)
                rounds |= function in ("mul", "div", "pow", "prod", *OF_FLOATS) and function not in STAIRS
                own = ROUNDING.get(value.dtype, 0) if rounds or inherited else 0
                self.tolerance[value] = max(inherited, own) if value.dtype.is_floating_point else 0

    # Choices

    def choose(self, options):
        return self.random.choice(list(options))

    def chance(self, odds=0.5):
        return self.random.random() < odds

    def size(self):
        if self.symbols and self.chance(0.35):
            return self.choose(self.symbols)
        return 0 if self.chance(0.015) else self.choose(self.lengths)

    def shape(self):
        return [self.size() for _ in range(self.choose([0, 1, 2, 2, 2, 3, 3, 3, 4, 4]))]

    def axis(self, x):
        self.need(x.rank)
        return self.random.randrange(x.rank)

    def axes(self, x):
        return {self.axis(x) for _ in range(self.choose([1, 1, 2, 3]))}

    def need(self, condition):
        if not condition:
            raise ShapeError("this step doesn't suit its operand")

    def count(self, shape):
        elements = sizes.product(shape)
        return sizes.evaluate(elements, dict.fromkeys(sizes.symbols_in([elements]), self.longest))

    def affordable(self, x):
        self.need(self.count(x.shape) <= self.most_elements and x.rank <= 6)
        return x

    # Operands

    def tensor(self, dtype, shape):
        least = -12 if dtype.is_signed else 0
        whole = torch.randint(least, 2 if dtype == torch.bool else 13, shape, generator=self.data)
        return (whole / 4 if dtype.is_floating_point else whole).to(dtype)

    def scrambled(self, tensor):
        """Sometimes with other strides."""
        return tensor.mT.contiguous().mT if tensor.ndim > 1 and self.chance(0.2) else tensor

    def fresh(self, dtype, shape, is_input=False):
        self.need(self.count(shape) <= self.most_elements)
        is_fixed = not sizes.symbols_in(shape)
        if (
            not self.depth
            and (is_input or self.chance())
            and all(isinstance(s, int) or s in self.symbols for s in shape)
        ):
            return self.g.input(f"x{len(self.g.graph.inputs)}", dtype, shape)
        fixed = [size if isinstance(size, int) else 1 for size in shape]
        constant = self.g.constant(self.scrambled(self.tensor(dtype, fixed)))
        return constant if is_fixed else ops.expand(self.g, constant, shape)

    def like(self, x, dtype=None, shape=None):
        """One from the pool where there is one, so that values have several readers."""
        wanted = dtype or x.dtype, tuple(x.shape if shape is None else shape)
        known = [value for value in self.pool if value.type == wanted and value is not x]
        return self.choose(known) if known and self.chance(0.7) else self.fresh(*wanted)

    def partner(self, x, dtype=None):
        if self.chance():
            return self.like(x, dtype)
        shape = [1 if self.chance(0.4) else self.size() if size == 1 else size for size in x.shape]
        return self.like(x, dtype, shape[self.choose([0, 0, 1, 2]) :])

    def weight(self, dtype, shape, depth):
        self.need(self.count(shape) <= self.most_elements)
        if sizes.symbols_in(shape) or self.chance(0.2):
            return ops.apply(self.g, "mul", self.fresh(dtype, shape), 0.125)
        data = torch.randn(shape, generator=self.data) / max(depth, 1) ** 0.5
        return self.g.constant(self.scrambled(data.half() if self.chance(0.15) else data.to(dtype)))

    def real(self, x):
        """As floats of a modest size."""
        if not x.dtype.is_floating_point:
            x = ops.cast(self.g, x, torch.float32)
            return layers.clip(self.g, x, -3, 3)
        return layers.clip(self.g, x, -3, 3) if x.node and x.node.operator in ("reduce", "cumsum", "pool") else x

    def number(self, x):
        return ops.cast(self.g, x, torch.int32) if x.dtype == torch.bool else x

    def exact(self, x):
        self.track_rounding(self.g.graph.nodes)
        self.need(not self.tolerance.get(x))
        return x

    def indices(self, shape, length):
        """In range, and negative too."""
        self.g.check(length - 1, "an axis is empty")
        spread = ops.apply(self.g, "mul", self.fresh(self.choose([torch.int64, torch.int32]), shape), 7)
        return ops.apply(self.g, "sub", ops.apply(self.g, "remainder", spread, 2 * length), length)

    def with_rank(self, x, rank):
        if x.rank > rank:
            return ops.reshape(self.g, x, [*x.shape[: rank - 1], sizes.product(x.shape[rank - 1 :])])
        return ops.unsqueeze(self.g, x, self.random.sample(range(rank), rank - x.rank))

    # Steps. Each takes a value from the pool, and gives a new one.

    def make_unary(self, x):
        name = self.choose(name for name in OF_FLOATS if name != "atan2")
        x = self.real(x)
        if name in STAIRS:
            return ops.apply(self.g, name, self.exact(x))
        return ops.apply(self.g, name, layers.clip(self.g, x, *SMOOTH.get(name, (-2, 2))))

    def make_binary(self, x):
        x, name = self.number(x), self.choose(["add", "add", "sub", "mul", "mul", "min", "max", "neg", "abs"])
        if name in ("neg", "abs"):
            return ops.apply(self.g, name, x)
        other = self.choose([2, *self.symbols]) if self.chance(0.2) else self.partner(x)
        return ops.apply(self.g, name, *self.random.sample([x, other], 2))

    def make_division(self, x):
        x, name = self.number(x), self.choose(["div", "div", "fmod", "remainder", "pow", "atan2"])
        positive = layers.clip(self.g, self.partner(x), 1, 3)
        if name == "pow":
            return ops.apply(self.g, name, layers.clip(self.g, x, 1, 3), positive)
        if name in ("fmod", "remainder"):
            x, positive = self.exact(x), self.exact(positive)
        is_negative = x.dtype.is_signed and name != "atan2" and self.chance(0.3)
        return ops.apply(self.g, name, x, ops.apply(self.g, "neg", positive) if is_negative else positive)

    def make_logic(self, x):
        if x.dtype.is_floating_point or self.chance():
            return ops.apply(self.g, self.choose(COMPARISONS), self.exact(x), self.exact(self.partner(x)))
        name = self.choose(["and", "or", "xor", "not"])
        return ops.apply(self.g, name, x, *([] if name == "not" else [self.partner(x)]))

    def make_where(self, x):
        return ops.apply(self.g, "where", self.partner(x, torch.bool), x, self.like(x))

    def make_cast(self, x):
        dtype = self.choose(DTYPES)
        if dtype.is_floating_point:
            return ops.cast(self.g, self.real(x), dtype)
        if x.dtype.is_floating_point:  # torch leaves the result open outside the integers' range
            x = layers.clip(self.g, self.exact(x), -99 if dtype.is_signed else 0, 99)
        return ops.cast(self.g, x, dtype)

    def make_reduce(self, x):
        name, axes = self.choose(["min", "max"] + ["sum", "sum", "prod"] * (x.dtype != torch.bool)), self.axes(x)
        if x.dtype.is_floating_point and name == "prod":
            self.need(self.count(x.shape[axis] for axis in axes) < 40)
            x = layers.clip(self.g, x, -1, 1)
        result = ops.reduce(self.g, name, x, axes, self.chance())
        return layers.clip(self.g, result, -99, 99) if x.dtype.is_floating_point and name != "sum" else result

    def make_along_axis(self, x):
        if self.chance():
            return ops.cumsum(self.g, self.number(x), self.axis(x))
        return ops.arg_reduce(self.g, self.choose(["min", "max"]), self.exact(x), self.axis(x), last=self.chance())

    def make_top_k(self, x):
        axis = self.axis(x)
        k = sizes.minimum(self.choose([1, 2, 3, 9]), x.shape[axis])
        return self.choose(ops.top_k(self.g, self.exact(x), k, axis, self.chance()))

    def make_norm(self, x):
        x, axes = self.real(x), self.axes(x)
        return (
            layers.softmax(self.g, x, axes, self.chance()) if self.chance() else layers.normalise(self.g, x, axes, 0.5)
        )

    def make_reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if isinstance(shape[axis], int) and self.chance():
            factor = self.choose(factor for factor in (1, 2, 2, 3, 3, 4, 4) if shape[axis] % factor == 0)
            shape[axis : axis + 1] = self.random.sample([factor, shape[axis] // factor], 2)
        elif self.chance(0.7):
            shape[axis : axis + 2] = [sizes.product(shape[axis : axis + 2])]
        else:  # no strides can say this
            self.random.shuffle(shape)
        return ops.reshape(self.g, x, shape)

    def make_permute(self, x):
        return ops.permute(self.g, x, self.random.sample(range(x.rank), x.rank))

    def make_slice(self, x):
        if self.chance(0.2):
            return ops.select(self.g, x, self.axis(x), self.choose([0, -1]))
        step = self.choose([1, 1, 1, 2, 3, -1, -2])
        ends = self.choose([None, None, 1, 2, -3, -20]), self.choose([None, None, -1, 5, 16, *self.symbols])
        return ops.sliced(self.g, x, self.axis(x), *ends[:: 1 if step > 0 else -1], step)

    def make_expand(self, x):
        if self.chance(0.3):
            return ops.tile(self.g, x, [self.choose([1, 1, 2]) for _ in x.shape])
        x = self.with_rank(x, x.rank + 1)
        return ops.expand(self.g, x, [self.size() if size == 1 else size for size in x.shape])

    def make_concat(self, x):
        axis = self.axis(x)
        parts = [x, self.like(x), self.like(x, shape=with_size(x.shape, axis, self.size())), x]
        return ops.concat(self.g, self.random.sample(parts, self.choose([2, 3, 4])), axis)

    def make_pad(self, x):
        amounts = [self.choose([0, 1, 2, 5, -1, *self.symbols]) for _ in range(2)]
        return ops.pad(self.g, x, self.axis(x), *amounts, self.choose(["constant", "edge", "reflect", "wrap"]), 1)

    def make_update(self, x):
        steps = [self.choose([1, 1, 2]) for _ in x.shape]
        box = [ops.slice_bounds(n, self.choose([0, 1, -2]), None, step) for n, step in zip(x.shape, steps, strict=True)]
        new = self.like(x, shape=[count for _, count in box])
        return ops.update(self.g, x, new, [start for start, _ in box], steps)

    def make_gather(self, x):
        axis, way = self.axis(x), self.random.randrange(3)
        if way == 0:
            return ops.take(self.g, x, self.indices(self.shape()[:2], x.shape[axis]), axis)
        return ops.gather(self.g, x, self.places(x, axis, way == 1))

    def make_scatter(self, x):
        x = self.number(x)
        function = self.choose([None, None, "add", "min", "max", *["mul"] * (not x.dtype.is_floating_point)])
        places = self.places(x, self.axis(x), self.chance())
        shape = *ops.broadcast_shapes(self.g, *(place.shape for place in places)), *x.shape[len(places) :]
        return ops.scatter(self.g, x, places, self.like(x, shape=shape), function)

    def places(self, x, axis, is_along):
        if is_along:
            return ops.along(self.g, self.indices(with_size(x.shape, axis, self.size()), x.shape[axis]), axis)
        shape = self.shape()[:2]
        return [self.indices(shape[self.choose([0, 0, 1]) :], length) for length in x.shape[: axis + 1]]

    def make_sizes(self, x):
        axis = self.axis(x)
        if self.chance():
            x, places = self.number(x), ops.iota(self.g, x.shape[axis], axis, x.rank)
            return ops.apply(self.g, "add", x, ops.cast(self.g, ops.apply(self.g, "remainder", places, 5), x.dtype))
        (stop,) = self.g.read_sizes(self.fresh(torch.int64, []))
        return ops.sliced(self.g, x, axis, None, stop)

    def make_matmul(self, x):
        self.need(x.rank)
        if not x.dtype.is_floating_point and self.chance(0.2):
            x = ops.cast(self.g, x, torch.int64)
            return ops.matmul(self.g, x, self.fresh(x.dtype, [x.shape[-1], self.size()]))
        x, way = self.real(x), self.random.randrange(4)
        depth = self.count(x.shape[-1:])
        if way == 0 and x.rank > 1:
            return ops.apply(
                self.g, "div", ops.matmul(self.g, x, ops.transpose(self.g, self.like(x), -1, -2)), depth + 1
            )
        if way == 1 and x.rank > 1:
            weight = self.weight(x.dtype, [self.size(), x.shape[-2]], self.count(x.shape[-2:-1]))
            return ops.matmul(self.g, ops.cast(self.g, weight, x.dtype), x)
        weight = self.weight(x.dtype, [self.size(), x.shape[-1]], depth)
        return ops.linear(self.g, x, weight, self.fresh(x.dtype, weight.shape[:1]) if self.chance() else None)

    def sliding(self, x):
        x = self.with_rank(self.real(x), self.choose([3, 3, 4, 4, 4, 5] if x.rank > 3 else [3, 3, 4]))
        fields = [[1, 1, 2, 3], [1, 1, 1, 2], [0, 1, 2], [0, 1, 2]]
        window = [self.choose([1, 2, 3, 3, 5]) for _ in x.shape[2:]]
        return x, window, ops.Sliding(*([self.choose(field) for _ in window] for field in fields))

    def make_conv(self, x):
        x, window, sliding = self.sliding(x)
        channels = x.shape[1]
        self.need(isinstance(channels, int) and channels)
        groups = self.choose(groups for groups in (1, 1, 1, 2, 3, channels) if channels % groups == 0)
        each = self.choose([1, 1, 2] if groups == channels > 1 else self.lengths[:-1])
        depth = channels // groups * sizes.product(window)
        bias = self.fresh(x.dtype, [groups * each]) if self.chance() else None
        self.need(self.count([x.shape[0], groups * each, *x.shape[2:]]) <= self.most_elements)
        if self.chance(0.25):
            weight = self.weight(x.dtype, [channels, each, *window], depth)
            return ops.conv_transpose(self.g, x, weight, bias, sliding, groups)
        weight = self.weight(x.dtype, [groups * each, channels // groups, *window], depth)
        return ops.conv(self.g, x, weight, bias, sliding, groups)

    def make_pool(self, x):
        x, window, sliding = self.sliding(x)
        if self.chance():
            return ops.apply(self.g, "max", ops.max_pool(self.g, x, window, sliding, self.chance()), -9)
        return ops.average_pool(self.g, x, window, sliding, self.chance())

    def make_recurrent(self, x):
        x, mode, directions = self.with_rank(self.real(x), 3), self.choose(GATES), self.choose([1, 2])
        (steps, batch, inputs), units, count = x.shape, self.choose(self.lengths[:-1]), self.choose([1, 1, 2])
        self.need(isinstance(inputs, int) and inputs and self.count([steps]) < 300)
        self.need(self.count([steps, batch, units]) <= self.most_elements)
        width, rows = self.choose([units, units, 3]) if mode == "LSTM" and units > 3 else units, GATES[mode] * units

        def direction(inputs):
            shapes = [[rows, inputs], [rows, width], [rows], [rows], *[[width, units]] * (width != units)]
            return [self.weight(x.dtype, shape, 4 * shape[-1]) for shape in shapes]

        weights = [[direction(directions * width if at else inputs) for _ in range(directions)] for at in range(count)]
        states = [self.fresh(x.dtype, [count * directions, batch, size]) for size in (width, units)]
        lengths = layers.clip(self.g, self.fresh(torch.int64, [batch]), 0, steps) if self.chance(0.3) else None
        reverse = directions == 1 and self.chance(0.3)
        y, *last = ops.recurrent(self.g, mode, x, weights, states if self.chance() else (), lengths, reverse)
        return self.keep(y, *last)

    def keep(self, *results):
        """One goes on, and at the top the others are outputs."""
        self.extra += [] if self.depth else results
        return self.choose(results)

    def inside(self, *seeds):
        """A few steps in a nested graph, which may read all that is around it."""
        self.track_rounding(self.g.graph.nodes)
        outer, self.pool, self.depth = self.pool, [*self.pool, *seeds], self.depth + 1
        try:
            self.grow(self.choose([1, 2, 4]))
            return self.pool[len(outer) :]
        finally:
            self.pool, self.depth = outer, self.depth - 1

    def make_branch(self, x):
        self.need(self.depth < 2)
        on_size = self.symbols and self.chance()
        condition = self.g.sizes([sizes.less(self.symbols[0], 4)], ()) if on_size else self.fresh(torch.bool, [])
        arms = []
        for _ in range(2):
            with self.g.nested() as arm:
                fitting = [value for value in self.inside(x) if (value.dtype, value.rank) == (x.dtype, x.rank)]
                arm.outputs = [fitting[-1], self.choose(fitting)]
            arms.append(arm)
        return self.keep(*ops.branch(self.g, condition, *arms))

    def make_scan(self, x):
        self.need(self.depth < 2 and x.rank and self.count(x.shape[:1]) < 80)
        x, may_stop = ops.cast(self.g, self.real(x), torch.float32), self.chance(0.3)
        first = [self.like(x, shape=x.shape[1:]), self.like(x, shape=x.shape[1:]), self.g.scalar(0, torch.int64)]

        def step(index, states):
            self.tolerance.update(dict.fromkeys(states[:2], max(ROUNDING[x.dtype], *self.tolerance.values(), 0)))
            row = ops.select(self.g, x, 0, index)
            mixed = ops.apply(self.g, "add", ops.apply(self.g, "mul", states[0], 0.25), row)
            made = self.inside(row, mixed)
            even = [value for value in made if sizes.symbols_in(value.shape) <= sizes.symbols_in(self.symbols)]
            counted = ops.apply(self.g, "add", states[2], index)
            # The second state takes the first one's old value, which must outlive its update.
            carried = [ops.apply(self.g, "tanh", mixed), states[0], counted]
            return ops.Step(carried, [states[1], *even[-1:]], ops.apply(self.g, "lt", counted, 5) if may_stop else None)

        self.track_rounding(self.g.graph.nodes)
        last, stacked = ops.scan(self.g, x.shape[0], first, step, reverse=not may_stop and self.chance(0.3))
        return self.keep(*last, *map(self.affordable, stacked))


_COMMON = ("binary", "binary", "permute", "slice", "reshape", "matmul", "conv", "reduce", "concat")
MAKERS = [make for name, make in vars(RandomGraph).items() if name.startswith("make_")]
MAKERS += [getattr(RandomGraph, f"make_{name}") for name in _COMMON]
