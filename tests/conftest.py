import gc
import os
from collections import Counter

# Workers share the cores, so a thread that spins takes another's time. Libraries read these as they are imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusewright.core import internals
from fusewright.core.plans import forget_plans

# No deadline: an example may be the one that compiles a kernel.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


gc.set_threshold(50_000)  # Dynamo and Numba make objects by the million, and most of them live on

_FEW_LONG_TESTS = "test_processes", "test_library", "test_node_cases", "test_pretrained", "test_properties"


@pytest.hookimpl(trylast=True)  # after a marker has chosen the tests
def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left alone with one at the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.stem not in _FEW_LONG_TESTS, -counts[item.path], item.path))


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Each full collection, and each `rescale`, would walk all that earlier files have imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _empty_strided(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


@pytest.fixture(autouse=True)
def _poisoned_memory(request, monkeypatch):
    """In this mode torch fills new tensors with NaN, so an element that a kernel fails to write shows."""
    poisoned = request.node.get_closest_marker("kernels") is not None
    torch._C._set_deterministic_algorithms(poisoned)  # the public switch imports Inductor, which takes seconds
    if poisoned:
        monkeypatch.setattr(internals, "empty_strided_cpu", _empty_strided)  # the quick one knows no such mode
    forget_plans()  # they hold the allocator, and any threshold that a test has changed
    yield
    torch._C._set_deterministic_algorithms(False)
