"""Rewrites of the graph, one to a file, in the order that they run. None changes the graph that it is given."""

from collections.abc import Callable

from fusewright.compiler.graph.nodes import Graph
from fusewright.compiler.passes.byte_products import multiply_bytes
from fusewright.compiler.passes.cumsums import scan_cumsums
from fusewright.compiler.passes.hoisting import hoist_from_scans
from fusewright.compiler.passes.small_layers import scan_small_layers
from fusewright.compiler.passes.splitting import split_steps
from fusewright.compiler.passes.stacks import join_stacks
from fusewright.compiler.passes.unrolled import join_unrolled_products

PASSES: list[Callable[[Graph], Graph]] = [
    join_unrolled_products,
    scan_small_layers,
    join_stacks,
    split_steps,
    hoist_from_scans,
    scan_cumsums,
    multiply_bytes,
]
