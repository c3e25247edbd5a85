"""The recurrent layers against torch's."""

import copy
import functools
import itertools

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import fusewright as fw
from benchmarks.harness import (
    THREADS,
    Race,
    beside,
    duration,
    header,
    main,
    peak_bytes,
    ratio,
    relative_errors,
    threads,
)
from benchmarks.peak import peak_flops

INFERENCE = [(100, 1, 64, 128), (160, 1, 40, 256), (75, 1, 512, 512), (100, 32, 128, 256)]
STEPS, BATCH = 100, 32
TRAINING = {
    "GRU (32, 64)": ("GRU", 32, 64, {}),
    "LSTM (32, 64)": ("LSTM", 32, 64, {}),
    "GRU (128, 256)": ("GRU", 128, 256, {}),
    "LSTM (128, 256), projected to 128": ("LSTM", 128, 256, {"proj_size": 128}),
    "LSTM (128, 256)": ("LSTM", 128, 256, {}),
    "two-way LSTM (128, 256), packed": ("LSTM", 128, 256, {"bidirectional": True}),
}
# (steps, batch, input, hidden); a cell has no steps
ODD_WIDTHS = [
    *((batch, size, size) for size in (33, 128, 300, 512) for batch in (1, 4, 13, 65)),
    (1, 1, 128, 129),
    (1, 13, 255, 257),
    *((1, batch, 511, 513) for batch in (1, 13, 65, 131)),
    (5, 3, 33, 9),
    (13, 1, 128, 129),
    (20, 8, 32, 449),
    (20, 97, 65, 127),
]


def twins(name, *sizes, **settings):
    ours, theirs = (getattr(home, name)(*sizes, **settings) for home in (fw, nn))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def agree(ours, theirs):
    for found, expected in zip(*map(torch.utils._pytree.tree_leaves, (ours, theirs)), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * max(1, expected.abs().max().item()))


def without_onednn(call):
    """For some LSTMs torch's step-by-step path is its faster one."""

    def plain():
        torch.backends.mkldnn.enabled = False
        try:
            return call()
        finally:
            torch.backends.mkldnn.enabled = True

    return plain


def columns(ours, theirs, has_onednn, flops=None):
    calls = {"ours": ours, "torch": theirs} | ({"torch without oneDNN": without_onednn(theirs)} if has_onednn else {})
    for count in THREADS:
        with threads(count):
            race = Race(calls, agree)
            share = f", {flops / min(race.turns['ours']) / peak_flops(count):.0%} of peak" if flops else ""
        yield duration(race.seconds()) + share
        yield ratio(race.speedup())


def multiply_adds(layer, rows):
    return rows * sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)


@torch.inference_mode()
def recurrent_inference():
    yield header("layer", "steps, batch, input, hidden")
    for name in ("LSTM", "GRU"):
        for steps, batch, inputs, hidden in INFERENCE:
            layers, x = twins(name, inputs, hidden), torch.randn(steps, batch, inputs)
            flops = 2 * multiply_adds(layers[0], steps * batch) if batch > 1 else None
            calls = (functools.partial(layer, x) for layer in layers)
            yield name, f"{steps}, {batch}, {inputs}, {hidden}", *columns(*calls, name == "LSTM", flops)


@torch.inference_mode()
def recurrent_cells():
    yield header("cell")
    for name in ("LSTMCell", "GRUCell", "RNNCell"):
        x, h, c = torch.randn(3, 1, 128)
        calls = (functools.partial(cell, x, (h, c) if name == "LSTMCell" else h) for cell in twins(name, 128, 128))
        yield name, *columns(*calls, has_onednn=False)


