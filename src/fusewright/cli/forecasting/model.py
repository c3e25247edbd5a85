"""The forecaster, in stock PyTorch, and its training with the Chamfer loss."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.cli.forecasting.scene import POINTS, READINGS, Scene

BATCH = 32
WIDTH = 64
_LEARNING_RATE = 1e-2


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(READINGS, WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.pose = nn.Linear(WIDTH, 12)
        slab = (2 * torch.rand(POINTS, 3) - 1) * torch.tensor([0.8, 0.8, 0.2])
        self.outline = nn.Parameter(slab.flatten())  # a matrix would count as a weight

    def forward(self, readings: Tensor) -> Tensor:
        return self.resume(readings, None)[0]

    def resume(self, readings: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The learnt outline under the affine map that the GRU forecasts, and the GRU's next state."""
        features = self.norm(self.embed(readings).transpose(1, 2)).relu().transpose(1, 2)
        state = self.gru(features, state)[1]
        outline, pose = self.outline.view(POINTS, 3), self.pose(state[0]).view(-1, 4, 3)
        return outline + outline @ pose[:, :3] + pose[:, 3:], state


def train(model: nn.Module, scene: Scene, steps: int) -> Iterator[float]:
    """Yields the loss of each step."""
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, total_steps=steps + 1)
    for _ in range(steps):
        readings, _, future = scene.draw(BATCH)
        optimiser.zero_grad()
        loss = fw.chamfer_distance(model(readings), future)
        loss.backward()
        optimiser.step()
        schedule.step()
        yield loss.item()
    model.eval()
