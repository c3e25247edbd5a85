"""Single operators against ONNX Runtime, with dynamic sizes, and in the forms that ONNX's own cases leave out."""

import itertools
import logging
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusewright as fw
from tests.compiler.onnx.support import (
    assert_as_runtime,
    execute,
    floats,
    interpret,
    operators_in,
    single,
    translate,
)
from tests.compiler.support import assert_same, export, need, node, onnx_model, runtime

LARGEST, SMALLEST = np.iinfo(np.int64).max, np.iinfo(np.int64).min


def ints(*numbers):
    return np.array(numbers, np.int64)


class Pooled(nn.Module):
    def __init__(self, pool, head):
        super().__init__()
        self.pool, self.head = pool, head

    def forward(self, x):
        return self.head(self.pool(x))


@pytest.mark.parametrize("head", [lambda x: x.sum(2) / x.shape[2], nn.Flatten()], ids=["mean", "flatten"])
@pytest.mark.parametrize("pool", [nn.MaxPool1d, nn.AvgPool1d])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(pool, head):
    model, x = Pooled(pool(2, 2, padding=1, ceil_mode=True), head), torch.randn(4, 3, 5)
    compiled = fw.compile(export(model, x[:2], dynamic={"x": [0]}, opset=20))
    assert_same(compiled(x), model(x))
    assert_same(pickle.loads(pickle.dumps(compiled))(x), model(x))


