"""A weight-normed GRU draws rings, trained with the Chamfer loss on several processes.

Run it with: torchrun --standalone --nproc-per-node 2 examples/train_under_torchrun.py
"""

import torch
import torch.distributed as dist
from torch import nn

import fusewright as fw


class Pen(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = fw.GRU(1, 32, batch_first=True), nn.Linear(32, 3 * 8)

    def forward(self, radii):
        return self.head(self.gru(radii.expand(-1, 16, -1))[0]).reshape(len(radii), -1, 3)


def rings(radii):
    angles = 2 * torch.pi * torch.rand(len(radii), 256)
    return radii * torch.stack([angles.cos(), angles.sin(), torch.zeros_like(angles)], 2)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # each rank draws its own data, and DDP copies the first one's weights
model = nn.parallel.DistributedDataParallel(fw.apply_weight_norm(Pen()))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(101):
    radii = 1 + torch.rand(16, 1, 1)
    optimiser.zero_grad()
    loss = fw.chamfer_distance(model(radii), rings(radii))
    loss.backward()
    optimiser.step()
    if step % 25 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss:.4f}")

torch.manual_seed(0)  # the ranks share the scoring, so all must hold the same clouds
radii = torch.linspace(1, 2, 20).view(-1, 1, 1)
with torch.no_grad():
    scores = fw.set_metrics(model.module(radii), rings(radii), group=dist.group.WORLD)
if dist.get_rank() == 0:
    print(scores)
dist.barrier()  # gloo's threads may still hold the last tensors, and would abort if Python shut down first
dist.destroy_process_group()