def training_steps(label, steps=STEPS):
    """Ours and torch's, each giving the gradients of the input and of every weight; and the work in one."""
    name, inputs, hidden, settings = TRAINING[label]
    layers, x = twins(name, inputs, hidden, **settings), torch.randn(steps, BATCH, inputs)
    if "packed" in label:
        lengths = torch.linspace(steps // 10, steps, BATCH).long()[torch.randperm(BATCH)]
        x = pack_sequence([torch.randn(length, inputs) for length in lengths], enforce_sorted=False)
    rows = (x.data if isinstance(x, PackedSequence) else x).requires_grad_()
    pull = torch.randn(*rows.shape[:-1], (layers[0].proj_size or hidden) * (1 + layers[0].bidirectional))

    def step(layer):
        y = layer(x)[0]
        return torch.autograd.grad(y.data if isinstance(y, PackedSequence) else y, [rows, *layer.parameters()], pull)

    return *(functools.partial(step, layer) for layer in layers), 6 * multiply_adds(layers[0], rows.numel() // inputs)


def recurrent_training():
    yield header("layer (input, hidden)")
    for label, (name, _, hidden, settings) in TRAINING.items():
        ours, theirs, flops = training_steps(label)
        yield label, *columns(ours, theirs, name == "LSTM" and not settings, flops * (hidden > 64))


def one_step(name, shape):
    """Ours and torch's, each giving the gradients of the input, of the first h and of every weight."""
    *leading, inputs, hidden = shape
    is_cell = len(leading) == 1
    x, pull = torch.randn(*leading, inputs, requires_grad=True), torch.randn(*leading, hidden)
    h, c = (torch.randn(*[1] * (not is_cell), leading[-1], hidden, requires_grad=True) for _ in range(2))

    def step(module):
        result = module(x, (h, c) if name == "LSTM" else h)
        return torch.autograd.grad(
            result[0] if isinstance(result, tuple) else result, [x, h, *module.parameters()], pull
        )

    return [functools.partial(step, module) for module in twins(name + "Cell" * is_cell, inputs, hidden)]


def recurrent_odd_widths():
    names = "LSTM", "GRU", "RNN"
    yield "shape", *(f"{name}, {count} thread{'s' * (count > 1)}" for name in names for count in THREADS)
    for shape in ODD_WIDTHS:
        row = [f"{'cell' if len(shape) == 3 else 'layer'} {shape}"]
        for name, count in itertools.product(names, THREADS):
            ours, theirs = one_step(name, shape)
            plain = {"torch without oneDNN": without_onednn(theirs)} if name == "LSTM" and len(shape) == 4 else {}
            with threads(count):
                row.append(ratio(Race({"ours": ours, "torch": theirs} | plain, agree, seconds=0.25).speedup()))
        yield row


def recurrent_error():
    yield "layer (input, hidden)", "output", "torch's", "gradients", "torch's"
    for name in ("LSTM", "GRU"):
        (ours, theirs), x = twins(name, 128, 256), torch.randn(STEPS, BATCH, 128)

        def results(layer, x=x):
            y = layer(x.to(layer.weight_ih_l0.dtype))[0]
            return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

        exact = results(copy.deepcopy(theirs).double())
        mine, stock = (relative_errors(results(layer), exact) for layer in (ours, theirs))
        yield (
            f"{name} (128, 256)",
            *beside(mine[0], stock[0], "{:.1e}"),
            *beside(max(mine[1:]), max(stock[1:]), "{:.1e}"),
        )


def warmed_up(label, which):
    training_steps(label, steps=10)[which]()
    return training_steps(label)[which]


def recurrent_memory():
    yield "layer (input, hidden)", "ours", "torch", "torch's over ours"
    for label in TRAINING:
        ours, theirs = (peak_bytes(warmed_up, label, which) for which in (0, 1))
        yield label, f"{ours / 1e6:.1f} MB", f"{theirs / 1e6:.1f} MB", ratio(theirs / ours)


if __name__ == "__main__":
    main(
        recurrent_inference,
        recurrent_cells,
        recurrent_training,
        recurrent_odd_widths,
        recurrent_error,
        recurrent_memory,
    )