@st.composite
def windows(draw):
    operator, rank = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])), draw(st.integers(1, 2))

    def numbers(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    window = numbers(2, 3)
    attributes = {"kernel_shape": window, "strides": numbers(1, 2)}
    attributes["auto_pad"] = draw(st.sampled_from(["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if attributes["auto_pad"] == "NOTSET" or (not attributes["auto_pad"] and operator != "ConvTranspose"):
        attributes |= {"pads": numbers(0, 1) + numbers(0, 1), "dilations": numbers(1, 2)}
        attributes |= {"ceil_mode": draw(st.integers(0, 1))} if "Pool" in operator else {}
    if operator == "AveragePool":
        attributes["count_include_pad"] = draw(st.integers(0, 1))
    weights = {"w": floats(4, 2, *window), "b": floats(4)} if "Conv" in operator else {}
    attributes |= {"group": 2} if weights else {}
    inputs, outputs = {"x": ["batch", 4, *"hw"[:rank]]}, 1 + (operator == "MaxPool")
    return single(operator, inputs, weights, 22, outputs, **attributes), [numbers(5, 9), numbers(5, 9)]


@given(windows())
@settings(max_examples=150)
def test_windows_at_any_size(case):
    model, spaces = case
    model.ir_version = 10
    assert_as_runtime(model, *({"x": floats(2, 4, *space)} for space in spaces), run=interpret)


@pytest.mark.parametrize("step", [2, -1, -3, LARGEST])
def test_slices_of_any_length(step):
    bounds = [SMALLEST, -9, -2, -1, 0, 3, 2**31 - 1, LARGEST]
    anywhere = single("Slice", {"x": ["n"], **{name: ints(0) for name in ("start", "end", "axis", "step")}})
    graph, session = translate(anywhere), runtime(anywhere)
    for start, end in itertools.product(bounds, bounds):
        given = {"start": ints(start), "end": ints(end), "axis": ints(0), "step": ints(step)}
        fixed = translate(single("Slice", {"x": ["n"]}, given))
        for feed in ({"x": floats(length), **given} for length in (0, 1, 5)):
            expected = session.run(None, feed) if len(feed["x"]) else [feed["x"]]
            assert_same([interpret(fixed, feed), interpret(graph, feed)], [expected] * 2, 0)


def test_a_slice_backwards_to_the_largest_integer():
    given = {"start": ints(-1), "end": ints(LARGEST), "axis": ints(1), "step": ints(-1)}
    assert_as_runtime(single("Slice", {"x": [2, "n"]}, given), {"x": floats(2, 5)}, tolerance=0)


def test_an_integer_fill_keeps_every_bit():
    model = single("Pad", {"x": ints(1, 2)}, {"pads": ints(1, 2), "fill": np.int64(LARGEST)})
    assert fw.compile(model).run({"x": ints(1, 2)})[0].tolist() == [LARGEST, 1, 2, LARGEST, LARGEST]
    model = single("ConstantOfShape", {"x": ints(2)}, value=need("onnx").numpy_helper.from_array(ints(LARGEST)))
    assert fw.compile(model).run({"x": ints(2)})[0].tolist() == [LARGEST] * 2
    model = single("Clip", {"x": ints(0, 0)}, {"least": np.int64(SMALLEST + 1), "most": np.int64(LARGEST - 1)})
    assert fw.compile(model).run({"x": ints(SMALLEST, LARGEST)})[0].tolist() == [SMALLEST + 1, LARGEST - 1]


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("length", ["n", 4, 9])
def test_padding_modes(mode, length):
    graph = translate(single("Pad", {"x": [2, length]}, {"pads": ints(0, 3, 0, 7)}, 19, mode=mode))
    for x in (floats(2, size) for size in ([1, 4, 9] if length == "n" else [length])):
        assert_same(interpret(graph, {"x": x}), np.pad(x, [(0, 0), (3, 7)], mode), 0)


@pytest.mark.parametrize(
    ("operator", "identity"), [("ReduceMax", -np.inf), ("ReduceMin", np.inf), ("ReduceSum", 0), ("ReduceProd", 1)]
)
def test_a_dynamic_axis_may_be_empty(operator, identity):
    compiled = fw.compile(single(operator, {"x": [2, "n"]}, {"axes": ints(1)}, 18))
    assert compiled.run({"x": floats(2, 0)})[0].tolist() == [[identity]] * 2


def test_a_float16_clip_at_float32s_range():
    x = np.array([-np.inf, -65504, 1, 65504, np.inf], np.float16)
    for bounds in ({"min": -3.4e38, "max": 3.4e38}, {"min": 0.0, "max": 3.4e38}):
        assert_as_runtime(single("Clip", {"x": x}, opset=10, **bounds), {"x": x}, tolerance=0)


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    {"mode": "nearest", "nearest_mode": way} for way in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
]
FILTERS += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "-".join(map(str, options.values())))
def test_resize_at_any_size(transform, options):
    feeds = [{"x": floats(1, 2, *space)} for space in ((4, 6), (9, 7), (3, 10))]
    scales = [{"scales": np.float32([1, 1, *pair])} for pair in ((2, 3), (1.5, 0.7), (1 / 3, 2.5))]
    for target in [*scales, {"scales": None, "sizes": ints(1, 2, 1, 11)}]:
        constants = {"roi": None, **target}
        model = single(
            "Resize", {"x": [1, 2, "h", "w"]}, constants, 19, coordinate_transformation_mode=transform, **options
        )
        assert_as_runtime(model, *feeds, run=interpret)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [2.0, 1.5, 1 / 300])
def test_resized_lengths_stay_symbolic(mode, scale):
    model = single("Resize", {"x": [1, 2, "n"]}, {"roi": None, "scales": np.float32([1, 1, scale])}, mode=mode)
    graph = assert_as_runtime(model, *({"x": floats(1, 2, length)} for length in (300, 899, 900)))
    assert "size" not in operators_in(graph)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_older_forms_of_resize(mode):
    inputs, feed, up = {"x": [1, 2, "h", "w"]}, {"x": floats(1, 2, 5, 6)}, [1.0, 1.0, 2.0, 1.5]
    assert_as_runtime(single("Upsample", inputs, opset=7, mode=mode, scales=up), feed, run=interpret)
    assert_as_runtime(single("Upsample", inputs, {"s": np.float32(up)}, 9, mode=mode), feed, run=interpret)
    assert_as_runtime(single("Resize", inputs, {"s": np.float32([1, 1, 0.6, 2])}, 10, mode=mode), feed, run=interpret)


FUSED = [
    ("FusedConv", {"w": (3, 4, 2), "b": (3,)}, {"activation": "Relu"}),
    ("FusedConv", {"w": (3, 4, 2)}, {"activation": "Clip", "activation_params": [-0.5, 0.7], "pads": [1, 0]}),
    ("FusedConv", {"w": (3, 4, 2)}, {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    ("FusedConv", {"w": (3, 4, 1), "b": (3,), "z": (2, 3, 5)}, {"activation": "LeakyRelu", "activation_params": [0.2]}),
    ("FusedGemm", {"w": (3, 5), "b": (3,)}, {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}),
    ("FusedGemm", {"w": (5, 3)}, {"activation": "Tanh", "alpha": 0.5}),
    ("FusedMatMul", {"w": (3, 4)}, {"alpha": 0.5, "transA": 1, "transB": 1}),
    ("FusedMatMul", {"w": (5, 4, 3)}, {"transBatchA": 1, "transBatchB": 1}),
    ("FusedMatMul", {"w": (4, 2, 3)}, {"transBatchA": 1, "transA": 1}),
    ("FastGelu", {"b": (5,)}, {}),
    ("BiasGelu", {"b": (5,)}, {}),
    ("Gelu", {}, {}),
    ("QuickGelu", {}, {"alpha": 1.5}),
    ("SkipLayerNormalization", {"skip": (2, 4, 5), "gamma": (5,), "beta": (5,), "b": (5,)}, {"epsilon": 0.01}),
    ("SkipLayerNormalization", {"skip": (4, 5), "gamma": (5,)}, {}),
    ("SimplifiedLayerNormalization", {"gamma": (5,)}, {"domain": ""}),
]


@pytest.mark.parametrize(("operator", "shapes", "attributes"), FUSED)
def test_onnx_runtimes_own_operators(operator, shapes, attributes):
    x = floats(4, 5) if operator == "FusedGemm" else floats(2, 4, 5)
    constants = {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items(), 1)}
    model = single(operator, {"x": x}, constants, **{"domain": "com.microsoft"} | attributes)
    assert_as_runtime(model, {"x": x}, run=interpret)


@pytest.mark.parametrize(
    "equation",
    ["bij,bjk->bik", "...ij,...jk", "bii->bi", "bij,bkj,bkl->li", "b...i,b...j->ij", "ijk->kji", "bij,bij->b"],
)
def test_einsum(equation):
    feed = {name: floats(2, 3, 3, seed=seed) for seed, name in enumerate("xyz"[: equation.count(",") + 1])}
    graph = translate(single("Einsum", {name: ["b", "m", "n"] for name in feed}, equation=equation))
    assert_same(interpret(graph, feed), torch.einsum(equation, *map(torch.from_numpy, feed.values())))


@pytest.mark.parametrize(("size", "calls"), [(20, 0), (600, 1)])
def test_stft_of_short_and_long_frames(size, calls):
    model = single("STFT", {"x": ["batch", "n", 1]}, {"step": np.int64(7), "window": floats(size)})
    x = floats(2, 700, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], size, 1)[:, ::7] * floats(size).astype(np.float64)
    graph, expected = translate(model), np.fft.rfft(frames)
    assert_same(execute(graph, {"x": x}), np.stack([expected.real, expected.imag], -1).astype(np.float32), 1e-4)
    assert operators_in(graph).count("opaque") == calls


@pytest.mark.parametrize("length", [None, 5, 12, 600, 601])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (1, 1, 0), (2, 1, 0), (2, 1, 1)]
)
def test_dft(length, parts, inverse, onesided):
    constants = {"length": length and np.int64(length), "axis": np.int64(-3)}
    graph = translate(single("DFT", {"x": ["b", 9, 3, parts]}, constants, 20, inverse=inverse, onesided=onesided))
    x = floats(2, 9, 3, parts)
    signal = x[..., 0] if parts == 1 else x[..., 0] + 1j * x[..., 1]
    y = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")(signal, length, 1)
    expected = np.stack([y.real, y.imag][: 2 - inverse * onesided], -1).astype(np.float32)
    assert_same((execute if length == 12 or (length, inverse) == (600, 0) else interpret)(graph, {"x": x}), expected)
    counts = [*map(operators_in(graph).count, ("opaque", "branch"))]
    assert counts == {600: [1, 1], 601: [1, 0]}.get(length, [0, 0])


