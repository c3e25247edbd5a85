"""Moves a pooling into the product before it, so that only each window's result goes to memory.

A network's first convolution has a short sum and a large result, which takes longer to write and read than to compute.
"""

import math
from dataclasses import replace

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.sizes import Size
from fusewright.compiler.native import views
from fusewright.compiler.native.program import Nest, Pooling
from fusewright.compiler.native.terms import Term
from fusewright.compiler.native.views import View

_LARGEST_WINDOW = 16
_MOST_UNROLLED = 192  # instructions, for all of a window


def pooled(product: Nest, pool: Nest) -> Nest | None:
    """The product in the pooling's loops, if that reads no total twice."""
    assert product.summand
    assert pool.summand
    assert pool.function
    source = _only_view(pool, product)
    if not source or not product.is_product or product.pooling or pool.is_product or sizes.symbols_in(pool.depth):
        return None
    count, length = math.prod(sizes.fixed(pool.depth)), len(pool.summand.parts()) + len(product.body.parts())
    if not 1 < count <= min(_LARGEST_WINDOW, _MOST_UNROLLED // length):
        return None
    moves, rank, last = _moves(source, product.target), len(pool.target.shape), len(product.target.shape) - 1
    columns = [axis for axis, (along, _) in (moves or {}).items() if along == last]
    if not moves or len(columns) != 1 or columns[0] >= rank or source.shape[columns[0]] != product.target.shape[last]:
        return None
    right = product.summand.operands[1].view
    if not right or any(stride != 0 for stride in right.strides[:last]):
        return None
    order = [*(axis for axis in moves if axis not in columns), *columns]
    shape = views.picked(source.shape, order)

    def of_product(view: View) -> View:
        strides = [view.strides[moves[axis][0]] * moves[axis][1] for axis in order]
        return replace(view, shape=shape + view.shape[last + 1 :], strides=(*strides, *view.strides[last + 1 :]))

    def of_pool(view: View) -> View:
        return replace(view, shape=shape, strides=views.picked(view.strides + (0,) * len(pool.depth), order))

    def joined(part: Term) -> Term:
        return product.body.through(of_product) if part.view and part.view.buffer is source.buffer else part

    pooling = Pooling(pool.function, pool.summand.through(of_pool).rebuilt(joined), sum(a >= rank for a in order))
    summand = product.summand.through(of_product)
    return replace(
        product, target=of_pool(pool.target), body=pool.body.through(of_pool), summand=summand, pooling=pooling
    )


def _only_view(pool: Nest, product: Nest) -> View | None:
    def links(term: Term | None) -> list[Term]:
        return (
            [part for part in term.parts() if part.view and part.view.buffer is product.target.buffer] if term else []
        )

    found = links(pool.summand)
    if links(pool.body) or any(link.operands or link.view != found[0].view for link in found):
        return None
    return found[0].view


def _moves(source: View, whole: View) -> dict[int, tuple[int, int]] | None:
    """For each axis of the source, the axis of the whole that it moves along, and by what step. No place repeats."""
    moves: dict[int, tuple[int, int]] = {}
    for axis, (size, stride) in enumerate(zip(source.shape, source.strides, strict=True)):
        if size != 1:
            steps = {along: stride // unit for along, unit in enumerate(whole.strides) if unit != 0}
            exact = [(n, at) for at, n in steps.items() if type(n) is int and n > 0 and n * whole.strides[at] == stride]
            if not exact:
                return None
            moves[axis] = min(exact)[::-1]
    for along, length in enumerate(whole.shape):
        reach: Size = 0
        fits = True
        for step, axis in sorted((step, axis) for axis, (other, step) in moves.items() if other == along):
            if not sizes.is_at_least(step - 1, reach):
                return None
            fits = sizes.is_at_least((length - 1 - reach) // step + 1, source.shape[axis])  # the longest step decides
            reach += (source.shape[axis] - 1) * step
        if not fits:
            return None
    return moves if source.offset == 0 else None
