"""The processor that kernels are compiled for."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import torch


class Target(NamedTuple):
    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    converts_float16: bool
    cache_line: int = 64

    # The caches' sizes steer plans, and not code, so they are no fields: machines that differ in them share kernels.

    @property
    def l1_bytes(self) -> int:
        """Of one core's data cache."""
        return _cache_bytes("l1d_cache_size") or 32 << 10

    @property
    def l2_bytes(self) -> int:
        return _cache_bytes("l2_cache_size") or 512 << 10

    @property
    def l3_bytes(self) -> int:
        """Of the last level, which cores share."""
        return _system_l3_bytes() or 8 << 20

    def lanes(self, dtype: torch.dtype) -> int:
        """How many values of `dtype` fill one register."""
        return self.vector_bytes // dtype.itemsize

    def machine(self, jit: bool = True) -> llvm.TargetMachine:
        """For code that this process loads, or else for code that a linker takes."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        loaded = "static" if self.triple.startswith("x86") else "default", "jitdefault"
        relocation, model = loaded if jit else ("pic", "small")
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=relocation, codemodel=model, jit=jit
        )


def _cache_bytes(name: str) -> int:
    return 0 if _EXPORTS_FOR else int(torch.cpu.get_capabilities().get(name, 0))


@functools.cache
def _system_l3_bytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 0


class _InstructionSet(NamedTuple):
    name: str
    needs: frozenset[str]
    generic_cpu: str
    vector_bytes: int
    vector_registers: int

    def generic(self, triple: str) -> Target:
        converts_float16 = self.name != "baseline"
        return Target(
            self.name, triple, self.generic_cpu, "", self.vector_bytes, self.vector_registers, converts_float16
        )


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi2"})
_BEST_FIRST = {
    "x86_64": (
        _InstructionSet("avx512", _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "x86-64-v4", 64, 32),
        _InstructionSet("avx2", _AVX2, "x86-64-v3", 32, 16),
        _InstructionSet("baseline", frozenset(), "x86-64", 16, 16),
    ),
    "aarch64": (_InstructionSet("neon", frozenset(), "generic", 16, 32),),
}
_UNKNOWN_PROCESSOR = (_InstructionSet("baseline", frozenset(), "generic", 16, 16),)

EXPORT_TARGETS = {
    name: isa.generic(f"{family}-unknown-linux-gnu")
    for family, names in {"x86_64": ("x86-64-avx512", "x86-64-avx2", "x86-64"), "aarch64": ("aarch64",)}.items()
    for name, isa in zip(names, _BEST_FIRST[family], strict=True)
}
EXPORT_TARGETS["aarch64-dotprod"] = EXPORT_TARGETS["aarch64"]._replace(features="+dotprod")
EXPORT_VARIABLE = "_FUSEWRIGHT_EXPORTS_FOR"  # names one of those, in a process that writes code and runs none
_EXPORTS_FOR = os.environ.get(EXPORT_VARIABLE)


def choose_target(requested: str | None) -> Target:
    """This very processor, or a generic one with the `requested` instruction set."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM can't list them on every platform
        features = llvm.FeatureMap()
    if torch.cpu.get_capabilities().get("dot"):  # Arm's dot product of bytes, which LLVM leaves out of its list
        features["dotprod"] = True
    family = _BEST_FIRST.get(triple.split("-")[0].replace("arm64", "aarch64"), _UNKNOWN_PROCESSOR)
    usable = {isa.name: isa for isa in family if all(features.get(need) for need in isa.needs)}
    if not requested:
        best = next(iter(usable.values()))
        return best.generic(triple)._replace(cpu=llvm.get_host_cpu_name(), features=features.flatten())
    if requested not in usable:
        raise ValueError(f"FUSEWRIGHT_ISA is {requested!r}, but this processor runs only {', '.join(usable)}")
    return usable[requested].generic(triple)


TARGET = EXPORT_TARGETS[_EXPORTS_FOR] if _EXPORTS_FOR else choose_target(os.environ.get("FUSEWRIGHT_ISA"))
