import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["demo", *map(str, arguments)])


def test_the_story(demo, tmp_path):
    result = demo()
    assert result.exit_code == 0, result.output
    before, after = map(float, re.findall(r"off by ([\d.]+)%", result.output))
    assert after < 2 < 5 < before
    forecast, still = map(float, re.search(r"truth: ([\d.]+), against ([\d.]+)", result.output).groups())
    assert forecast < still / 5
    assert len(re.findall(r"\d ms +[\d.]+ ms", result.output)) == 5
    assert re.search(r"streamed model +ONNX Runtime", result.output)
    assert len(ElementTree.parse(tmp_path / "forecast.svg").findall(".//{*}path")) == 18


def test_a_georeferenced_scan_with_a_stray_and_no_onnx_runtime(demo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    points = torch.rand(300, 3, dtype=torch.float64) + torch.tensor([5e5, 4e6, 100])
    np.savetxt("scan.xyz", torch.cat([points, torch.zeros(1, 3)]))
    result = demo("scan.xyz", "--steps", 1, "--picture", "scan.svg")
    assert result.exit_code == 0, result.output
    assert "nan" not in (tmp_path / "scan.svg").read_text()
    assert "pip install onnxruntime" in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.ply"], "absent.ply"),
        (["dot.xyz"], "no shape"),
        (["--picture", "dot.xyz"], "must end in .svg"),
        (["--picture", "absent/forecast.svg"], "a folder that exists"),
    ],
)
def test_bad_input_is_refused_before_any_work(demo, tmp_path, arguments, cause):
    (tmp_path / "dot.xyz").write_text("1 2 3\n" * 9)
    result = demo(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["dot.xyz"]


def test_a_wrong_operator_fails_the_demo(demo, monkeypatch):
    right = fw.chamfer_distance
    monkeypatch.setattr(fw, "chamfer_distance", lambda x, y: 1.01 * right(x, y))
    result = demo("--steps", 1)
    assert result.exit_code == 1
    assert "error: Chamfer loss differs from PyTorch's." in result.stderr
