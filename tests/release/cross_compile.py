"""Compiles every CPU kernel for aarch64, and runs none. The target is fixed on import, so this is a program.

The tests of exported libraries run compiled models there, an LSTM among them.
"""

import contextlib
import gc
import re
from unittest import mock

import llvmlite.binding as llvm
import torch

with mock.patch.multiple(
    llvm,
    get_process_triple=lambda: "aarch64-unknown-linux-gnu",
    get_host_cpu_name=lambda: "generic",
    get_host_cpu_features=lambda: llvm.FeatureMap(neon=True),
):
    import fusewright as fw
    from fusewright.core import codegen, kernel, threads
    from fusewright.core.target import TARGET
    from fusewright.formats import lzf, source
    from fusewright.linalg import top_k

compiled = set()


def assemble(self, frame):
    if (signature := frame.signature) not in self._specialisations:
        machine = TARGET.machine()
        assembly = machine.emit_assembly(codegen.optimised_module(self.function, signature, "entry", machine))
        assert re.search(r"\bx\d+\b", assembly), assembly
        called = set(re.findall(r"^\s+(?:bl|b)\s+([\w$]+)$|:abs_g0\w*:([\w$]+)$", assembly, re.MULTILINE))
        foreign = {"".join(names) for names in called} - set(re.findall(r"^([\w$]+):", assembly, re.MULTILINE))
        # Any C library has these. The compiler's own helpers, such as those that round to bfloat16, may be missing.
        assert foreign <= {threads.POOL_SYMBOL, "memcpy", "memmove", "memset"}, (self.function, foreign)
        compiled.add(self)
        self._specialisations[signature] = None
    return lambda *bases: None


def call_every_kernel():
    x = torch.rand(2, 3000, 3, requires_grad=True)
    fw.chamfer_distance(x, x).backward()
    with torch.no_grad():
        fw.knn(x[:, :40].double(), x[:, :40], 3, norm=1)
        fw.knn(x[:, :1], x, 2)
        fw.pairwise_chamfer(x, x)
        fw.knn(*torch.rand(2, 500, 200), 2)
        fw.ball_query(x, x, 0.1, 4)
        fw.farthest_points(x, 4)
        fw.emd(x, x)
    fw.mesh_distance(x, x, torch.tensor([[0, 1, 2]])).dist.sum().backward()
    with contextlib.suppress(source.BadFile):  # since nothing runs, nothing is unpacked
        lzf.decompress(b"\0a", 1, 0)
    values, places, keys = torch.empty(1, 1), torch.empty(1, 3, 1, dtype=torch.int64), torch.empty(1, 2, 1).int()
    top_k.top_k(values, places[0], values, top_k.Order(top_k.float_key, 0), top_k.Room(keys, places))
    for dim, dtype in ((0, torch.float16), (1, torch.bfloat16)):
        v = torch.randn(300, 300, dtype=dtype, requires_grad=True)
        fw.weight_norm(v, v.detach().sum(1 - dim, keepdim=True), dim).sum().backward()
    steps = torch.randn(40, 3, 64, requires_grad=True)
    fw.GRU(64, 33, bidirectional=True)(steps)[0].sum().backward()


if __name__ == "__main__":
    assert TARGET.isa == "neon"
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with mock.patch.object(kernel.Kernel, "bind", assemble):
        call_every_kernel()
    missed = [found.function for found in gc.get_objects() if type(found) is kernel.Kernel and found not in compiled]
    assert not missed, f"no call reaches {missed}"