def test_only_many_long_frames_call_torch():
    for frames in (16, 17):
        model, feed = single("DFT", {"x": [frames, 1024, 1]}, onesided=1), {"x": floats(frames, 1024, 1) / 32}
        assert operators_in(assert_as_runtime(model, feed, tolerance=1e-4)).count("opaque") == (frames == 17)


@pytest.mark.parametrize(("shape", "k"), [((2, 6), 1), ((2, 1), 1), ((2, 60), 3), ((2, 3, 900), 200)])
def test_top_k_is_native(shape, k):
    model = single("TopK", {"x": shape}, {"k": ints(k)}, outputs=2)
    assert "opaque" not in operators_in(assert_as_runtime(model, {"x": floats(*shape).round()}))


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8, np.int64])
def test_top_k_of_other_types_along_an_inner_axis(dtype):
    x = np.random.default_rng(0).integers(-128, 128, (2, 150, 3)).astype(dtype)
    places = np.argsort(x, 1, kind="stable")[:, :7]
    model = single("TopK", {"x": x}, {"k": ints(7)}, outputs=2, axis=1, largest=0)
    assert_same(fw.compile(model).run({"x": x}), [np.take_along_axis(x, places, 1), places], 0)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_1_ranks_nan_as_a_sort_does(largest):
    x = torch.tensor([[1, np.nan, 0], [np.nan, np.inf, np.inf], [np.nan] * 3, [2, 2, 2]])
    compiled = fw.compile(single("TopK", {"x": [4, 3]}, {"k": ints(1)}, outputs=2, largest=largest))
    assert_same(compiled(x), [part[:, :1] for part in x.sort(dim=1, descending=bool(largest), stable=True)], 0)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_any_k_is_in_the_order_of_a_stable_sort(largest):
    compiled = fw.compile(single("TopK", {"x": ["n", 3], "k": ints(1)}, outputs=2, axis=0, largest=largest))
    x = torch.tensor([0, 1, 2, np.inf, -np.inf, np.nan])[torch.randint(6, (36, 3))]
    for length, k in [(36, 0), (36, 5), (30, 30), (36, 35)]:
        expected = x[:length].sort(dim=0, descending=bool(largest), stable=True)
        assert_same(compiled(x[:length], torch.tensor([k])), [part[:k] for part in expected], 0)
    with pytest.raises(ValueError, match="k is not from 0 to 4"):
        compiled(x[:4], torch.tensor([5]))


