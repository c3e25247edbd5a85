"""The host's side of a call on a GPU: it never waits, and without kernels it takes the reference and says so."""

import functools
import logging
import sys
import types
from unittest import mock

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode

import fusewright as fw
from fusewright.core import dispatch, gpu, transfers
from fusewright.points import checks, reference
from fusewright.reparam.op import weight_norms
from tests.points.test_transforms import LargestTensor

CALLS = {
    "chamfer": lambda x, y: fw.chamfer_distance(x, y, y_lengths=[7, 9], squared=False),
    "one_way": lambda x, y: fw.chamfer_distance(x, y, x_lengths=torch.tensor([7, 9]), one_way=True, norm=1),
    "hausdorff": lambda x, y: fw.chamfer_distance(x, y, point_reduction="max"),
    "knn": lambda x, y: fw.knn(x, y, 20).dist.sum(),
    "index": lambda x, y: fw.PointIndex(y, lengths=[7, 9]).query(x, 2).dist.sum(),
    "ball": lambda x, y: fw.ball_query(x, y, 0.1, 20, y_lengths=[7, 9], order="index").dist.sum(),
    "sample": lambda x, y: (x + y)[0, fw.farthest_points(x, 5, lengths=[7, 9], start=[1, 2])].sum(),
    "pairwise": lambda x, y: fw.pairwise_chamfer([x[0], x[1, :3]], y, squared=False).sum(),
    "weight_norm": lambda x, y: fw.weight_norm(x, y[:1, :1], 2).sum(),
    "weight_norms": lambda x, y: sum(map(torch.sum, weight_norms([x, y], [x[:, :1, :1], y[:1, :1]], [0, 2]))),
}


def without_values(size, dtype=torch.float32):
    return [torch.empty(2, size, 3, device="meta", dtype=dtype, requires_grad=True) for _ in range(2)]


@pytest.fixture
def launches(monkeypatch):
    """Meta tensors take the GPU path. They have no values, so any attempt to read one back is an error."""
    found = []

    def launch(kernel, device, programs, arguments):
        assert {device, *(a.device for a in arguments if torch.is_tensor(a))} == {torch.device("meta")}
        assert 0 < programs < 2**31
        found.append(kernel.function.__name__)

    monkeypatch.setattr(dispatch, "why_not_on", lambda device, gpu: None if gpu else "it is a GPU")
    with gpu.emulated(launch):
        yield found


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(dispatch, "_reported", set())
    with caplog.at_level(logging.INFO, "fusewright"):
        yield caplog


@pytest.mark.parametrize("size", [10, 1_000_000])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_call_reads_from_the_device(call, size, launches, said):
    leaves = without_values(size, torch.bfloat16)
    assert [grad.shape for grad in torch.autograd.grad(call(*leaves), leaves)] == [(2, size, 3)] * 2
    assert launches
    assert not said.messages


def test_lengths_are_checked_on_the_host_where_they_live_there(launches):
    with pytest.raises(ValueError, match=r"y_lengths\[1\] is 11"), torch.device("meta"):
        fw.chamfer(*without_values(10), y_lengths=[7, 11])
    assert not launches


def test_a_cuda_graph_does_not_read_lengths_back(launches, monkeypatch):
    lengths = torch.empty(2, dtype=torch.int64, device="meta")
    with pytest.raises(NotImplementedError, match="meta"):
        fw.chamfer(*without_values(10), y_lengths=lengths)
    monkeypatch.setattr(checks, "is_capturing", lambda device: device.type == "meta")
    fw.chamfer(*without_values(10), y_lengths=lengths)
    assert launches.count("_search") == 2


def test_unchecked_lengths_are_clamped(interpreter, monkeypatch):
    x, y = torch.randn(2, 2, 5, 3)
    expected = fw.chamfer(x, y, y_lengths=[5, 0])
    monkeypatch.setattr(checks, "is_capturing", lambda device: True)
    torch.testing.assert_close(fw.chamfer(x, y, y_lengths=[2**40, -3]), expected)


@pytest.mark.parametrize("capturing", [False, True])
def test_an_upload_pins_memory_except_in_a_cuda_graph(capturing, monkeypatch):
    empty, values, device = torch.empty, torch.tensor([[1, 2**40], [3, 4]]), torch.device("cuda", 1)
    monkeypatch.setattr(transfers, "is_capturing", lambda device: capturing)
    move = mock.Mock(side_effect=lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda *arguments, **options: move(*arguments, **options))
    with mock.patch("torch.empty", side_effect=lambda shape, dtype, **_: empty(shape, dtype=dtype)) as allocate:
        uploaded = transfers.upload(values, device)
    assert torch.equal(uploaded, values)
    assert allocate.call_args.kwargs.get("pin_memory", False) != capturing
    assert move.call_args == (None if capturing else mock.call(mock.ANY, device, non_blocking=True))


