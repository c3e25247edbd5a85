"""What `test_processes` runs, each in an interpreter of its own: `python scenarios.py NAME`."""

import ctypes
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fusewright as fw
from fusewright.core import kernel, machine_code, threads


def check_weight_norm(dtype=torch.float32):
    v, g = torch.randn(128, 512, dtype=dtype), torch.rand(128, 1, dtype=dtype)  # enough for two threads
    weight = fw.weight_norm(v, g).numpy()
    v, g = v.numpy().astype(float), g.numpy().astype(float)  # torch's own threads would hang in a forked process
    assert abs(weight - g * v / (v * v).sum(1, keepdims=True) ** 0.5).max() < torch.finfo(dtype).eps


def check_every_family(_=None):
    x, y = torch.randn(2, 1500, 3), torch.randn(2, 1000, 3)
    distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    assert_close(fw.chamfer(x, y).dist1, distances.amin(2).square())
    layer, steps = fw.LSTM(8, 256).requires_grad_(False), torch.randn(20, 1, 8)
    assert_close(layer(steps), torch.nn.LSTM.forward(layer, steps))
    check_weight_norm()
    return threads.why_serial() or ""


def only_import():
    assert not {"numba", "scipy", "onnx", "triton", "rich", "matplotlib", "torch._dynamo", "sympy"} & set(sys.modules)
    assert not {"laspy", "lazrs", "h5py", "pye57", "trimesh"} & set(sys.modules)


def read_only():
    if os.geteuid() == 0:  # root ignores permissions until it gives up that capability
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        libc.capget(header, sets)
        sets[0] &= ~0b10  # CAP_DAC_OVERRIDE
        libc.capset(header, sets)
    for folder in (Path(fw.__file__).parent, Path.home()):
        assert not os.access(folder, os.W_OK, effective_ids=True), folder
    check_weight_norm()


def compile_together():
    print("ready", flush=True)
    for name in input().split():
        check_weight_norm(getattr(torch, name))


def load_only():
    check_weight_norm(torch.float16)
    check_weight_norm(torch.float32)
    assert "numba" not in sys.modules


def threads_and_workers():
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(check_every_family, range(12))) == {""}
    check_every_family()  # the main thread's pool is running when it forks
    for start, workers in (("fork", 2), ("spawn", 1)):
        loader = DataLoader(range(4), collate_fn=check_every_family, num_workers=workers, multiprocessing_context=start)
        assert ["forked" in reason for reason in loader] == [start == "fork"] * 4


def fork_during_a_compilation():
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    started, compile_kernel = threading.Event(), kernel.Kernel._compile
    kernel.Kernel._compile = lambda *arguments: (started.set(), compile_kernel(*arguments))[1]
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(check_weight_norm)
        started.wait()
        if not (child := os.fork()):
            signal.alarm(300)  # a child that hangs must not outlive the test
            check_weight_norm()
            check_weight_norm(torch.float64)
            os._exit(0)
        compiling.result()
    assert os.waitpid(child, 0)[1] == 0


def ctrl_c_while_numba_is_imported():
    class Interrupter:
        def find_spec(self, name, *_):
            if name == "numba.core.typing.templates":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(0, Interrupter())
    with pytest.raises(KeyboardInterrupt):
        check_weight_norm()
    check_weight_norm()
    assert gc.isenabled()


def without_a_pool():
    threads._why_serial, machine_code.POOL_ADDRESS = "there is no pool", None
    check_weight_norm()


def without_numba():
    check_weight_norm()
    assert not machine_code._engines


if __name__ == "__main__":
    globals()[sys.argv[1]]()
