"""Each operator beside stock PyTorch's, on the trained model's own weights and results."""

import copy
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.cli.forecasting.model import BATCH, WIDTH, Forecaster
from fusewright.cli.forecasting.scene import FRAMES, Batch

_SECONDS_PER_RACE = 0.4

_Call = Callable[[], Sequence[Tensor]]


class Result(NamedTuple):
    name: str
    ours: float  # seconds
    peer: str
    theirs: float
    difference: float  # the largest, over results and gradients, as a share of the largest value beside it


def race(name: str, ours: _Call, stock: _Call, peer: str = "PyTorch") -> Result:
    pairs = zip(ours(), stock(), strict=True)
    difference = torch.stack([(mine - theirs).abs().max() / theirs.abs().max() for mine, theirs in pairs]).max()
    turns: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _SECONDS_PER_RACE
    while len(turns) < 3 or time.perf_counter() < deadline:  # in turns, so that a noisy spell hits both
        turns.append((_seconds(ours), _seconds(stock)))
    mine, theirs = map(statistics.median, zip(*turns, strict=True))
    return Result(name, mine, peer, theirs, difference.item())


def training_races(model: Forecaster, stock: Forecaster, batch: Batch) -> Iterator[Result]:
    """Forward and backward. `stock` has the same weights in torch's own layers."""
    forecast = model(batch.readings).detach()
    yield race(
        "Chamfer loss",
        _differentiated(lambda points: fw.chamfer_distance(points, batch.future), forecast),
        _differentiated(lambda points: _stock_chamfer(points, batch.future), forecast),
    )
    yield race("weight norm", *_normalised_weights(model, stock))
    features = torch.randn(BATCH, FRAMES, WIDTH)
    yield race("GRU", _trained(fw.accelerate(copy.deepcopy(stock.gru)), features), _trained(stock.gru, features))


def _normalised_weights(model: Forecaster, stock: Forecaster) -> tuple[_Call, _Call]:
    """All of the model's, wrapped by us and by torch's parametrisation."""
    names = [name.removesuffix("_v") for name, _ in model.named_parameters() if name.endswith("_v")]
    ours, theirs = fw.apply_weight_norm(copy.deepcopy(stock)), copy.deepcopy(stock)
    their_factors: list[Tensor] = []
    for owner, _, weight in (name.rpartition(".") for name in names):
        layer = nn.utils.parametrizations.weight_norm(theirs.get_submodule(owner), weight)
        their_factors += layer.get_submodule(f"parametrizations.{weight}").parameters()
    our_factors = [ours.get_parameter(name + suffix) for name in names for suffix in ("_g", "_v")]
    read = operator.attrgetter(*names)
    incoming = [torch.randn_like(weight) for weight in read(stock)]

    def with_gradients(wrapped: nn.Module, factors: Sequence[Tensor]) -> list[Tensor]:
        weights = read(wrapped)
        return [*weights, *torch.autograd.grad(weights, factors, incoming)]

    return lambda: with_gradients(ours, our_factors), lambda: with_gradients(theirs, their_factors)


def _trained(layer: nn.Module, features: Tensor) -> _Call:
    return _differentiated(lambda x: layer(x)[0], features, weights=list(layer.parameters()))


def _differentiated(function: Callable[..., Tensor], *inputs: Tensor, weights: Sequence[Tensor] = ()) -> _Call:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    incoming = function(*leaves).detach().cos()  # any gradient will do, if both sides get the same

    def call() -> list[Tensor]:
        result = function(*leaves)
        return [result.detach(), *torch.autograd.grad(result, [*leaves, *weights], incoming)]

    return call


def _stock_chamfer(x: Tensor, y: Tensor) -> Tensor:
    """The quickest exact form: `cdist`'s matrix product may pick the wrong neighbour."""
    with torch.no_grad():
        distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
        in_y, in_x = distances.min(2).indices, distances.min(1).indices
    there, back = x - y.take_along_dim(in_y[..., None], 1), y - x.take_along_dim(in_x[..., None], 1)
    return there.square().sum(2).mean() + back.square().sum(2).mean()


def _seconds(call: _Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
