"""Pairs of batches for the point-cloud benchmarks. Generated points come in random order."""

import torch

import fusewright as fw
from benchmarks.outside import shared_file


def sphere(batch, points):
    directions = torch.randn(batch, points, 3)
    return directions.div_(directions.norm(dim=-1, keepdim=True))


def surface(batch, points):
    """Ellipsoids, each with axes of its own."""
    return sphere(batch, points).mul_(0.5 + torch.rand(batch, 1, 3))


def surfaces(batch, points):
    """Two independent samples of each surface, as from a trained model and its target."""
    return tuple(half.contiguous() for half in surface(batch, 2 * points).chunk(2, dim=1))


def cubes(batch, points):
    return torch.rand(batch, points, 3), torch.rand(batch, points, 3)


def blob_in_sphere(points):
    """An untrained model's output. All of the sphere is about equally near, so a tree prunes little."""
    return 0.01 * torch.randn(1, points, 3), sphere(1, points)


def bunnies():
    return tuple(fw.read_points(shared_file(f"clouds/{name}"))[None] for name in ("bun000.ply", "bun045.ply"))


def moved_sweep():
    """A lidar sweep, and itself after a metre's drive and a turn of two degrees."""
    sweep = fw.read_points(shared_file("clouds/000000.bin"))[None]
    turn = torch.linalg.matrix_exp(torch.deg2rad(torch.tensor([[0.0, -2, 0], [2, 0, 0], [0, 0, 0]])))
    return sweep, sweep @ turn.T + torch.tensor([1.0, 0, 0])


def gaussians(batch, points):
    return torch.randn(batch, points, 3), torch.randn(batch, points, 3)


def range_images(side):
    """Two depth frames of a wavy wall, row by row. Each query lies by the last, which suits a k-d tree's caches."""
    u, v = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    depths = (3 + 0.3 * (4 * u + shift).sin() * (3 * v).cos() + 0.002 * torch.randn_like(u) for shift in (0, 0.05))
    return tuple((torch.stack([u / 2, v / 2, torch.ones_like(u)], -1) * z[..., None]).view(1, -1, 3) for z in depths)


def with_features(points, count):
    """Coordinates that vary smoothly over the cloud, as colours and normals do."""
    waves = torch.randn(3, count, generator=torch.Generator().manual_seed(0))
    return torch.cat([points, 0.3 * (2 * points @ waves).sin()], -1)


def bumpy_torus(side):
    """Vertices, and `2 side²` triangles."""
    u, v = torch.meshgrid(*[torch.arange(side) * (2 * torch.pi / side)] * 2, indexing="ij")
    tube = 0.4 + 0.05 * (7 * u).sin() * (5 * v).sin()
    vertices = torch.stack([(1 + tube * v.cos()) * u.cos(), (1 + tube * v.cos()) * u.sin(), tube * v.sin()], -1)
    a = torch.arange(side * side).view(side, side)
    b, c, d = a.roll(-1, 0), a.roll((-1, -1), (0, 1)), a.roll(-1, 1)
    return vertices.view(-1, 3), torch.stack([a, b, c, a, c, d], -1).view(-1, 3)


def awkward(points):
    """Pairs that make some trees quadratic, by name."""
    x, y = cubes(1, points)
    tilt = torch.linalg.qr(torch.randn(3, 3)).Q
    lines, planes = ((x[..., :rank] @ tilt[:rank], y[..., :rank] @ tilt[:rank]) for rank in (1, 2))
    copies = x[:, :1].expand_as(x).contiguous()
    return {
        "copies of one point, against themselves": (copies, copies.clone()),
        "copies of one point, against a cube": (copies, y),
        "copies of the centre, against a sphere": (torch.zeros_like(x), sphere(1, points)),
        "two samples of a tilted line": lines,
        "a tilted line, against a cube": (lines[0], y),
        "two samples of a tilted plane": planes,
        "a tilted plane, against a cube": (planes[0], y),
        "one point 1e9 away in each cloud": tuple(
            cloud.index_fill(1, torch.tensor([7]), far) for cloud, far in ((x, 1e9), (y, -1e9))
        ),
    }
