"""`If`, `Loop` and `Scan`, and ranks that only a run tells."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.onnx.support import assert_as_runtime, floats, operators_in, single, subgraph, translate
from tests.compiler.support import assert_same, export, need, node, onnx_model, runtime

COUNTED = {"step": np.int64(0), "going": True}


def branch(condition, output, then, otherwise):
    sides = [subgraph(nodes, {}, nodes[-1].output) for nodes in (then, otherwise)]
    return node("If", [condition], [output], then_branch=sides[0], else_branch=sides[1])


def loops_of(graph):
    return [node for node in graph.walk() if node.operator == "scan"]


def test_if_sees_outer_values_and_tolerates_a_branch_for_other_shapes():
    inner = branch("flag", "z", [node("Mul", ["x", "two"], ["a"])], [node("Squeeze", ["x", "one"], ["b"])])
    nodes = [
        node("Shape", ["x"], ["rows"], end=1),
        node("Equal", ["rows", "one"], ["single"]),
        branch("single", "y", [node("Neg", ["x"], ["c"])], [inner]),
    ]
    constants, x = {"one": np.array([1]), "two": np.float32(2)}, torch.randn(2, 3)
    compiled = fw.compile(onnx_model(nodes, {"x": ["n", 3], "flag": np.array(True)}, ["y"], constants))
    assert_same([compiled(x[:1], True), compiled(x, torch.tensor(True))], [-x[:1], 2 * x], 0)
    with pytest.raises(ValueError, match="Squeeze"):
        compiled(x, False)


def test_a_known_condition_leaves_no_branch():
    nodes = [
        node("Size", ["x"], ["size"]),
        node("Less", ["size", "zero"], ["never"]),
        branch("never", "y", [node("Neg", ["x"], ["a"])], [node("Abs", ["x"], ["b"])]),
    ]
    model = onnx_model(nodes, {"x": ["n"]}, ["y"], {"zero": np.int64(0)})
    assert operators_in(assert_as_runtime(model, {"x": floats(3)})) == ["map"]


def test_branches_of_different_sizes():
    nodes = [branch("flag", "z", [node("Concat", ["x", "x"], ["a"], axis=0)], [node("Neg", ["x"], ["b"])])]
    model = onnx_model([*nodes, node("Softmax", ["z"], ["y"])], {"x": ["n"], "flag": np.array(True)}, ["y"])
    assert_as_runtime(model, *({"x": floats(3), "flag": flag} for flag in (True, False)))


class Squeezing(nn.Module):
    """The exporter writes an `If` for each `squeeze` of a dynamic axis, whose branches differ in rank."""

    def __init__(self, times, ending):
        super().__init__()
        self.times, self.ending = times, ending

    def forward(self, x):
        y = 0
        for power in range(self.times):
            y = y + (x**power).squeeze(1).softmax(-1)
        return self.ending(y)


@pytest.mark.parametrize(("times", "ending"), [(9, torch.flatten), (1, torch.neg), (1, torch.squeeze)])
def test_ranks_that_depend_on_sizes(times, ending):
    model = Squeezing(times, ending)
    compiled = fw.compile(export(model, torch.rand(2, 1, 3)))
    for x in (torch.rand(2, 1, 3), torch.rand(2, 4, 3), torch.rand(1, 1, 3)):
        assert_same(compiled(x), model(x))
    assert_same(pickle.loads(pickle.dumps(compiled)).run({"x": x.numpy()}), model(x))


def test_ranks_that_depend_on_data_in_a_branch():
    found = [node("NonZero", ["x"], ["places"]), node("Squeeze", ["places"], ["a"])]
    nodes = [branch("flag", "y", found, [node("Shape", ["x"], ["b"])]), node("Neg", ["x"], ["z"])]
    model = onnx_model(nodes, {"x": [3], "flag": np.array(True)}, ["y", "z"])
    compiled, session = fw.compile(model), runtime(model)
    for x, flag in [([0, 1, 0], True), ([1, 0, 1], True), ([0, 0, 0], True), ([1, 0, 1], False)]:
        feed = {"x": np.float32(x), "flag": np.array(flag)}
        assert_same(compiled.run(feed), session.run(None, feed))


def test_an_input_of_undeclared_rank(tmp_path):
    model, path = single("MatMul", {"x": None}, {"w": floats(3, 200)}), tmp_path / "model.onnx"
    need("onnx").save(model, path, save_as_external_data=True, location="weights")
    compiled = fw.compile(path)
    (tmp_path / "weights").unlink()
    for copy in (compiled, pickle.loads(pickle.dumps(compiled))):
        for x in (floats(3), floats(2, 3), floats(4, 2, 3)):
            assert_same(copy.run({"x": x}), x @ floats(3, 200))


def test_a_shape_of_undeclared_length():
    model = single("Reshape", {"x": [2, 6], "shape": np.array([0])})
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rank"
    compiled, x = fw.compile(model), floats(2, 6)
    for shape in ([12], [3, -1], [2, 3, 2]):
        assert_same(compiled.run({"x": x, "shape": np.array(shape)}), x.reshape(shape), 0)


@pytest.mark.parametrize("runs_once", [False, True])
def test_a_while_loop_over_time_gets_a_count(runs_once):
    """As tf2onnx writes it: the counter and the weights are states, and the test is in floats."""
    step = [
        node("Gather", ["x", "t"], ["row"]),
        node("MatMul", ["h", "w"], ["mixed"]),
        node("Add", ["row", "mixed"], ["h2"]),
        node("Add", ["t", "one"], ["t2"]),
        node("Cast", ["t2"], ["real"], to=1),
        node("Less", ["real", "length"], ["more"]),
        *(node("Identity", [old], [new]) for old, new in (("w", "w2"), ("h2", "out"))),
    ]
    states = {"t": np.int32(0), "h": floats(3), "w": floats(3, 3)}
    body = subgraph(step, COUNTED | states, ["more", "t2", "h2", "w2", "out"])
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "t0"], ["steps"]),
        node("Cast", ["steps"], ["length"], to=1),
        node("Greater", ["length", "zero"], ["any"]),
        node("Loop", ["", "yes" if runs_once else "any", "t0", "h0", "w0"], ["t1", "h1", "w1", "y"], body=body),
    ]
    constants = {f"{name}0": array for name, array in states.items()}
    constants |= {"one": np.int32(1), "zero": np.float32(0), "yes": np.array(True)}
    model = onnx_model(nodes, {"x": ["n", 3]}, ["t1", "h1", "y"], constants)
    (loop,) = loops_of(assert_as_runtime(model, {"x": floats(1, 3)}, {"x": floats(4, 3)}))
    assert (len(loop.inputs), loop["may_stop"], loop.defines) == (1, False, ())


def test_a_loop_that_stops_on_its_data():
    step = [
        node("Add", ["v", "v"], ["v2"]),
        node("Less", ["v2", "limit"], ["more"]),
        node("Add", ["t", "three"], ["t2"]),
        node("Neg", ["v"], ["out"]),
    ]
    body = subgraph(step, COUNTED | {"v": np.float32(0), "t": np.int64(0)}, ["more", "v2", "t2", "out"])
    inputs = {"trips": np.array(0), "go": np.array(True), "x": []}
    nodes = [node("Loop", [*inputs, "three"], ["last", "count", "y"], body=body)]
    model = onnx_model(nodes, inputs, ["last", "count", "y"], {"limit": np.float32(100), "three": np.int64(3)})
    calls = [(50, True, 1), (3, True, 1), (50, True, 1000), (50, False, 1), (0, True, 1)]
    assert_as_runtime(model, *({"trips": trips, "go": go, "x": np.float32(x)} for trips, go, x in calls))


def accumulating(operator, first, **attributes):
    step = [node(operator, ["total", "x"], ["more"], **attributes), node("Identity", ["going"], ["on"])]
    body = subgraph(step, COUNTED | {"total": np.float32(0)}, ["on", "more"])
    inputs = {"trips": np.array(0), "first": first, "x": ["batch", 3]}
    return onnx_model([node("Loop", ["trips", "", "first"], ["y"], body=body)], inputs, ["y"])


@pytest.mark.parametrize(("declared", "given"), [([], ()), ([1, 3], (1, 3)), (["batch", 3], (2, 3))])
def test_a_state_that_the_first_step_broadcasts(declared, given):
    model = accumulating("Add", declared)
    compiled, session = fw.compile(model), runtime(model)
    for trips in (0, 1, 3):
        feed = {"trips": np.array(trips), "first": floats(*given), "x": floats(2, 3, seed=1)}
        assert_same(compiled.run(feed), session.run(None, feed))
    assert not any(loop.defines for loop in loops_of(translate(model)))


def test_a_state_that_grows():
    feeds = [{"trips": trips, "first": floats(1, 3), "x": floats(2, 3)} for trips in (0, 1, 4)]
    assert_as_runtime(accumulating("Concat", [1, 3], axis=0), *feeds)


def test_a_loop_with_no_end_is_refused():
    body = subgraph([node("Neg", ["v"], ["v2"])], COUNTED | {"v": np.float32(0)}, ["going", "v2"])
    with pytest.raises(ValueError, match="never ends"):
        translate(onnx_model([node("Loop", ["", "", "x"], ["y"], body=body)], {"x": [2]}, ["y"]))


def test_scan_along_other_axes_and_backwards():
    step = [node("Add", ["h", "a"], ["sum"]), node("Mul", ["sum", "b"], ["h2"]), node("Neg", ["h2"], ["out"])]
    body = subgraph(step, dict.fromkeys("hab", np.float32(0)), ["h2", "out"])
    layout = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0]}
    layout |= {"scan_output_axes": [-1], "scan_output_directions": [1]}
    nodes = [node("Scan", ["first", "x", "z"], ["last", "y"], body=body, num_scan_inputs=2, **layout)]
    model = onnx_model(nodes, {"first": ["k"], "x": ["k", "n"], "z": ["n", "k"]}, ["last", "y"])
    feeds = [{"first": floats(2), "x": floats(2, steps), "z": floats(steps, 2)} for steps in (1, 5)]
    assert not loops_of(assert_as_runtime(model, *feeds))[0].defines


def test_a_loop_that_may_stop_multiplies_what_never_changes_once():
    nodes = [
        node("MatMul", ["memory", "weight"], ["keys"]),
        node("Add", ["total", "keys"], ["new_total"]),
        node("Add", ["memory", "zero"], ["new_memory"]),
        node("ReduceMax", ["new_total"], ["most"], keepdims=0),
        node("Less", ["most", "limit"], ["goes_on"]),
    ]
    body = subgraph(nodes, COUNTED | {"total": floats(1), "memory": floats(1)}, ["goes_on", "new_total", "new_memory"])
    constants = {"weight": floats(5, 5), "zero": np.float32([0]), "limit": np.float32(20), "trips": np.int64(50)}
    loop = node("Loop", ["trips", "true", "x", "x"], ["y", "z"], body=body)
    model = onnx_model([loop], {"x": [3, 5]}, ["y", "z"], constants | {"true": np.array(True)})
    assert_as_runtime(model, {"x": floats(3, 5)})
    before, inside = fw.compile(model).listing("loops").split("for ")
    assert ("product" in before, "product" in inside) == (True, False)
