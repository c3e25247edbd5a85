"""The interface, as a C program meets it."""

import ctypes
import os
import platform
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fusewright as fw
from benchmarks import c_libraries, zoo
from fusewright.cli import app
from fusewright.compiler.exporting.archive import archive
from fusewright.core.target import TARGET
from tests.compiler.exporting.support import call, exported, in_a_program, output_of, results
from tests.compiler.support import Language, assert_same, export, need, node, onnx_model, runtime
from tests.compiler.test_int8 import ONE_PRODUCT, error
from tests.compiler.test_real_models import found

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="it links with GNU's tools")


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """Its steps and its batch are dynamic."""
    torch.manual_seed(0)
    model, dynamic = Language().eval(), {"tokens": {0: "steps", 1: "batch"}, "state": {1: "batch"}}
    source = export(model, *tokens_and_state(4, 2), names=("tokens", "state"), dynamic=dynamic)
    compiled, folder = fw.compile(source), tmp_path_factory.mktemp("language")
    return model, compiled, exported(compiled, folder), folder


def tokens_and_state(steps, batch):
    return torch.randint(30, (steps, batch)), torch.randn(2, batch, 9)


def test_any_sizes_on_any_thread(language):
    model, _, library, _ = language
    calls = [tokens_and_state(steps, batch) for steps in (1, 3, 200) for batch in (1, 2, 17)]
    with ThreadPoolExecutor(3) as pool:
        for inputs, outputs in zip(calls, pool.map(lambda inputs: results(library, *inputs), calls), strict=True):
            assert_same(outputs, model(*inputs))


def test_bad_calls_give_error_codes(language):
    library, (tokens, state) = language[2], (x.numpy() for x in tokens_and_state(3, 2))
    run, workspace, shape_of = map(library.function, ("run", "workspace", "output_shape"))
    assert call(library, tokens + 30, state)[0] == library.macro("BAD_VALUES")
    assert call(library, tokens, np.zeros((2, 3, 9), np.float32))[0] == library.macro("BAD_SIZES")
    for sizes in ([-1, 2, 2], [3, 2, 5], [1 << 43, 1 << 43, 1 << 43], [1 << 62, 2, 2], None):
        sizes = sizes and (ctypes.c_int64 * 3)(*sizes)
        assert (workspace(sizes), shape_of(sizes, 0, None), run(sizes, None, None, None)) == (0, -1, 1)

    good, outputs = library.prepared([tokens, state])
    sizes, inputs, _, memory = good.args
    assert [shape_of(sizes, at, None) for at in (-1, 0, 1, 2)] == [-1, 3, 3, -1]
    in_place, missing = c_libraries.pointers([outputs[0], state]), (ctypes.c_void_p * 2)(outputs[0].ctypes.data, None)
    for arguments in ((inputs, in_place, memory), (inputs, missing, memory), (None, in_place, memory)):
        assert run(sizes, *arguments) == library.macro("BAD_POINTERS")
    assert run(*good.args[:3], None) == library.macro("BAD_POINTERS")
    assert good() == 0


def test_it_has_no_variables_and_makes_no_system_call(language):
    model, _, _, folder = language
    symbols = re.findall(r" (\w) (\S+)$", output_of("nm", folder / "libmodel.a"), re.MULTILINE)
    assert {name for kind, name in symbols if kind == "T"} == {"model_run", "model_workspace", "model_output_shape"}
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}
    assert {kind for kind, _ in symbols} <= set("TUtr")
    inputs = tokens_and_state(300, 40)
    expected = torch.cat([y.flatten() for y in model(*inputs)])
    assert_same(in_a_program(folder, [x.numpy() for x in inputs], sealed=True).copy(), expected)


