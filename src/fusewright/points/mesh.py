"""The distance from points to a triangle mesh."""

import torch
from torch import Tensor

from fusewright.core.dispatch import is_intercepted
from fusewright.core.dtypes import arithmetic_dtype, shapes
from fusewright.core.operators import Gradients, Operator, Results, Saved
from fusewright.core.placeholders import Placeholder, scratch
from fusewright.core.plans import Plan
from fusewright.points import mesh_reference, op
from fusewright.points.checks import MOST_POINTS, check_cloud
from fusewright.points.cpu import mesh as kernels
from fusewright.points.cpu.clouds import Matches
from fusewright.points.neighbours import Neighbours
from fusewright.points.selection import selection


def mesh_distance(points: Tensor, vertices: Tensor, faces: Tensor) -> Neighbours:
    """For each point, the squared distance to the nearest triangle, and that triangle's index.

    Args:
        points: `(N, 3)`, or a batch `(B, N, 3)`.
        vertices: `(V, 3)`, or `(B, V, 3)` for a mesh to each cloud.
        faces: integer indices of vertices, `(F, 3)`, or `(B, F, 3)` where the meshes differ in those too.

    Distances are differentiable, to the vertices too, and float32 unless an input is float64. The lowest index wins a
    tie. The index is -1 where there are no faces (infinity), and where the point or any triangle is not finite (NaN).
    """
    _check_shapes(points, vertices, faces)
    if vertices.ndim == 2:  # one mesh serves all the points
        batches = points.flatten(0, -2)[None], vertices[None], faces.long()[None]
    else:
        batches = points, vertices, faces.long().expand(vertices.shape[0], -1, -1)
    distances, indices = _nearest(*batches)
    return Neighbours(distances.reshape(points.shape[:-1]), indices.reshape(points.shape[:-1]))


def _check_shapes(points: Tensor, vertices: Tensor, faces: Tensor) -> None:
    check_cloud("points", points)
    check_cloud("vertices", vertices)
    if not isinstance(faces, Tensor):
        raise TypeError(f"faces must be a tensor: got {type(faces).__name__}")
    if faces.is_floating_point() or faces.is_complex() or faces.dtype == torch.bool:
        raise TypeError(f"faces must hold integers: got {faces.dtype}")
    if not (
        2 <= faces.ndim <= vertices.ndim <= points.ndim
        and points.shape[-1] == vertices.shape[-1] == faces.shape[-1] == 3
        and all(own.ndim == 2 or own.shape[0] == points.shape[0] for own in (vertices, faces))
    ):
        raise ValueError(
            "points, vertices and faces must be (N, 3), (V, 3) and (F, 3), and the first one, two or three of them "
            f"may have a batch in front: got {shapes(points, vertices, faces)}"
        )
    if not points.device == vertices.device == faces.device:
        places = f"{points.device}, {vertices.device} and {faces.device}"
        raise ValueError(f"points, vertices and faces are on {places}. Move them to one device.")


def _check(points: Tensor, vertices: Tensor, faces: Tensor) -> None:
    _check_shapes(points, vertices, faces)
    if faces.ndim != 3 or faces.dtype != torch.int64:
        raise ValueError(f"the operator takes a batch of int64 faces: got {faces.dtype} {shapes(faces)}")
    if faces.shape[1] > MOST_POINTS:
        raise ValueError(f"a mesh may have at most {MOST_POINTS:,} triangles: got {shapes(faces)}")


def _check_corners(faces: Tensor, count: int) -> None:
    least, most = map(int, faces.aminmax()) if faces.numel() else (0, -1)
    if least < 0 or most >= count:
        raise ValueError(f"faces refer to vertex {least if least < 0 else most}, but there are {count}, counted from 0")


def _plan_inputs(
    plan: Plan, points: Placeholder, vertices: Placeholder, faces: Placeholder
) -> tuple[Placeholder, kernels.Meshes]:
    dtype = arithmetic_dtype(points.dtype, vertices.dtype)
    plan.call(_check_corners, faces, vertices.shape[1])
    return plan.contiguous(points, dtype), kernels.Meshes(plan.contiguous(vertices, dtype), plan.contiguous(faces))


def _plan_forward(plan: Plan, points: Placeholder, vertices: Placeholder, faces: Placeholder) -> Results:
    points, meshes = _plan_inputs(plan, points, vertices, faces)
    matches = Matches(plan.empty(points.shape[:2], points.dtype), plan.empty(points.shape[:2], torch.int64))
    kernels.plan_search(plan, points, meshes, matches)
    return tuple(matches)


def _plan_backward(plan: Plan, saved: Saved) -> Gradients:
    points, meshes = _plan_inputs(plan, *saved.inputs)
    wanted = [name for name in kernels.Gradients._fields if getattr(saved.wanted, name)]
    gradients = {name: plan.empty(getattr(saved.inputs, name).shape, points.dtype) for name in wanted}
    places = (gradients.get(name) or scratch(points.dtype, 0, 0, 0) for name in kernels.Gradients._fields)
    matches = Matches(plan.contiguous(saved.grads[0]), plan.contiguous(saved.outputs[0]))
    kernels.plan_gradients(plan, points, meshes, matches, kernels.Gradients(*places))
    return gradients


def _reference(points: Tensor, vertices: Tensor, faces: Tensor) -> Results:
    if not (faces.is_meta or is_intercepted()):
        _check_corners(faces, vertices.shape[1])
    dtype = arithmetic_dtype(points.dtype, vertices.dtype)
    mesh = points.to(dtype), vertices.to(dtype), faces
    indices = _select(*mesh)
    return mesh_reference.distances(*mesh, indices), indices


_nearest = Operator(
    "mesh_distance",
    "Tensor points, Tensor vertices, Tensor faces",
    outputs=2,
    differentiable=1,
    check=_check,
    reference=_reference,
    allocate=lambda points, vertices, faces: op.allocate_matches(points, vertices),
    forward=_plan_forward,
    backward=_plan_backward,
)
_select = selection(_nearest.registered, mesh_reference.nearest_triangles, gpu=False)
