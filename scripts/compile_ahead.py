"""Fills the kernel cache for another processor, with what `fusewright info --check` will ask for there.

An emulator takes ten times as long to compile as its host. So the host goes through the checks with machine code that
does nothing. The arguments are the other processor's triple, name and features, as LLVM gives them there.
"""

import contextlib
import ctypes
import sys
from unittest import mock

import llvmlite.binding as llvm
import torch

LEFT_OUT = "scan"  # so that the compiler is seen to work there too

triple, cpu, flags = sys.argv[1:]
features = llvm.FeatureMap({flag[1:]: flag[0] == "+" for flag in flags.split(",")})
with mock.patch.multiple(
    llvm, get_process_triple=lambda: triple, get_host_cpu_name=lambda: cpu, get_host_cpu_features=lambda: features
):
    from fusewright.cli.checking import checks
    from fusewright.core import kernel, machine_code

nothing = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 0)
address = ctypes.cast(nothing, ctypes.c_void_p).value

with (
    mock.patch.object(machine_code, "load", lambda code, *symbols: [address] * len(symbols)),
    mock.patch.object(kernel, "launcher", return_value=lambda *bases: None),
    mock.patch.object(torch.testing, "assert_close"),
):
    for name, run in checks(torch.device("cpu")):
        for threads in () if name == LEFT_OUT else (1, 2):
            torch.set_num_threads(threads)
            with contextlib.suppress(AssertionError, RuntimeError):  # the results are garbage, and a model's are empty
                run()
