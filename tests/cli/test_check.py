import logging
import queue
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app, progress
from tests.compiler.support import export, need, node, onnx_model


@pytest.fixture
def model(tmp_path):
    need("onnxruntime")
    axes = {"x": {0: "steps", 1: "batch"}, "h": {1: "batch"}}
    proto = export(nn.GRU(4, 6), torch.randn(2, 1, 4), torch.randn(1, 1, 6), names=list(axes), dynamic=axes)
    (tmp_path / "gru.onnx").write_bytes(proto.SerializeToString())
    return tmp_path / "gru.onnx"


def check(*arguments):
    return CliRunner().invoke(app, ["check", "--threads", "1", *map(str, arguments)])


def difference(result):
    return float(re.search(r"largest difference from ONNX Runtime: (\S+)", result.output)[1])


@pytest.mark.parametrize("shapes", [["x=9,3,4"], ["x=9x3x4", "h=(1, 3, 6)"], ["steps=9", "batch=3"]])
def test_generated_inputs(model, shapes):
    result = check(model, *(f"--shape={shape}" for shape in shapes))
    assert result.exit_code == 0, result.output
    assert "input x: float32[9, 3, 4]" in result.output
    assert "input h: float32[1, 3, 6]" in result.output
    assert "not native" not in result.output
    assert difference(result) < 1e-5
    assert re.search(r"fusewright +[\d.]+ ms\n +ONNX Runtime +[\d.]+ ms", result.output)


def test_inputs_from_a_file_and_a_tolerance(model):
    np.savez(model.with_name("inputs.npz"), x=np.ones((7, 2, 4), np.float32))
    result = check(model, "--inputs", model.with_name("inputs.npz"), "--weights", "bfloat16", "--tolerance", "1e-5")
    assert "input x: float32[7, 2, 4]\n" in result.output
    assert 1e-5 < difference(result) < 1e-1
    assert (result.exit_code, "above the tolerance" in result.output) == (1, True)


def test_int8_is_compared_with_float32(tmp_path):
    layer, x = nn.Linear(140, 30), torch.randn(3, 2, 140)
    need("onnx").save(export(layer, x), path := tmp_path / "linear.onnx")
    np.savez(tmp_path / "inputs.npz", x=x.numpy())
    result = check(path, "--inputs", tmp_path / "inputs.npz", "--weights", "int8")
    exact = layer(x).detach()
    error = (fw.compile(path, weights=torch.int8)(x) - exact).norm() / exact.norm()
    assert 1e-3 < error < 2e-2
    assert re.search(rf"output 0 against float32: at most [\d.]+, {error:.2%} in norm", result.output)
    assert (result.exit_code, "ours, float32" in result.output, "changes no" in result.output) == (0, True, False)

    need("onnxruntime.quantization").quantize_dynamic(path, quantised := tmp_path / "quantised.onnx")
    assert "changes no weight" in check(quantised, "--weights", "int8").output


def test_without_onnx_runtime(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = check(model, "--graph")
    assert result.exit_code == 0
    assert all(text in result.output for text in ("not installed", "return", " ms"))


def saved(folder, module, shape, dynamic):
    (folder / "model.onnx").write_bytes(export(module, torch.randn(shape), dynamic={"x": dynamic}).SerializeToString())
    return folder / "model.onnx"


def test_it_picks_sizes_that_work(tmp_path):
    result = check(saved(tmp_path, nn.Conv1d(2, 3, 11), (1, 2, 20), {0: "batch", 2: "steps"}))
    assert "input x: float32[1, 2, 16], generated" in result.output
    assert difference(result) < 1e-5


def test_it_names_the_option_where_it_finds_no_sizes(tmp_path):
    path = saved(tmp_path, nn.Linear(7, 3), (2, 7), {1: "width"})
    assert "--shape" in check(path).output.splitlines()[-1]
    assert check(path, "--shape", "width=7").exit_code == 0


def test_stages_and_opaque_calls_are_printed(tmp_path):
    model = onnx_model([node("Pow", ["x", "x"], ["y"])], {"x": np.arange(50)}, ["y"])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    output = check(tmp_path / "model.onnx", "--stage", "frontend", "--stage", "graph").output
    assert output.count("graph(x: int64[50]):") == 2
    assert re.search(r"not native code:\n.*pow", output)


def test_a_long_compile_shows_its_stages(model, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    assert re.search(r"compiling, \d+ s: ", check(model).output)


def test_one_long_stage_is_shown_again_and_again(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    monkeypatch.setattr(progress, "REPEAT_SECONDS", 0)
    lines = queue.Queue()
    monkeypatch.setattr(progress, "tell", lambda _, message: lines.put(message))
    with progress.compile_progress():
        logging.getLogger("fusewright").debug("Still at it.")
        while lines.get(timeout=30) != "Still at it.":
            pass
        assert lines.get(timeout=30) == "Still at it."


def test_errors_are_one_line(model):
    np.savez(model.with_name("wide.npz"), x=np.ones((7, 1, 4)))
    model.with_name("cut.onnx").write_bytes(model.read_bytes()[:200])
    for arguments, message in [
        ([model.with_name("absent.onnx")], "absent.onnx: No such file"),
        ([model.with_name("cut.onnx")], "damaged"),
        ([model, "--shape", "x"], "--shape takes"),
        ([model, "--shape", "y=1"], "['y']"),
        ([model, "--shape", "x=2,1,5"], "wrong shape"),
        ([model, "--inputs", model], "not an .npz"),
        ([model, "--inputs", model.with_name("wide.npz")], "wrong dtype"),
    ]:
        result = check(*arguments)
        assert (result.exit_code, type(result.exception)) == (1, SystemExit)
        assert message in result.output.splitlines()[-1]


@pytest.mark.parametrize("command", [["check", "--graph"], ["export", "-o", "声"]], ids=lambda command: command[0])
def test_names_that_the_outputs_encoding_lacks(command, tmp_path, monkeypatch):
    """Windows writes to a pipe or a file in its code page."""
    monkeypatch.chdir(tmp_path)
    need("onnx").save(onnx_model([node("Relu", ["声"], ["y"])], {"声": [3]}, ["y"]), "model.onnx")
    result = CliRunner(charset="cp1252").invoke(app, [*command, "model.onnx"])
    assert result.exit_code == 0, result.output
    assert r"\u58f0" in result.stdout