class Mixed(nn.Module):
    """A tuned kernel, generated loops and products, and a function of the C library."""

    def __init__(self, units):
        super().__init__()
        self.conv, self.lstm, self.head = nn.Conv1d(5, 20, 3), nn.LSTM(20, units), nn.Linear(units, 37)

    def forward(self, x):
        return self.head(self.lstm(self.conv(x).relu().permute(2, 0, 1))[0]).softmax(-1).atan() * 37


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64's targets natively")
@pytest.mark.parametrize(
    ("target", "weights"),
    [
        ("aarch64", None),
        ("aarch64", torch.int8),
        ("aarch64-dotprod", torch.int8),
        ("x86-64", torch.float16),
        ("x86-64-avx2", None),
        ("x86-64-avx512", None),
    ],
)
def test_a_target(target, weights, tmp_path):
    units = 9 if target == "x86-64-avx2" else 100  # the tests marked `kernels` compile the tuned one for AVX2
    model, x = Mixed(units).eval(), torch.randn(3, 5, 40)
    compiled = fw.compile(export(model, x, dynamic={"x": [0, 2]}), weights=weights)
    compiled.export(tmp_path, target=target)
    if target == "x86-64-avx512" and TARGET.isa != "avx512":  # which qemu lacks
        assert "%zmm" in output_of("objdump", "-d", tmp_path / "libmodel.a")
        return
    compiler, *emulator = {
        "aarch64": ("aarch64-linux-gnu-gcc", "qemu-aarch64"),
        "aarch64-dotprod": ("aarch64-linux-gnu-gcc", "qemu-aarch64"),
        "x86-64": ("cc", "qemu-x86_64"),
    }.get(target, ("cc",))
    if target == "x86-64":
        assert not re.search("%[yz]mm", output_of("objdump", "-d", tmp_path / "libmodel.a"))
    if target.startswith("aarch64"):
        listing = output_of("aarch64-linux-gnu-objdump", "-d", tmp_path / "libmodel.a")
        assert ("sdot" in listing) == target.endswith("dotprod")
    y = torch.tensor(in_a_program(tmp_path, [x.numpy()], compiler, emulator))
    if weights is torch.int8:  # each processor rounds the inputs in its own way
        exact = model(x).flatten()
        assert 0 < error(y - y.mean(), exact - exact.mean()) < 2 * ONE_PRODUCT
    else:
        assert_same(y, compiled(x).flatten(), 1e-4)


def test_two_models_with_hostile_names_link_into_one_program(tmp_path):
    names = ["*/ int broken = ; /*", "a\\\n#error ??/ é"]
    for number, name in enumerate(("first", "second")):
        nodes, constants = [node("Mul", [names[0], "k"], [names[1]])], {"k": np.float32([2, 3]) + number}
        source = onnx_model(nodes, {names[0]: ["*/ #error", 2]}, names[1:], constants)
        fw.compile(source).export(tmp_path, name, shapes={names[0]: (1, 2)} if number else None)
    program = """
        #include "first.h"
        #include "second.h"
        static char memory[SECOND_WORKSPACE_BYTES];
        int main(void) {
            float x[SECOND_INPUT_0_ELEMENTS] = {1, 10}, y[2], z[2];
            const void *xs[1], *ys[1];
            void *to_y[1], *to_z[1];
            int64_t rows = 1;
            xs[0] = x, ys[0] = to_y[0] = y, to_z[0] = z;
            if (second_workspace(NULL) != sizeof memory || first_workspace(&rows) > sizeof memory) return 2;
            return first_run(&rows, xs, to_y, memory) || second_run(NULL, ys, to_z, memory) || z[0] != 6 || z[1] != 120;
        }"""
    libraries = "-Wl,--whole-archive", "libfirst.a", "libsecond.a", "-Wl,--no-whole-archive"
    for compiler, *language in (("cc", "-std=c89", "-xc"), ("c++", "-std=c++17", "-xc++")):
        flags = "-I.", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"
        output_of(compiler, *flags, *language, "-", "-xnone", *libraries, "-oboth", input=program, cwd=tmp_path)
        output_of(tmp_path / "both")


