"""Devices with no kernels of ours and no float64, such as Apple's GPUs. Two doubles stand in for one."""

import pytest
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusewright as fw
from fusewright.compat import chamfer3d, kaolin, knn_cuda, pointnet2, pytorch3d, simple_knn, torch_cluster
from fusewright.compiler.graph import ops
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.interpreter import Interpreter
from tests.precision.models import gemma, mlp, token_ids

CPU, MPS = torch.device("cpu"), torch.device("mps")
POINTS = 400


class OnApple(Tensor):
    """A CPU tensor that says that it is not."""

    device, is_cpu, is_mps = MPS, False, True
    __torch_function__ = torch._C._disabled_torch_function_impl


class Apple(TorchFunctionMode):
    """Moves tensors to and from `OnApple`, and refuses what the device would. It notes the largest tensor."""

    largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        places = {OnApple is type(x) for x in leaves if isinstance(x, Tensor) and (x.ndim or OnApple is type(x))}
        assert len(places) < 2 or function.__name__ in ("__getitem__", "to"), f"{function} mixes devices"
        named = [torch.device(x) for x in leaves if isinstance(x, torch.device) or (type(x) is str and x == "cpu")]
        is_there = function is not Tensor.cpu and (named == [MPS] if named else True in places)
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs or {}))

        def placed(tensor):
            assert not (is_there and tensor.dtype == torch.float64), f"{function} asks for float64"
            self.largest = max(self.largest, tensor.numel())
            return (
                tensor if is_there == (OnApple is type(tensor)) else tensor.as_subclass(OnApple if is_there else Tensor)
            )

        return tree_map_only(Tensor, placed, function(*args, **kwargs))


def triangles(y):
    return torch.arange(POINTS - 1, device=y.device).view(-1, 3)


SEARCHES = {
    "chamfer": lambda x, y: fw.chamfer(x, y, y_lengths=[POINTS, 7]),
    "loss": lambda x, y: fw.chamfer_distance(x, y, squared=False),
    "knn": lambda x, y: fw.knn(x, y, 3),
    "index": lambda x, y: fw.PointIndex(y, lengths=[POINTS, 7]).query(x, 3),
    "ball": lambda x, y: fw.ball_query(x, y, 0.2, 3),
    "sample": lambda x, y: fw.farthest_points(x, 9, start=[1, 2]),
    "pairwise": lambda x, y: fw.pairwise_chamfer([x[0], x[1, :50]], y),
    "emd": fw.emd,
    "mesh": lambda x, y: fw.mesh_distance(x, y, triangles(y)),
    "cloud metrics": lambda x, y: fw.cloud_metrics(x, y).cd_l2,
    "set metrics": lambda x, y: [fw.set_metrics(x, y, distance=name).mmd for name in ("chamfer", "emd")],
    "chamfer3d": lambda x, y: chamfer3d.chamfer_3DDist()(x, y),
    "kaolin": lambda x, y: kaolin.sided_distance(x, y),
    "knn_cuda": lambda x, y: knn_cuda.KNN(3, transpose_mode=True)(x, y),
    "pointnet2": lambda x, y: (pointnet2.three_nn(x, y), pointnet2.furthest_point_sample(x, 9)),
    "pytorch3d": lambda x, y: (pytorch3d.knn_points(x, y, K=3)[:2], pytorch3d.chamfer_distance(x, y)[0]),
    "simple_knn": lambda x, y: simple_knn.distCUDA2(x[0]),
    "torch_cluster": lambda x, y: (
        torch_cluster.knn(x[0], y[0], 3),
        torch_cluster.radius(x[0], y[0], 0.1, None, None, 3),
    ),
}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_search_borrows_the_cpus_kernels(search, monkeypatch):
    monkeypatch.delattr("fusewright.points.reference._table")  # which measures every pair
    clouds = [torch.rand(2, POINTS, 3, requires_grad=True) for _ in range(2)]

    def outcome(results):
        leaves = tree_leaves(results)
        losses = [x.as_subclass(Tensor).sum() for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        return leaves, losses and torch.autograd.grad(sum(losses), clouds, materialize_grads=True)

    with Apple() as device:
        found = search(*(cloud.to(MPS) for cloud in clouds))
    assert all(x.is_mps for x in tree_leaves(found) if isinstance(x, Tensor))
    assert device.largest < POINTS**2 / 10
    found = tree_map_only(Tensor, lambda x: x.as_subclass(Tensor), found)
    torch.testing.assert_close(outcome(found), outcome(search(*clouds)))


def test_a_compiled_graph_leaves_its_float64_on_the_host():
    g = Builder()
    x = g.input("x", torch.float32, (3, 3))
    wide, small = ops.cast(g, x, torch.float64), ops.cast(g, x, torch.int8)
    third = ops.apply(g, "mul", wide, g.scalar(1 / 3, torch.float64))
    graph = g.finish([ops.apply(g, "add", ops.cast(g, third, torch.float32), x), ops.matmul(g, small, small)])
    values = 50 * torch.rand(3, 3)
    with Apple():
        found = Interpreter({}, {}, MPS).run(graph, [values.to(MPS)])
    assert all(tensor.is_mps for tensor in found)
    assert all(map(torch.equal, found, Interpreter({}, {}).run(graph, [values])))


class NoFloat64(TorchDispatchMode):
    """For code with dispatch modes of its own. A tensor is on the device unless it comes from `cpu()`."""

    def __init__(self):
        super().__init__()
        self.on_host = set()

    def is_mps(self, tensor):
        return StorageWeakRef(tensor.untyped_storage()) not in self.on_host

    def cpu(self, tensor):
        self.on_host.add(StorageWeakRef((copy := tensor.clone()).untyped_storage()))
        return copy

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sources, results = ([x for x in tree_leaves(nest) if isinstance(x, Tensor)] for nest in (args, result))
        if function is torch.ops.aten.lift_fresh.default and result.dtype == torch.float64:
            sources = []
            self.on_host.add(StorageWeakRef(result.untyped_storage()))  # Python's numbers start there
        if any(map(self.is_mps, sources)):
            assert torch.float64 not in [x.dtype for x in results], f"{function} asks for float64"
        elif sources:
            self.on_host.update(StorageWeakRef(x.untyped_storage()) for x in results)
        return result


@pytest.fixture
def no_float64(monkeypatch):
    mode = NoFloat64()
    monkeypatch.setattr(Tensor, "is_mps", property(mode.is_mps), raising=False)
    monkeypatch.setattr(Tensor, "cpu", lambda tensor: mode.cpu(tensor), raising=False)
    with mode, pytest.raises(AssertionError, match="asks for float64"):
        torch.ones(1).double()
    return mode


def test_scaling_needs_no_float64(no_float64):
    x = torch.randn(4, 8)
    with no_float64:
        model = mlp()
        expected = model(x)
        assert fw.audit(model, x).overflows
        assert fw.rescale(model, x)
        assert torch.equal(model(x), expected)
        assert fw.scale_layers(mlp(), {"2": ("NORM", 1.0)}, x)


def test_gains_are_scaled_and_saved_without_float64(no_float64, tmp_path):
    model, ids = gemma(num_hidden_layers=1), token_ids()
    with no_float64:
        assert "gain" in {change.kind for change in fw.rescale(model, ids)}
        model.save_pretrained(tmp_path)
