"""Every binary that a launch can select, compiled for GPUs that aren't here."""

import functools
import re
import sys

import pytest
import torch

from fusewright.core import gpu
from fusewright.core.dtypes import FLOATS
from fusewright.points import gpu as points
from fusewright.reparam import gpu as reparam
from tests.gpu.ahead_of_time import TARGETS, Launch, resources

BINARIES = {"_encode": 2, "_pack": 2, "_enclose": 2, "_search": 4, "_gather": 2, "_sample": 2, "normalise": 8}


def search_and_differentiate(dtype, size, dims, k, norm, lengths):
    cloud = points.clouds(
        torch.zeros(1 + size * dims, dtype=dtype)[size % 2 :][: size * dims].view(1, -1, dims), lengths
    )
    distances, indices = points.one_way(cloud, cloud, k, norm, None)
    points.backward([cloud, cloud], [indices, None], [distances, None], [True, True], k, norm)
    points.pairwise_means(cloud, cloud, True)
    points.farthest(cloud, lengths, k)


def normalise(dtype, g_dtype):
    v, g = torch.zeros(2, 100_000, dtype=dtype), torch.zeros(2, 1, dtype=g_dtype)
    for calls in ([(v[:, :7], g, 0)], [(v, g[0], None), (v, g, 0), (v.T, g.T, 1)]):
        reparam.forward(calls)
        reparam.backward([(*call, call[0], call[2] == 0) for call in calls])


@functools.cache
def launches():
    """Those of calls that differ in every way that a user's can."""
    found = []
    with gpu.emulated(lambda kernel, *launch: found.append(Launch(kernel.function, launch[-1], kernel.options))):
        for dtype in (torch.float32, torch.float64):
            search_and_differentiate(dtype, 1, 1, 1, 1, None)
            search_and_differentiate(dtype, 5001, 3, 1, 2, torch.tensor([7]))
            search_and_differentiate(dtype, 8192, 2, 5, 2, None)
            search_and_differentiate(dtype, 64, 48, 64, 1, torch.tensor([0, 1])[1:])
        for dtype in FLOATS:
            for g_dtype in FLOATS:
                normalise(dtype, g_dtype)
    return found


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", BINARIES)
def test_every_binary_compiles_without_spills(name, target, tmp_path):
    distinct = {launch.configuration(target): launch for launch in launches() if launch.kernel.__name__ == name}
    assert len(distinct) == BINARIES[name]
    for launch in distinct.values():
        binary = launch.compile(target)
        assert "tt.atomic" not in binary.asm["ttir"]
        assert_offsets_are_wide(binary.asm["ttir"])
        if target.startswith("sm_"):
            used = resources(binary, tmp_path)
            assert (used["STACK"], used["LOCAL"]) == (0, 0), used
            assert not re.search(r"\b(fma|mad)\.[\w.]*f(32|64)|\.ftz\.", binary.asm["ptx"])
            if name == "normalise":
                assert_weights_move_as_vectors(binary, backward=launch.arguments[-1])
        elif name in ("_search", "_sample"):
            assert not re.search(r"v_(pk_)?(fma|fmac|mad|mac)_f64|v_pk_fma_f32", binary.asm["amdgcn"])


@pytest.mark.parametrize("target", ["sm_{}{}".format(*gpu._OLDEST_NVIDIA), "sm_80"])
@pytest.mark.parametrize("name", BINARIES)
def test_older_gpus(name, target, tmp_path):
    """They lack some of sm_90's bfloat16 and warp reductions. For each kernel, the binary that would miss them most."""
    own = [launch for launch in launches() if launch.kernel.__name__ == name]
    launch = next((launch for launch in own if "bfloat16" in str(launch.configuration(target))), own[0])
    assert resources(launch.compile(target), tmp_path)["STACK"] == 0


def test_sizes_and_alignments_select_no_binary():
    """`Kernel.launch` relies on it. Left to itself, ROCm's backend also tells apart tensors of over 2 GiB."""
    launch = next(launch for launch in launches() if launch.kernel.__name__ == "_search")
    large = {dtype: torch.empty(2**31, dtype=dtype, device="meta") for dtype in (torch.float32, torch.int64)}
    for number in (1, 16, 2**40):
        changed = [large[a.dtype][number % 2 :] if torch.is_tensor(a) else number for a in launch.arguments[:-1]]
        other = launch._replace(arguments=(*changed, launch.arguments[-1]))
        assert all(other.configuration(target) == launch.configuration(target) for target in TARGETS)


def assert_offsets_are_wide(ir):
    """No size arrives in 32 bits, and the only 32-bit offsets are those within a tile."""
    signature = next(line for line in ir.splitlines() if "tt.func public" in line)
    assert ": i32" not in signature
    constant = set(re.findall(r"(%[\w#]+) = (?:arith.constant|tt.make_range)", ir))
    for result, source in re.findall(r"(%[\w#]+) = tt.(?:expand_dims|broadcast) (%[\w#]+)", ir):
        if source in constant:
            constant.add(result)
    narrow = re.findall(r"tt.addptr %[\w#]+, (%[\w#]+) : .*, (?:tensor<[\dx]+)?i32", ir)
    assert set(narrow) <= constant


def assert_weights_move_as_vectors(binary, *, backward):
    """Each pass over `v` and the gradient has loads of 16 bytes, and each lane of a tile is one thread."""
    loads = re.findall(r"ld\.global\.(?:v4\.b32|v2\.b64)", binary.asm["ptx"])
    stores = re.findall(r"st\.global\.(?:v4\.b32|v2\.b64)", binary.asm["ptx"])
    assert len(loads) >= (4 if backward else 2) * len(stores) > 0
    assert set(re.findall(r"threadsPerWarp = \[(\d+), \d+, (\d+)\]", binary.asm["ttgir"])) == {("1", "1")}


def test_no_kernel_is_left_out():
    modules = [module for name, module in sys.modules.items() if name.startswith("fusewright.")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, gpu.Kernel)]
    assert {kernel.function.__name__ for kernel in kernels} == set(BINARIES)
