"""`fusewright rescale`: what it writes, as stock tools run it on new inputs, and the memory that it takes.

Run `python -m benchmarks.conversion`. It downloads the models, needs espeak-ng, and fails where a repair is inaccurate.
"""

import contextlib
import io
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import nn

from benchmarks import precision
from benchmarks.harness import main, peak_bytes
from fusewright.cli import app
from fusewright.conversion.hub import find_folder

EXPERTS = "bfloat16, with experts"
WHISPER = "openai/whisper-small"
SPOKEN = "The harbour was closed on Tuesday after a storm.", "Leaves change colour in autumn, as the days grow short."


def rescale(*arguments):
    """The command's report."""
    with contextlib.redirect_stdout(report := io.StringIO()):
        status = app(["rescale", *map(str, arguments)], standalone_mode=False)
    print(report.getvalue(), file=sys.stderr)
    assert not status
    return report.getvalue()


def stock(folder, kind, feed, *runs):
    """The first output of each run, which is a model and a dtype."""
    np.savez(folder / "feed.npz", **feed)
    script = Path(__file__).with_name("stock.py")
    arguments = [folder / "feed.npz", folder / "found.npy", kind, *(part for run in runs for part in run)]
    subprocess.run([sys.executable, "-P", script, *arguments], check=True)
    return torch.from_numpy(np.load(folder / "found.npy")).double()


def error(found, expected):
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))


def shown(number):
    return f"{number:.1e}" if number < torch.inf else "not finite"


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield Path(folder)


def written_flan_t5():
    yield "KL divergence from float32", "plain float16", "bfloat16", "`fusewright rescale`"
    for name in (precision.SMALL, precision.BASE):
        with scratch() as folder:
            rescale(name, "-o", folder / "out")
            feed, source = precision.encode(name, precision.load(name), precision.UNSEEN), find_folder(name)
            runs = [(source, dtype) for dtype in ("float32", "float16", "bfloat16")] + [(folder / "out", "float16")]
            logits = stock(folder, "transformers.AutoModelForSeq2SeqLM", feed, *runs)
        expected, *others = logits[:, :, :-1][:, feed["decoder_input_ids"][:, 1:] != 0].log_softmax(-1)
        divergences = [float((expected.exp() * (expected - found)).sum(-1).mean()) for found in others]
        yield name.removeprefix("google/"), *map(shown, divergences)
        assert divergences[-1] <= 1e-5


def _decoder(family, layers=3, width=64, vocabulary=256, **options):
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if family.startswith("gemma"):
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.normal_(0, 0.2)
            if "post_" in name:
                parameter.add_(1).mul_(3e3)[5] = 4e4
    else:
        model.model.layers[1].mlp.up_proj.weight *= 1e3
        model.model.layers[1].mlp.down_proj.weight[5] *= 5e4
    return model


def _autoencoder():
    """SDXL's blocks, narrower. Its decoder's stream grows from stage to stage, as the real one's does."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model = diffusers.AutoencoderKL(**blocks, block_out_channels=(32, 64, 64), layers_per_block=2).eval()
    model.decoder.conv_in.weight *= 30
    for block, factor in zip(model.decoder.up_blocks, (3e2, 1e4, 2e5), strict=True):
        for resnet in block.resnets:
            resnet.conv2.weight *= factor
    return model


def written_from_configs():
    yield "relative error", "plain float16", "bfloat16", "`fusewright rescale`"
    families = {"Gemma 2": "gemma2", "Gemma 3": "gemma3_text", "Qwen2": "qwen2", "SDXL-style autoencoder": None}
    for name, family in families.items():
        with scratch() as folder:
            (_decoder(family) if family else _autoencoder()).save_pretrained(source := folder / "source")
            np.savez(folder / "images.npz", sample=torch.rand(4, 3, 32, 32) * 2 - 1)
            rescale(source, "-o", folder / "out", *[] if family else ["--inputs", folder / "images.npz"])
            kind = "transformers.AutoModelForCausalLM" if family else "diffusers.AutoencoderKL"
            feed = (
                {"input_ids": torch.randint(256, (256, 64))} if family else {"sample": torch.rand(2, 3, 48, 48) * 2 - 1}
            )
            runs = [(source, dtype) for dtype in ("float32", "float16", "bfloat16")] + [(folder / "out", "float16")]
            expected, *others = stock(folder, kind, feed, *runs)
        errors = [error(found, expected) for found in others]
        yield name, *map(shown, errors)
        assert errors[2] <= max(0.01, errors[1])


class _Encoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, *inputs):
        return self.encoder(*inputs)[0]


def _export(encoder, feed, path):
    axes = {name: [0, 1] if name != "input_features" else [0] for name in feed}
    options = {"input_names": list(feed), "dynamic_axes": axes, "opset_version": 14, "dynamo": False}
    torch.onnx.export(_Encoder(encoder).eval(), tuple(feed.values()), path, **options)


def _t5_encoder(folder):
    """Writes the file, and returns the command's options and new inputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(precision.SMALL)
    tokenizer.save_pretrained(folder)
    feed = dict(tokenizer(precision.UNSEEN, return_tensors="pt", padding=True))
    _export(precision.load(precision.SMALL).encoder, feed, folder / "model.onnx")
    return [], feed


