import numpy as np
import pytest
import torch
from torch import nn

from fusewright.compat import relay
from tests.compiler.support import assert_same, export, matrix, node, onnx_model, trace, with_unsigned_weights

FRONTENDS = {
    "pytorch": lambda layer, x: relay.frontend.from_pytorch(trace(layer, x), [("x", x.shape)]),
    "onnx": lambda layer, x: relay.frontend.from_onnx(export(layer, x, dynamic={}), {"x": x.shape}),
}


def load(mod, params, target="llvm -mcpu=core-avx2", device=None):
    with relay.PassContext(opt_level=3):
        lib = relay.build(mod, target=target, params=params)
    return relay.GraphModule(lib["default"](device or relay.cpu(0)))


def outputs(module):
    module.run()
    return [module.get_output(index).numpy() for index in range(module.get_num_outputs())]


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_the_matrix(frontend):
    """Each frontend takes a third of it, as `test_matrix.py` compiles such layers too.

    TVM's own weights are never negative, which saturates most gates. So only every fifth layer gets those.
    """
    for number, layer in enumerate(list(matrix())[list(FRONTENDS).index(frontend) :: 3]):
        if number % 5 == 0:
            with_unsigned_weights(layer)
        if not (frontend == "onnx" and layer.proj_size):  # torch can't export those
            x = torch.rand(2, 2, layer.input_size)
            mod, params = FRONTENDS[frontend](layer, x)
            module = load(mod, params)
            module.set_input(x=relay.nd.array(x.numpy()), absent=np.zeros(1), **params)
            assert_same(outputs(module), layer(x))


def test_nested_inputs_are_copied_and_cast():
    layer, x, h, c = nn.LSTM(3, 4), torch.randn(5, 2, 3), torch.randn(1, 2, 4), torch.randn(1, 2, 4)
    infos = [("data", (x.shape, "float32")), ("state", (h.shape, c.shape))]
    module = load(relay.frontend.from_pytorch(trace(layer, x, (h, c)), infos)[0], {"state.1": c.numpy()}, None)
    array = x.double().numpy()
    module.set_input("data", array)
    module.set_input(1, h)
    array[:] = 0
    assert_same(outputs(module), layer(x, (h, c)))


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_arrays_in_and_out_as_tvm_programs_pass_them(frontend):
    layer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    mod, params = FRONTENDS[frontend](layer, x)
    module = relay.GraphModule(relay.build(mod, "llvm", "llvm", params, "speech")["speech"](relay.cpu()))
    assert (module.get_num_outputs(), module.get_input_index("x"), module.get_input_index("y")) == (3, 0, -1)
    held = module.get_input("x").copyfrom(x.double().numpy())
    module.run()
    out = relay.nd.empty((5, 2, 4))
    assert module.get_output(0, out) is out
    assert_same(out.numpy(), layer(x)[0])
    module.set_input(x=2 * x)
    assert_same([held.numpy(), module.get_input(0, relay.nd.empty(x.shape)).numpy()], [2 * x, 2 * x])
    with pytest.raises(ValueError, match="can't be copied into"):
        module.get_output(1, out)
    with pytest.raises(TypeError, match="params=params"):
        relay.build(mod, "llvm", {"x": x})


def test_benchmark():
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    module = load(*FRONTENDS["onnx"](layer, x))
    result = module.benchmark(relay.cpu(), repeat=3, number=2, min_repeat_ms=1)
    assert len(result.results) == 3
    assert 0 < result.min <= result.median <= result.max
    assert "mean (ms)" in str(result)
    module.benchmark(relay.cpu(), end_to_end=True, x=x)
    assert_same(module.get_output(0).numpy(), layer(x)[0])


def test_a_dtype_and_an_opset_replace_the_models_own():
    model, x = onnx_model([node("Softmax", ["x"], ["y"], axis=1)], {"x": [2, 3, 4]}, ["y"]), torch.randn(2, 3, 4)
    for arguments, expected in [
        (("float64",), x.softmax(1)),
        (({"x": "float64"},), x.double().softmax(1)),
        (("float32", 11), x.flatten(1).softmax(1).view_as(x)),
    ]:
        module = load(*relay.frontend.from_onnx(model, None, *arguments))
        module.set_input(x=x)
        assert_same(outputs(module), expected)


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_wrong_use_is_explained(frontend):
    mod, params = FRONTENDS[frontend](nn.GRU(3, 4), torch.randn(5, 2, 3))
    module = load(mod, params)
    for call, message in [
        (lambda: module.set_input("y", np.zeros(1)), "no input called 'y'"),
        (lambda: module.set_input("x", np.zeros((5, 2, 4))), r"expected float32\[5, 2, 3\]"),
        (module.run, "no value for 'x'"),
        (lambda: load(mod, params, device=relay.cuda()), "can't run on cuda"),
        (lambda: relay.build(mod, "opencl"), "can't serve the target 'opencl'"),
        (lambda: relay.build(mod, "llvm -mtriple=riscv32-unknown-elf"), "no cross-compilation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="call run"):
        module.get_output(0)


def test_wrong_declarations_are_refused():
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    with pytest.raises(ValueError, match="no input called 'y'"):
        relay.frontend.from_onnx(export(layer, x), {"y": x.shape})
    with pytest.raises(ValueError, match="does not fit"):
        relay.frontend.from_onnx(export(layer, x), {"x": (5, 2, 9)})
    with pytest.raises(ValueError, match="the trace takes"):
        relay.frontend.from_pytorch(trace(layer, x), [])
    with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
        relay.frontend.from_pytorch(layer, [("x", x.shape)])


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_the_cuda_target(frontend):
    layer, x = nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)
    mod, params = FRONTENDS[frontend](layer, x)
    assert mod.on(torch.device("meta"))(x.to("meta"))[0].is_meta  # the same move, on a device that is always there
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="no CUDA device"):
            relay.build(mod, "cuda")
        return
    module = load(mod, params, "cuda", relay.cuda())
    module.set_input("x", relay.nd.array(x, relay.cuda()))
    assert_same(outputs(module), layer(x), 1e-3)  # cuDNN may use TF32


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_an_exported_library_loads_and_runs(frontend, tmp_path):
    layer, x = nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)
    mod, _ = FRONTENDS[frontend](layer, x)
    relay.build(mod, "llvm", params={"x": x}, mod_name="tagger").export_library(tmp_path / "lib.so")
    assert [path.name for path in tmp_path.iterdir()] == ["lib.so"]
    library = relay.runtime.load_module(str(tmp_path / "lib.so"))
    module = relay.GraphModule(library["tagger"](relay.cpu()))
    module.run()
    assert_same(outputs(module), layer(x))
    with pytest.raises(KeyError, match="called 'tagger'"):
        library["default"]

    (tmp_path / "theirs.so").write_bytes(b"\x7fELF" + bytes(60))
    with pytest.raises(ValueError, match="One of TVM's own must be built again"):
        relay.runtime.load_module(tmp_path / "theirs.so")
