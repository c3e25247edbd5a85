"""The forecaster as an ONNX file that takes one frame at a time, run by us and by ONNX Runtime."""

import functools
import importlib.util
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.cli.forecasting.model import WIDTH, Forecaster
from fusewright.cli.forecasting.races import Result, race


class _Step(nn.Module):
    def __init__(self, model: Forecaster) -> None:
        super().__init__()
        self.model = model

    def forward(self, frame: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.resume(frame, state)


def missing_packages() -> list[str]:
    return [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]


def streaming_race(stock: Forecaster, readings: Tensor) -> Result:
    """`readings` is one sequence. Each runtime carries its own state through it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a frame is too small to share, and idle threads would spin in our turns
    frames, start = readings.split(1, dim=1), torch.zeros(1, 1, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "step.onnx"))
        with warnings.catch_warnings(action="ignore"):  # this exporter is deprecated, but takes a moment
            torch.onnx.export(_Step(stock).eval(), (frames[0], start), path, input_names=["frame", "h"], dynamo=False)
        compiled = fw.compile(path)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    arrays = [frame.numpy() for frame in frames]

    def stream(run: Callable[[dict[str, np.ndarray]], Any]) -> list[Tensor]:
        state = start.numpy()
        for frame in arrays:
            forecast, state = run({"frame": frame, "h": state})
        return [torch.from_numpy(forecast)]

    ours, theirs = (functools.partial(stream, run) for run in (compiled.run, functools.partial(session.run, None)))
    return race("streamed model", ours, theirs, peer="ONNX Runtime")