def test_shapes_fix_sizes(language, tmp_path):
    model, compiled, *_ = language
    library = exported(compiled, tmp_path, shapes={"batch": 3, "tokens": (None, 3)})
    assert library.macro("SIZES") == 1
    assert_same(results(library, *(inputs := tokens_and_state(5, 3))), model(*inputs))
    for shapes, message in [
        ({"x": (1, 2)}, r"names \['x'\], and the inputs are tokens"),
        ({"state": (2, 3)}, r"does not fit state: float32\[2, batch, 9\]"),
        ({"batch": 2, "state": (2, 3, 9)}, r"does not fit state: float32\[2, 2, 9\]"),
        ({"tokens": (4, 2), "state": (2, 3, 9)}, "can't run at these shapes"),
        ({"batch": (1, 2)}, "is one size"),
        ({"steps": -7}, "out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled.export(tmp_path / "other", shapes=shapes)
    assert not (tmp_path / "other").exists()


def test_an_input_of_open_rank_needs_its_shape(tmp_path):
    compiled = fw.compile(onnx_model([node("Neg", ["x"], ["y"])], {"x": None}, ["y"]))
    with pytest.raises(ValueError, match=r"no rank for \['x'\]"):
        compiled.export(tmp_path)
    x = np.ones((5, 2), np.float32)
    assert_same(results(exported(compiled, tmp_path, shapes={"x": (None, 2)}), x), -x)


def test_shapes_settle_a_rank(tmp_path):
    nodes = [node("Shape", ["x"], ["k"], end=1), node("TopK", ["x", "k"], ["y", "at"], axis=0)]
    source = onnx_model([*nodes, node("Squeeze", ["y"], ["z"])], {"x": ["rows", "columns"]}, ["z"])
    compiled, x = fw.compile(source), np.random.default_rng(0).normal(size=(300, 1)).astype(np.float32)
    assert_same(results(exported(compiled, tmp_path, shapes={"x": (300, 1)}), x), -np.sort(-x[:, 0]))
    with pytest.raises(NotImplementedError, match="rank of the output 'z'"):
        compiled.export(tmp_path, shapes={"x": (4, None)})


def test_shapes_remove_a_call_into_torch(tmp_path):
    compiled = fw.compile(onnx_model([node("DFT", ["x"], ["y"], axis=1)], {"x": ["frames", 1024, 1]}, ["y"], opset=17))
    x = np.random.default_rng(0).normal(size=(2, 1024, 1)).astype(np.float32) / 32
    expected = np.fft.fft(x, axis=1).astype(np.complex64).view(np.float32)
    assert_same(results(exported(compiled, tmp_path, shapes={"x": x.shape}), x), expected)
    with pytest.raises(NotImplementedError, match="fourier is a call into torch"):
        compiled.export(tmp_path, shapes={"x": (99, 1024, 1)})


def test_fixed_sizes_with_memory_for_each_thread(tmp_path):
    model, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 15, 15)
    compiled = fw.compile(export(model, x, dynamic={}))
    assert "Winograd" in compiled.listing("loops")
    assert_same(results(exported(compiled, tmp_path), x), model(x))


@pytest.mark.parametrize("target", [None, "aarch64"])
def test_a_refusal_lists_what_is_in_the_way(target, tmp_path):
    nodes = [node("Pow", ["n", "n"], ["y"]), node("DFT", ["x"], ["z"], axis=1)]
    source = onnx_model(nodes, {"n": np.ones(3, np.int64), "x": [17, 1024, 1]}, ["y", "z"], opset=17)
    with pytest.raises(NotImplementedError, match=r"(?s)- pow is a call into torch.*integers\n  - .* is a call into"):
        fw.compile(source).export(tmp_path / "a" / "b", target=target)
    assert not list(tmp_path.iterdir())


def test_a_failure_leaves_an_earlier_export_whole(tmp_path, monkeypatch):
    with pytest.raises(NotImplementedError, match="the shape of the output 'y' depends on the inputs' values"):
        fw.compile(onnx_model([node("NonZero", ["x"], ["y"])], {"x": [4]}, ["y"])).export(tmp_path)
    compiled = fw.compile(onnx_model([node("Neg", ["x"], ["y"])], {"x": ["n"]}, ["y"]))
    before = {path: path.read_bytes() for path in compiled.export(tmp_path)}
    assert {path: path.read_bytes() for path in compiled.export(tmp_path)} == before  # it repeats, bit for bit

    write = Path.write_bytes

    def fill_the_disk(path, content):
        if path.suffix == ".a":
            raise OSError("no space")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    for folder, options, message in [
        (tmp_path, {"shapes": {"n": 3}}, "no space"),
        (tmp_path / "new" / "folder", {}, "no space"),
        (tmp_path / "model.h" / "folder", {}, "is a file"),
        (tmp_path, {"name": "2-way"}, "C identifiers"),
        (tmp_path, {"target": "arm"}, "aarch64, aarch64-dotprod, or None"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            compiled.export(folder, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_apples_index_of_symbols(language, tmp_path):
    output_of("ar", "x", language[3] / "libmodel.a", cwd=tmp_path)
    (tmp_path / "bsd.a").write_bytes(archive("model.o", (tmp_path / "model.o").read_bytes(), ["a", "bc"], True))
    assert "_a in model.o\n_bc in model.o" in output_of("nm", "--print-armap", tmp_path / "bsd.a")


def test_the_command_needs_no_compiler(tmp_path, monkeypatch):
    layer, x = nn.GRU(3, 8).eval(), torch.randn(4, 2, 3)
    need("onnx").save(export(layer, x), tmp_path / "gru.onnx")

    def run(*options):
        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setitem(os.environ, "PATH", "")
            return CliRunner().invoke(app, ["export", str(tmp_path / "gru.onnx"), "-o", str(tmp_path), *options])

    assert "libgru.a" in run("--name", "gru", "--shape", "x=-1,2,3", "--weights", "int8").stdout
    c_libraries.link(tmp_path, "gru")
    outputs = results(c_libraries.Library(tmp_path, "gru"), x)
    assert_same(outputs, fw.compile(tmp_path / "gru.onnx", weights=torch.int8)(x))
    failed = run("--shape", "x=1,2")
    assert (failed.exit_code, "does not fit" in failed.stderr) == (1, True)


@pytest.mark.parametrize("name", ["gtcrn", "silero", "thai2rom_decoder"])
def test_a_real_model(name, tmp_path):
    compiled, feed = fw.compile(found(name)), zoo.inputs(name)
    outputs = results(exported(compiled, tmp_path, name), *(feed[form.name] for form in compiled.inputs))
    assert_same(outputs, runtime(found(name)).run(None, feed), 1e-4)
    assert (tmp_path / f"lib{name}.a").stat().st_size < found(name).stat().st_size + 1e6
