"""Earth mover's distances between two sets of clouds, for scores that look only at each cloud's nearest others.

Cheap lower bounds rule most pairs out. The rest are matched in rounds, which a process group may share.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.core.dtypes import holder
from fusewright.points.matching import emd
from fusewright.points.pairwise import CloudSet, Group, pairwise_chamfer

_POINTS_AT_ONCE = 1 << 18  # bounds the memory of one call
_ROUNDING = 1e-5  # far more than a bound or a distance is rounded by


def nearest_by_emd(generated: CloudSet, reference: CloudSet, group: Group) -> Tensor:
    """The float64 matrix between all the clouds, the generated ones first.

    It holds, for each cloud, its nearest in the other set, and any in its own that is as near. Other entries may be
    infinite. All are NaN if a point is not finite.
    """
    if len(sizes := sorted({len(cloud) for clouds in (generated, reference) for cloud in clouds})) > 1:
        raise ValueError(f'distance="emd" needs clouds of one size: got from {sizes[0]} to {sizes[-1]} points')
    clouds = torch.stack([*generated, *reference])
    bounds, is_generated = _lower_bounds(clouds, group), torch.arange(len(clouds), device="cpu") < len(generated)
    if bounds.isnan().any():
        return bounds.fill_(torch.nan)
    across, matrix = is_generated[:, None] != is_generated, torch.full_like(bounds, torch.inf)
    waiting = ~torch.eye(len(clouds), dtype=torch.bool, device="cpu")
    while True:
        nearest_across = matrix.masked_fill(~across, torch.inf).amin(1, keepdim=True)
        hopeful = waiting & (bounds <= torch.where(across, nearest_across, matrix.amin(1, keepdim=True)))
        chosen = _least_of_each_row(bounds, hopeful & across) | _least_of_each_row(bounds, hopeful & ~across)
        rows, columns = (chosen | chosen.T).triu().nonzero().T
        if not len(rows):
            return matrix
        matrix[rows, columns] = matrix[columns, rows] = _match(clouds, rows, columns, group)
        waiting[rows, columns] = waiting[columns, rows] = False


def _lower_bounds(clouds: Tensor, group: Group) -> Tensor:
    """No partner is nearer than the nearest point, and along one axis no matching beats the sorted order."""
    by_neighbours = pairwise_chamfer(clouds, clouds, squared=False, group=group).cpu().double() / 2
    by_axes = torch.zeros_like(by_neighbours)
    for coordinates in clouds.unbind(2):
        ordered = coordinates.cpu().double().sort(1).values
        by_axes = by_axes.hypot(torch.cdist(ordered, ordered, p=1) / max(1, clouds.shape[1]))
    bounds = torch.where(by_axes > by_neighbours, by_axes, by_neighbours) * (1 - _ROUNDING)
    return _reduced(bounds, dist.ReduceOp.MIN, clouds.device, group)  # ranks must choose the same pairs


def _least_of_each_row(values: Tensor, allowed: Tensor) -> Tensor:
    least = torch.where(allowed, values.nan_to_num(), torch.inf).argmin(1, keepdim=True)
    return torch.zeros_like(allowed).scatter_(1, least, True) & allowed


def _match(clouds: Tensor, rows: Tensor, columns: Tensor, group: Group) -> Tensor:
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    means, size = torch.zeros_like(rows, dtype=torch.float64), max(1, clouds.shape[1])
    for some in torch.arange(len(rows), device="cpu")[rank::ranks].split(max(1, _POINTS_AT_ONCE // size)):
        distances = emd(clouds[rows[some]], clouds[columns[some]]).dist.cpu().double()
        means[some] = torch.from_numpy(distances.numpy().sum(1) / size)  # torch's sums depend on the thread count
    return _reduced(means, dist.ReduceOp.SUM, clouds.device, group)  # exact: each is zero on all ranks but one


def _reduced(values: Tensor, operation: "dist.ReduceOp.RedOpType", device: torch.device, group: Group) -> Tensor:
    if group is not None:
        dist.all_reduce(values := values.to(holder(device, values.dtype)), operation, group)
    return values.cpu()