def test_autocast_changes_nothing(interpreter):
    x, y = torch.randn(2, 2, 5, 3) * 300
    calls = fw.chamfer, fw.pairwise_chamfer, lambda x, y: fw.weight_norm(x, y[:, :1, :1])
    expected = [call(x, y) for call in calls]
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close([call(x, y) for call in calls], expected, rtol=0, atol=0)


def test_compiled_code_for_a_gpu_holds_the_registered_operators(monkeypatch):
    monkeypatch.setattr(gpu, "_probe", lambda index: None)
    with FakeTensorMode():
        x, y, g = (torch.empty(shape, device="cuda") for shape in [(2, 5, 3), (2, 6, 3), (2, 1, 1)])

    def model(x, y, g):
        return fw.chamfer_distance(fw.weight_norm(x, g), y, y_lengths=[3, 4]) + fw.knn(x, y, 2).dist.sum()

    targets = []

    def backend(module, _):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return lambda *_: (None,)

    torch.compile(model, backend=backend, fullgraph=True)(x, y, g)
    ours = [target.split(".")[1] for target in targets if target.startswith("fusewright.")]
    assert ours == ["weight_norm", "chamfer", "nearest_neighbours"]


@pytest.mark.parametrize("name", ["chamfer", "knn", "index", "pairwise", "weight_norms"])
def test_other_devices_take_the_reference_and_say_so(name, said):
    CALLS[name](*without_values(10))
    assert said.messages
    assert all(message.endswith("because there is no kernel for meta tensors.") for message in said.messages)


def test_the_plain_search_goes_in_chunks():
    with LargestTensor() as largest:
        reference.neighbours(*without_values(6000), None, None, 20, 2)
    assert 0 < largest.elements < 1.01 * reference._PAIRS_AT_ONCE < 6000**2 / 2


def test_a_gpu_without_triton_borrows_the_cpus_search(monkeypatch):
    monkeypatch.setattr(gpu, "_probe", lambda index: "Triton is not installed")
    with FakeTensorMode():
        x = torch.empty(2, 6000, 3, device="cuda")
    graphs = []

    def backend(module, _):
        graphs.append(module.graph)
        return lambda *_: (None,)

    torch.compile(lambda x: fw.farthest_points(x, 2), backend=backend, fullgraph=True)(x)
    (search,) = graphs[0].find_nodes(op="call_function", target=torch.ops.fusewright.farthest_points.default)
    assert search.args[0].meta["example_value"].is_cpu
    assert graphs[0].output_node().args[0][0].meta["example_value"].is_cuda


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_without_triton_takes_the_reference_and_says_so(compiled, said, monkeypatch):
    monkeypatch.setattr(gpu, "_probe", lambda index: "Triton is not installed")
    with FakeTensorMode():
        v, g = torch.empty(2, 3, device="cuda"), torch.empty(2, 1, device="cuda")
    if compiled:
        torch.compile(lambda: fw.weight_norm(v, g), backend=lambda *_: lambda *_: (None,), fullgraph=True)()
    else:
        with v.fake_mode:
            assert fw.weight_norm(v, g).is_cuda
    assert said.messages == ["weight_norm uses its reference in plain torch, because Triton is not installed."]


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("module", "capability", "start", "reason"),
    [
        (triton, (9, 0), dict, None),
        (None, (9, 0), dict, "Triton is not installed"),
        (types.SimpleNamespace(__version__="3.5.1"), (9, 0), dict, "Triton 3.5.1 is older than 3.6"),
        (triton, (6, 1), dict, "Triton needs compute capability 7.5, and this GPU has 6.1"),
        (triton, (9, 0), no_compiler, "Triton can't start (Failed to find C compiler)"),
    ],
)
def test_why_a_gpu_gets_no_kernels(module, capability, start, reason, monkeypatch, caplog):
    monkeypatch.setattr(triton.runtime.driver, "_active", types.SimpleNamespace(get_current_target=start))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setitem(sys.modules, "triton", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu, "_why_no_triton", functools.cache(gpu._why_no_triton.__wrapped__))
    assert [gpu._probe.__wrapped__(index) for index in (0, 1)] == [reason] * 2
    can_be_mended = reason is not None and "capability" not in reason
    assert [reason in warning and "C compiler" in warning for warning in caplog.messages] == [True] * can_be_mended
