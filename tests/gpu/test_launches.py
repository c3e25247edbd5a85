"""Launches: how many, and where they read and write. The last tests need a GPU."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.cli.checking import checks
from fusewright.core import gpu
from fusewright.points import gpu as points
from fusewright.reparam import gpu as reparam
from fusewright.reparam.op import weight_norms
from tests.gpu.interpreter import BUILDER
from tests.reparam.operator_cases import formula, pair, results


def test_one_launch_each_way_for_all_cached_weights(interpreter):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ConvTranspose1d(3, 2, 3), nn.Linear(6, 2))
    for layer, dim in zip(model, (0, 1, None), strict=True):
        fw.apply_weight_norm(layer, "weight", dim)
    interpreter.launches.clear()
    with fw.cached_weights(model):
        model(torch.randn(1, 2, 6)).sum().backward()
    assert interpreter.launches == ["normalise"] * 2


def test_many_weights_have_the_bits_of_single_calls(gpu_kernels):
    ways = [((2, 7), 0), ((0, 3), 0), ((3, 40), 1), ((5,), None), ((3, 2, 2), 1), ((2, 2), 0)]
    vs, gs = zip(*(pair(*way, torch.float16 if way[1] is None else torch.float32) for way in ways), strict=True)
    dims, grads = [dim for _, dim in ways], [torch.randn_like(v) for v in vs]
    weights = weight_norms(vs, gs, dims)
    torch.autograd.backward(weights, grads)
    for v, g, dim, grad, weight in zip(vs, gs, dims, grads, weights, strict=True):
        assert all(map(torch.equal, (weight, v.grad, g.grad), results(fw.weight_norm, v, g, dim, grad)))


def test_a_grid_too_large_for_one_launch(interpreter, monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_PROGRAMS", 2)
    v, g = pair((5, 41), 0)
    torch.testing.assert_close(fw.weight_norm(v, g), formula(v, g, 0))
    assert len(interpreter.launches) == 3


def test_a_cuda_graph_gets_a_launch_for_each_weight_and_no_table(interpreter, monkeypatch):
    monkeypatch.setattr(reparam, "is_capturing", lambda device: True)
    monkeypatch.delattr(reparam, "upload")
    vs, gs = zip(pair((2, 7), 0), pair((3, 4), 1), strict=True)
    torch.testing.assert_close(weight_norms(vs, gs, [0, 1]), list(map(formula, vs, gs, [0, 1])))
    assert interpreter.launches == ["normalise"] * 2


def test_g_on_another_device_before_the_backward_is_an_error(interpreter):
    v, g = pair((2, 3), 0)
    with pytest.raises(ValueError, match="moved to cpu and meta"):
        reparam.backward([(v, g.to("meta"), 0, torch.ones(2, 3), True)])


def test_a_freed_storage_is_an_error(interpreter):
    freed = torch.ones(1, 2, 3)
    freed.untyped_storage().resize_(0)
    for call in (lambda: fw.weight_norm(freed, torch.ones(1, 1, 1)), lambda: fw.chamfer(freed, freed)):
        with pytest.raises(ValueError, match="no data"):
            call()


def everything(device):
    """Each kernel, with ragged edges, from a fresh start to the gradients."""
    x, y, v, g = (
        torch.randn(*shape).to(device).requires_grad_() for shape in [(2, 35, 2), (2, 66, 2), (2100, 3), (1, 3)]
    )
    lengths = torch.tensor([66, 9])

    def run():
        loss = fw.chamfer_distance(x, y, y_lengths=lengths)
        loss = loss + fw.PointIndex(y, lengths=[50, 66]).query(x[:, :3], 2).dist.sum()
        loss = loss + fw.pairwise_chamfer([x[0, :3], x[1, :2]], y[:1, :4]).sum()
        loss = loss + fw.weight_norm(v[:24].view(2, 3, 12), g[..., None], 1).sin().sum()  # in packs
        loss = loss + sum(weight.sin().sum() for weight in weight_norms([v, v[:10:2]], [g, g.double()], [1, 1]))
        return torch.autograd.grad(loss, (x, y, v, g))

    return run


def test_no_race_and_no_stray_access(interpreter, monkeypatch):
    """The interpreter runs one program at a time, so it shows no race. Its log of addresses can rule them out.

    An address in a table must belong to a tensor that is still alive at the launch.
    """
    reads, writes, addressed, data_ptr = [], [], weakref.WeakValueDictionary(), torch.Tensor.data_ptr
    load, store = BUILDER.create_masked_load, BUILDER.create_masked_store

    def logged(function, log, mask_at):
        def access(*arguments):
            log.append(arguments[0].data[arguments[mask_at].data.astype(bool)])
            return function(*arguments)

        return access

    def audited(kernel, device, programs, arguments):
        interpreter(kernel, device, programs, arguments)
        written, read = np.concatenate(writes), np.concatenate(reads)
        assert len(np.unique(written)) == len(written), f"{kernel.function} writes an address twice"
        assert not np.isin(read, written).any(), f"{kernel.function} reads what it writes"
        strays = np.concatenate([written, read])
        for tensor in [argument for argument in arguments if torch.is_tensor(argument)] or addressed.values():
            strays = strays[(strays < data_ptr(tensor)) | (strays >= data_ptr(tensor) + tensor.nbytes)]
        assert not len(strays), f"{kernel.function} leaves its tensors"
        reads.clear()
        writes.clear()

    monkeypatch.setattr(BUILDER, "create_masked_load", logged(load, reads, 1))
    monkeypatch.setattr(BUILDER, "create_masked_store", logged(store, writes, 2))
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: data_ptr(addressed.setdefault(id(tensor), tensor)))
    monkeypatch.setattr(points, "_LARGEST_SCAN", 40)
    with gpu.emulated(audited):
        everything("cpu")()
    assert set(interpreter.launches) == {"_encode", "_pack", "_enclose", "_search", "_gather", "normalise"}


needs_device = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@needs_device
def test_the_host_never_waits_and_any_device_and_stream_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(points, "_LARGEST_SCAN", 40)
    expected = everything("cuda:0")()
    for device in range(torch.cuda.device_count()):
        torch.manual_seed(0)
        run, stream = everything(f"cuda:{device}"), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream), torch.cuda.device(0):
            torch.cuda.set_sync_debug_mode("error")
            try:
                found = run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        assert all(torch.equal(ours.cpu(), theirs.cpu()) for ours, theirs in zip(found, expected, strict=True))


@needs_device
def test_a_cuda_graph_replays_with_new_values():
    x, y, v, g = (torch.randn(shape, device="cuda") for shape in [(2, 50, 3), (2, 5000, 3), (4, 9), (4, 1)])
    lengths = torch.tensor([5000, 9], device="cuda")

    def run():
        return *fw.chamfer(x, y, x_lengths=[50, 7], y_lengths=lengths), *weight_norms([v, v.T], [g, g.T], [0, 1])

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    for tensor in (x, y, v, g):
        tensor.normal_()
    lengths.sub_(2)
    graph.replay()
    assert all(map(torch.equal, found, run()))


@needs_device
def test_info_checks_pass_on_the_device():
    for _, run in checks(torch.device("cuda", 0)):
        run()