def _whisper_encoder(folder):
    def features(text):
        subprocess.run(["espeak-ng", "-w", folder / "speech.wav", text], check=True)
        rate, sound = wavfile.read(folder / "speech.wav")
        return extractor(resample_poly(sound / 2**15, 16_000, rate), sampling_rate=16_000, return_tensors="pt")

    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    measured, unseen = ({"input_features": features(text).input_features} for text in SPOKEN)
    np.savez(folder / "speech.npz", **measured)
    _export(transformers.WhisperModel.from_pretrained(WHISPER).encoder, measured, folder / "model.onnx")
    return ["--inputs", folder / "speech.npz"], unseen


def written_onnx():
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    yield "relative error", "ONNX Runtime's converter", "`fusewright rescale`", "nodes left in float32", "size"
    for name, export in (("flan-t5-small's encoder", _t5_encoder), ("whisper-small's encoder", _whisper_encoder)):
        with scratch() as folder:
            options, feed = export(folder)
            source, theirs, ours = (folder / f"{stem}.onnx" for stem in ("model", "theirs", "ours"))
            report = rescale(source, "-o", ours, *options)
            onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), theirs)
            expected, *others = stock(folder, "onnx", feed, *((path, "") for path in (source, theirs, ours)))
            size = ours.stat().st_size / source.stat().st_size
        errors, wide = [error(found, expected) for found in others], re.search(r"(\d+ of \d+) nodes", report)
        yield name, *map(shown, errors), wide[1] if wide else "none", f"{size:.0%}"
        assert errors[1] <= 0.01


def _store(kind, width, path):
    experts = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": width, "mlp_only_layers": [1]}
    family, options = ("qwen3_moe", experts) if kind == EXPERTS else ("qwen2", {})
    model = _decoder(family, layers=8 if width > 64 else 2, width=width, vocabulary=16 * width, **options)
    mlp = model.model.layers[1].mlp  # a channel of one sign, so that no token needs more digits than float16 has
    mlp.up_proj.weight.copy_(1e3 * mlp.gate_proj.weight)
    mlp.down_proj.weight[5].abs_()
    if kind == "ONNX":
        ids = torch.ones(2, 5, dtype=torch.int64)
        model.config.use_cache = False
        _export(model, {"input_ids": ids, "attention_mask": ids.clone()}, path)
    else:
        model.to(torch.float32 if kind == "float32" else torch.bfloat16).save_pretrained(path)


def _prepare(folder):
    """A tiny model first, so that the libraries' own memory is there already."""
    rescale(folder / "tiny", "-o", folder / "tiny out")
    return lambda: rescale(folder / "source", "-o", folder / "out")


def _memory(kind, width):
    with scratch() as folder:
        _store(kind, 64, folder / "tiny"), _store(kind, width, source := folder / "source")
        size = sum(file.stat().st_size for file in (source, *source.glob("*")))
        peak = peak_bytes(_prepare, folder)
    return kind, precision.megabytes(size), precision.megabytes(peak), f"{peak / size:.2f}×"


def conversion_memory():
    yield "checkpoint", "size", "peak memory", "ratio"
    sizes = {"bfloat16": (640, 2032), "float32": (448, 1424), "ONNX": (448, 1424), EXPERTS: (448, 1472)}
    for kind, widths in sizes.items():
        yield from (_memory(kind, width) for width in widths)


if __name__ == "__main__":
    main(written_flan_t5, written_from_configs, written_onnx, conversion_memory)
