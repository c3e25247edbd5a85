"""Moves an elementwise loop into the reduction or product before it, where the totals are still in registers."""

from collections import defaultdict
from collections.abc import Callable

from fusewright.compiler.native.pooling import pooled
from fusewright.compiler.native.program import Nest, Program, Statement, all_blocks, buffers_of, walk
from fusewright.compiler.native.terms import Term
from fusewright.compiler.native.views import Buffer, Role, View, picked


def fuse_epilogues(program: Program) -> None:
    _fuse(program, _fused, of_reductions=False)
    _fuse(program, pooled, of_reductions=True)


def _fuse(program: Program, join: Callable[[Nest, Nest], Nest | None], of_reductions: bool) -> None:
    users: defaultdict[Buffer, int] = defaultdict(int)
    for statement in walk(program.body):
        for buffer in buffers_of(statement.reads() + statement.writes()):
            users[buffer] += 1
    for block in all_blocks(program.body):
        waiting: dict[Buffer | None, Nest] = {}
        moved: set[Statement] = set()
        for position, nest in enumerate(block):
            if not isinstance(nest, Nest) or nest.displacement:
                continue
            for buffer in buffers_of(nest.reads()) if bool(nest.summand) == of_reductions else ():
                if buffer in waiting and (fused := join(waiting[buffer], nest)):
                    moved.add(waiting[buffer])
                    block[position] = nest = fused
                    break
            written = nest.target.buffer
            if (
                nest.summand
                and written
                and written.role is Role.WORKING
                and users[written] == 2
                and not written.is_rewritten
                and nest.target.is_whole()
            ):
                waiting[written] = nest
        block[:] = [statement for statement in block if statement not in moved]


def _fused(producer: Nest, consumer: Nest) -> Nest | None:
    """The consumer's work in the producer's loops, if it reads each total once."""
    link, *others = (part for part in consumer.body.parts() if part.view and part.view.buffer is producer.target.buffer)
    source = link.view
    if not source or not source.is_whole() or any(part.view != source or part.operands for part in (link, *others)):
        return None
    theirs, ours = source.dense_order(), producer.target.dense_order()
    assert theirs is not None
    assert ours is not None

    def moved(view: View) -> View | None:
        reshaped = view.permuted(theirs).reshaped(picked(producer.target.shape, ours))
        return reshaped and reshaped.permuted([ours.index(axis) for axis in range(len(ours))])

    def joined(part: Term) -> Term:
        return producer.body if part.view and part.view.buffer is source.buffer else part

    target = moved(consumer.target)
    if not target or not all(map(moved, consumer.body.views())):
        return None
    body = consumer.body.through(moved).rebuilt(joined)
    return Nest(target, body, producer.function, producer.summand, producer.depth, producer.is_product)