def test_products_of_an_unrolled_layer_become_one():
    class Unrolled(nn.Linear):
        def forward(self, x):
            state = 0
            for step in range(5):
                state = torch.tanh(nn.functional.linear(x[:, step], self.weight, self.bias) + state)
            return state

    model, x = Unrolled(7, 9), torch.randn(2, 5, 7)
    compiled = fw.compile(export(model, x, dynamic={"x": [0]}))
    assert compiled.listing().count("matmul(") == 1
    assert_same(compiled(x), model(x))


def test_sizes_that_are_computed_in_floats_stay_symbolic():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Cast", ["shape"], ["real"], to=1),
        node("Mul", ["real", "factor"], ["scaled"]),
        node("Div", ["scaled", "three"], ["third"]),
        node("Ceil", ["third"], ["whole"]),
        node("Cast", ["whole"], ["ends"], to=7),
        node("Slice", ["x", "starts", "ends"], ["y"]),
    ]
    constants = {"factor": np.float32(1.5), "three": np.float32(3), "starts": ints(0, 0)}
    feeds = [{"x": floats(rows, 7 - rows)} for rows in range(1, 7)]
    assert "size" not in operators_in(assert_as_runtime(onnx_model(nodes, {"x": ["m", "n"]}, ["y"], constants), *feeds))


def test_a_shape_from_data_keeps_its_fixed_sizes():
    nodes = [node("Concat", ["rows", "rest"], ["shape"], axis=0), node("Reshape", ["x", "shape"], ["y"])]
    model = onnx_model(nodes, {"x": ["m", "n"], "rows": ints(0)}, ["y"], {"rest": ints(2, 3)})
    graph = assert_as_runtime(model, *({"x": floats(4, 6), "rows": ints(rows)} for rows in (4, 0, -1)))
    assert graph.outputs[0].shape[1:] == (2, 3)
    for rows in (5, -2):
        with pytest.raises(ValueError, match=r"shape \[4, 6\] can't become|under -1"):
            execute(graph, {"x": floats(4, 6), "rows": ints(rows)})


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    x, update = floats(3, 3), {"new": floats(1, 1)}
    for operator, constants in [("Gather", {}), ("GatherElements", {}), ("GatherND", {}), ("ScatterElements", update)]:
        with pytest.raises(ValueError, match="out of range"):
            fw.compile(single(operator, {"x": x, "at": ints([0])}, constants)).run({"x": x, "at": ints([index])})


def test_an_input_of_the_wrong_type_is_refused_at_compile_time():
    with pytest.raises(ValueError, match=r"And node 'y0': its input 0 can't be float32\[2\]"):
        translate(single("And", {"x": [2], "y": [2]}))
    with pytest.raises(ValueError, match="attribute 'axis' of Softmax node '' has the wrong type"):
        translate(single("Softmax", {"x": [2]}, axis=0.5))


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "name"),
    [
        ("DFT", {"x": floats(17, 1024, 1)}, 1, "fourier"),
        ("Pow", {"x": np.arange(3), "power": np.arange(3)}, 1, "pow"),
    ],
)
def test_the_printed_graph_and_the_logger_name_a_call_into_torch(operator, inputs, outputs, name, caplog):
    with caplog.at_level(logging.INFO, "fusewright"):
        compiled = fw.compile(single(operator, inputs, outputs=outputs))
    assert re.search(rf"{name}.*# a call into torch", repr(compiled))
    assert re.search(rf"leaves native code for .*{name}", caplog.text)
