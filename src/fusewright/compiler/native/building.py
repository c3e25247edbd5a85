"""The native stages in order, and the cache of their result."""

import functools
import importlib.metadata
import logging
import time
from typing import NamedTuple

import numpy as np

from fusewright.compiler.graph.nodes import Graph
from fusewright.compiler.native.copies import remove_copies
from fusewright.compiler.native.division import divide_loops
from fusewright.compiler.native.emit.entry import Entry, Interface
from fusewright.compiler.native.emit.nests import Nests
from fusewright.compiler.native.epilogues import fuse_epilogues
from fusewright.compiler.native.lowering import lower
from fusewright.compiler.native.memory import plan_memory
from fusewright.compiler.native.padding import pad_rows
from fusewright.compiler.native.program import Program
from fusewright.compiler.native.weights import Weights
from fusewright.compiler.native.winograd import share_multiplications
from fusewright.core import cache, machine_code
from fusewright.core.fingerprints import fingerprint, module_fingerprint
from fusewright.core.staging.functions import Module
from fusewright.core.target import TARGET
from fusewright.core.threads import uninterrupted

_logger = logging.getLogger("fusewright")
_EXPORTED = ("measure", "run")


class Native(NamedTuple):
    program: Program
    interface: Interface
    weights: np.ndarray
    measure: int  # addresses of code
    run: int


def to_program(graph: Graph) -> Program:
    program = lower(graph)
    fuse_epilogues(program)
    remove_copies(program)
    pad_rows(program)
    divide_loops(program)
    share_multiplications(program)
    return program


def to_llvm(graph: Graph) -> str:
    entry, module = _entry(to_program(graph))
    entry.nests.emit(module)
    return str(module)


def build(graph: Graph) -> Native:
    _logger.debug("Planning the loops and memory of %d operators.", len(graph.nodes))
    program = to_program(graph)
    entry, module = _entry(program)
    # The nests' code follows from their schedules, so a warm cache spares emitting it.
    name = f"model_{fingerprint(str(module), entry.nests.description(), TARGET, _toolchain())[:24]}"
    if (code := cache.read(name)) is None:
        started = time.perf_counter()
        _logger.debug("Generating machine code for %d loop nests.", len(entry.nests.names))
        entry.nests.emit(module)
        cache.write(name, code := uninterrupted(module.compile, _EXPORTED))
        _logger.debug("Compiled %s in %.1f s.", name, time.perf_counter() - started)
    return Native(program, entry.interface, entry.weights.gather(), *_loaded(code))


def _entry(program: Program) -> tuple[Entry, Module]:
    entry = Entry(program, plan_memory(program), Weights(), lambda kernel, signature: kernel.specialise(signature).name)
    entry.emit(module := Module())
    return entry, module


@functools.cache  # loaded code stays for good, so a model that is compiled again must find it
def _loaded(code: bytes) -> list[int]:
    return machine_code.load(code, *_EXPORTED)


@functools.cache
def _toolchain() -> str:
    return fingerprint(module_fingerprint(Nests.__module__), importlib.metadata.version("llvmlite"))
