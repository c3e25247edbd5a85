"""Launching kernels, and keeping them on disk."""

import ctypes
import logging
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from fusewright.core import kernel, machine_code
from fusewright.core.kernel import Kernel
from fusewright.core.language import Const, inline
from fusewright.core.target import TARGET, choose_target


class Job(NamedTuple):
    values: torch.Tensor
    step: int


@inline
def doubled(value):
    return 2 * value


@inline
def negated(value):
    return -value


def fill(job, function):
    for i in range(job.values.shape[0]):
        job.values[i] = function(i * job.step)


def filled(launch, dtype=torch.float32, step=1, function=doubled):
    values = torch.empty(3, dtype=dtype)
    launch(Job(values, step), function)
    return values.tolist()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.DEBUG, "fusewright")
    return lambda: sum(message.startswith("Compiled") for message in caplog.messages)


def test_each_specialisation_is_compiled_once_and_has_its_own_file(folder, compilations):
    for launch in (Kernel(fill), Kernel(fill)):
        assert filled(launch) == filled(launch, torch.float16) == [0, 2, 4]
        assert filled(launch, step=3) == filled(launch, step=Const(3)) == [0, 6, 12]
        assert filled(launch, step=Const(4)) == [0, 8, 16]
        assert filled(launch, function=negated) == [0, -1, -2]
        assert compilations() == len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda good, other: b"",
        lambda good, other: good[:-1],
        lambda good, other: good[:200] + bytes([good[200] ^ 1]) + good[201:],
        lambda good, other: other,
    ],
    ids=["empty", "cut", "flipped", "swapped"],
)
def test_a_damaged_file_is_replaced(folder, compilations, damage):
    filled(Kernel(fill))
    (file,) = folder.iterdir()
    filled(Kernel(fill), function=negated)
    (other,) = set(folder.iterdir()) - {file}
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    assert filled(Kernel(fill)) == filled(Kernel(fill)) == [0, 2, 4]
    assert compilations() == 3


def test_a_folder_where_the_file_belongs(folder):
    filled(Kernel(fill))
    (file,) = folder.iterdir()
    file.unlink()
    file.mkdir()
    assert filled(Kernel(fill)) == [0, 2, 4]
    assert list(folder.iterdir()) == [file]


def test_an_unwritable_cache_is_worth_one_warning(folder, caplog):
    folder.write_text("a file is in the way")
    assert filled(Kernel(fill)) == filled(Kernel(fill)) == [0, 2, 4]
    assert sum("FUSEWRIGHT_CACHE_DIR" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (kernel, "_toolchain", lambda: ("0", "0")),
        (kernel, "TARGET", TARGET._replace(vector_registers=1)),
    ],
    ids=["toolchain", "processor"],
)
def test_a_file_serves_only_what_made_it(folder, compilations, monkeypatch, owner, name, other):
    filled(Kernel(fill))
    monkeypatch.setattr(owner, name, other)
    filled(Kernel(fill))
    assert compilations() == 2


def test_threads_that_arrive_together_compile_once(folder, compilations):
    launch = Kernel(fill)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda step: filled(launch, step=step), range(40)))
    assert found == [[0, 2 * step, 4 * step] for step in range(40)]
    assert compilations() == 1


def weigh(totals, arrays, weight):
    for i in range(len(arrays)):
        totals[i] = weight * arrays[i][arrays[i].shape[0] - 1, 1] + arrays[0][0, 0]


def test_lists_of_any_length_and_floats_share_a_specialisation(folder, compilations):
    launch, arrays = Kernel(weigh), [torch.randn(rows, 7)[:, :3] for rows in (1, 4, 2)]
    for count, weight in ((3, 0.5), (1, -4.0)):
        totals = torch.empty(count)
        launch(totals, arrays[:count], weight)
        torch.testing.assert_close(totals, torch.stack([weight * a[-1, 1] + arrays[0][0, 0] for a in arrays[:count]]))
    assert compilations() == 1
    with pytest.raises(TypeError, match="one dtype and rank"):
        launch(totals, [arrays[0], arrays[1].double()], 1.0)


def test_generated_code_can_call_a_kernel_by_name(folder):
    compiled = Kernel(fill).specialise(((Job, ((torch.float32, 1), int)), doubled))
    text = f"""declare void @{compiled.name}(ptr)
    define void @caller(ptr %frame) {{ call void @{compiled.name}(ptr %frame) ret void }}"""
    module, machine, values = llvm.parse_assembly(text), TARGET.machine(), torch.empty(3)
    machine_code.optimise(module, ["caller"], machine)
    caller = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(*machine_code.load(machine.emit_object(module), "caller"))
    caller(struct.pack("6q", 0, 0, values.data_ptr(), 3, 1, 5))
    assert values.tolist() == [0, 10, 20]


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (Job(torch.empty(8)[::2], 1), ValueError, r"contiguous last axis: got strides \(2,\) for \(4,\)"),
        (Job(torch.empty(3, device="meta"), 1), ValueError, "no data in CPU memory"),
        (Job(torch._efficientzerotensor(3), 1), ValueError, "no data in CPU memory"),
        (Job(torch.empty(3), None), TypeError, "can't take None"),
    ],
)
def test_bad_arguments_never_reach_a_kernel(job, error, message):
    with pytest.raises(error, match=message):
        Kernel(fill)(job, doubled)


def test_a_kernel_may_not_need_a_runtime_library():
    def arctangent(values):
        values[0] = math.erf(np.float64(values[0]))

    with pytest.raises(TypeError, match="needs a runtime library"):
        Kernel(arctangent)(torch.ones(1))


@pytest.mark.parametrize("has_it", [False, True])
def test_arms_dot_product_is_found_though_llvm_does_not_list_it(has_it, monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"dot": has_it})
    assert ("+dotprod" in choose_target(None).features.split(",")) == has_it


def test_an_unknown_instruction_set_lists_the_known():
    assert choose_target(TARGET.isa).vector_bytes == TARGET.vector_bytes
    with pytest.raises(ValueError, match=f"'mmx'.*{TARGET.isa}"):
        choose_target("mmx")
