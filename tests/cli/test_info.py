import re

import pytest
import torch
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app, checking, info
from fusewright.core import dispatch
from fusewright.points import cpu as points
from fusewright.reparam import cpu as weight_norm

OPERATORS = [
    "chamfer",
    "chamfer_distance",
    "knn",
    "pairwise_chamfer",
    "ball_query",
    "farthest_points",
    "emd",
    "mesh_distance",
    "weight_norm",
    *["cached_weights"] * 3,
    "LSTM",
    "GRU",
    "RNN",
]


def run(*arguments):
    return CliRunner().invoke(app, ["info", *arguments], env={"COLUMNS": "400"})


def named(outcome, result):
    return re.findall(rf"^{outcome} +cpu: (\w+)", result.output, re.MULTILINE)


def test_info_names_versions_and_what_runs():
    result = run()
    assert result.exit_code == 0
    assert torch.__version__.split("+")[0] in result.output
    assert re.search(r"^cpu +kernels", result.output, re.MULTILINE)
    assert not named("ok", result)


@pytest.mark.parametrize(
    ("device", "obstacle", "expected"),
    [
        ("cuda:0", None, "Some GPU. Nearest neighbours and weight norm: Triton kernels."),
        ("cuda:0", "Triton is not installed", "the reference in plain torch, because Triton is not installed."),
        ("mps:0", None, "on a copy. Weight norm: the reference in plain torch, because there is no kernel for mps"),
    ],
)
def test_info_says_what_runs_on_other_devices(device, obstacle, expected, monkeypatch):
    monkeypatch.setattr(info, "_devices", lambda: [torch.device(device)])
    monkeypatch.setattr(dispatch, "why_no_kernels", lambda index: obstacle)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    assert expected in run().output


def test_check_passes_and_leaves_the_random_state():
    state = torch.get_rng_state()
    result = run("--check")
    assert result.exit_code == 0, result.output
    assert named("ok", result) == [*OPERATORS, "compile", "compile", "compile", "scan"]
    assert torch.equal(torch.get_rng_state(), state)


def spoil(monkeypatch, owner, name, change):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(function(*args, **kwargs), args[0]))


def negate_the_last(grads, plan):
    plan.call(torch.Tensor.neg_, grads[-1][1])
    return grads


def shift_an_index(results, _):
    return *results[:3], results[3] - 1


def scale_the_gradient(table, _):
    return table + 0.001 * (table - table.detach())


def refuse(*_):
    raise RuntimeError("no binary")


@pytest.mark.parametrize(
    ("owner", "name", "change", "failures"),
    [
        (fw, "chamfer", shift_an_index, ["chamfer"]),
        (fw, "pairwise_chamfer", scale_the_gradient, ["pairwise_chamfer"]),
        (weight_norm, "backward", negate_the_last, ["weight_norm", *["cached_weights"] * 3]),
        (fw.GRU, "forward", lambda results, _: (results[0], results[1] + 1e-4), ["GRU"]),
        (points, "build_index", refuse, ["knn"]),
    ],
    ids=["an index", "a gradient", "the gradient of g", "a last state", "an error"],
)
def test_check_finds_a_wrong_kernel_and_goes_on(owner, name, change, failures, monkeypatch):
    spoil(monkeypatch, owner, name, change)
    monkeypatch.setattr(checking.models, "checks", tuple)
    result = run("--check")
    assert result.exit_code == 1
    assert named("FAILED", result) == failures
    assert named("ok", result) == [operator for operator in OPERATORS if operator not in failures]


def test_check_finds_a_fault_that_needs_two_threads(monkeypatch):
    def check():
        counts.append(torch.get_num_threads())
        assert counts[-1] == 1

    counts, before = [], torch.get_num_threads()
    monkeypatch.setattr(info, "checks", lambda device: [("shared", check)])
    torch.set_num_threads(2)
    try:
        assert named("FAILED", run("--check")) == ["shared"]
        assert (counts, torch.get_num_threads()) == ([1, 2], 2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", dict(checking.models.checks()))
def test_a_model_that_is_slightly_wrong_is_found(name, monkeypatch):
    spoil(monkeypatch, fw, "scan", lambda results, _: (results[0] * 1.001, results[1]))
    spoil(monkeypatch, fw.CompiledModel, "__call__", lambda y, _: y ** (1.05 if "int8" in name else 1.001))
    with pytest.raises(AssertionError):
        dict(checking.models.checks())[name]()


def test_a_gpu_is_checked_in_every_dtype():
    names = [name for name, _ in checking.checks(torch.device("cuda:0"))]
    assert {"weight_norm, float16", "cached_weights, bfloat16", "chamfer, float64", "LSTM, float32"} <= set(names)
