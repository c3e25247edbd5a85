"""`fusewright audit` and `rescale` on folders. What they write is judged as a stock loader builds it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from fusewright.conversion import folders, shards, spilling, streaming
from fusewright.conversion.samples import text_samples
from tests.conversion.support import command, contents, refused
from tests.precision.models import (
    enlarge,
    error,
    gemma,
    language_model,
    require,
    run,
    small_decoder,
    token_ids,
    translator,
)

STOCK_LOADER = """
import sys, torch, transformers

folder = sys.argv[1]
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
ids = transformers.AutoTokenizer.from_pretrained(folder)("one two three", return_tensors="pt").input_ids
torch.save((ids, model(ids).logits, model.generate(ids, max_new_tokens=3)), f"{folder}/found.pt")
assert "fusewright" not in sys.modules
"""


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that these small weights are streamed as large ones are."""
    monkeypatch.setattr(streaming, "_SMALL", 1000)
    monkeypatch.setattr(streaming, "_BLOCK", 3000)
    monkeypatch.setattr(spilling, "_LEAST_BYTES", 2000)


def saved(model, tmp_path, **settings):
    model.save_pretrained(folder := tmp_path / "source")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def with_tokenizer(folder):
    tokenizers, transformers = require("tokenizers"), require("transformers")
    words = {word: number for number, word in enumerate(["?", "one", "two", "three", "the", "is", "a", ".", ":"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def loaded(model, folder):
    found, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert {x.dtype for x in require("safetensors.torch").load_file(folder / "model.safetensors").values()} == {
        torch.float16
    }
    return found


def qwen2():
    """Its huge channel has one sign, so that every token can be right in float16."""
    model = small_decoder("qwen2")
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data = mlp.gate_proj.weight.data * 1e3
    mlp.down_proj.weight.data[5].abs_().mul_(5e4)
    return model


MODELS = {
    "gemma2": lambda: gemma("gemma2"),
    "gemma3 in bfloat16": lambda: gemma().bfloat16(),
    "qwen2": qwen2,
    "qwen2 in float16": lambda: qwen2().half(),
}


@pytest.mark.parametrize("name", MODELS)
def test_language_models(name, tmp_path):
    model, ids = MODELS[name](), token_ids()
    source = saved(model, tmp_path)
    before, expected = contents(source), run(model, ids, torch.float32)
    assert error(run(model, ids, torch.float16), expected) > 0.1
    assert "overflows in" in command("audit", source, status=1).stdout

    result = command("rescale", source, "-o", out := tmp_path / "new" / "out")
    half = loaded(model, out)
    assert error(run(half, ids), expected) < 1e-2
    factor = half.get_input_embeddings().weight.float().norm() / model.get_input_embeddings().weight.float().norm()
    assert f"The embedding is scaled by 2^{factor.log2().round():.0f}," in result.stdout
    assert contents(source) == before
    assert {path.name for path in tmp_path.iterdir()} == {"source", "new"}
    assert "plain float16" in result.stdout
    assert "checking" in result.stderr
    assert ("gains of 1 + weight are rounded. In float32" in result.stdout) == ("gemma" in name)
    command("audit", out)


def test_a_huge_channel_of_both_signs(tmp_path):
    """Where its terms cancel, rounding decides its sign, which the next norm makes the whole token's.

    No float16 file is right there. So each draw is written, and wrong only at such tokens, or refused for one of them.
    """

    def cancellation(model, ids):
        layer, terms = model.model.layers[1].mlp.down_proj, []
        with layer.register_forward_pre_hook(lambda _, args: terms.append(args[0] * layer.weight[5])), torch.no_grad():
            model(**ids)
        return (terms[0].norm(dim=-1) / terms[0].sum(-1).abs()).nan_to_num(0)  # padding gives only zeros

    def wrong_tokens(found, expected):
        return ~((found - expected).norm(dim=-1) <= 1e-2 * expected.norm(dim=-1))

    written, checked = 0, text_samples(None, [], 64, 99, False)
    for seed in range(3):
        torch.manual_seed(seed)
        model, inputs = language_model("qwen2"), {"input_ids": torch.randint(64, (32, 32))}
        result = command("rescale", saved(model, tmp_path), "-o", out := tmp_path / str(seed), status=None)
        if result.exit_code:
            assert "needs more digits" in result.stderr
            assert not out.exists()
            assert max(cancellation(model, ids).max() for ids in (*checked.measured, *checked.unseen)) > 100
            continue
        written, expected = written + 1, run(model, inputs)
        wrong = wrong_tokens(run(loaded(model, out), inputs), expected)
        assert (cancellation(model, inputs)[wrong] > 30).all()
        assert wrong.sum() < wrong_tokens(run(model, inputs, torch.bfloat16), expected).sum()
    assert written


def test_a_process_without_fusewright_runs_it(tmp_path):
    model = gemma()
    source = with_tokenizer(saved(model, tmp_path))
    result = command("rescale", source, "-o", tmp_path / "out", "--prompt", "two one", "--prompt", "three")
    assert "your prompts and built-in prompts" in result.stdout
    subprocess.run([sys.executable, "-c", STOCK_LOADER, tmp_path / "out"], check=True)
    ids, logits, text = torch.load(tmp_path / "out" / "found.pt")
    assert error(logits.detach(), run(model, ids)) < 1e-2
    assert torch.equal(text, model.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("family", ["t5", "pegasus"])
def test_translators(family, tmp_path):
    """Pegasus has no setting for its eps."""
    model, inputs = translator(family), {"input_ids": token_ids(), "decoder_input_ids": token_ids()}
    if family == "pegasus":
        enlarge(model, {"shared": 3e3})  # so that its eps hardly counts
    result = command("rescale", saved(model, tmp_path), "-o", tmp_path / "out")
    assert error(run(loaded(model, tmp_path / "out").half(), inputs), run(model, inputs)) < 1e-2
    assert ("eps stay as they are" in result.stdout) == (family == "pegasus")


def test_an_autoencoder_keeps_the_scale_of_its_latents(tmp_path):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = require("diffusers").AutoencoderKL(**blocks, block_out_channels=(16, 16), norm_num_groups=4).eval()
    enlarge(model.decoder, {"conv_in": 1e3, "mid_block.resnets.0.conv2": 3e5, "up_blocks.0.resnets.0.conv2": 3e5})
    source, x = saved(model, tmp_path), torch.randn(1, 3, 16, 16)
    assert "--inputs FILE.npz, with examples of 'sample'" in refused(
        tmp_path, "rescale", source, "-o", tmp_path / "out"
    )
    np.savez(tmp_path / "images.npz", sample=np.random.default_rng(0).normal(size=(3, 3, 16, 16)))
    result = command("rescale", source, "-o", tmp_path / "out", "--inputs", tmp_path / "images.npz")
    assert "2 of your 3 examples" in result.stdout

    half = type(model).from_pretrained(tmp_path / "out", torch_dtype=torch.float16)
    assert not half.config.force_upcast
    with torch.no_grad():
        z = model.encode(x).latent_dist.mean
        assert error(half.encode(x.half()).latent_dist.mean, z) < 1e-2
        assert error(half.decode(z.half()).sample, expected := model.decode(z).sample) < 1e-2
        assert error(model.half().decode(z.half()).sample, expected) > 0.1


def test_a_model_that_fits_is_only_cast(tmp_path):
    model = small_decoder("llama")
    assert "Scaled nothing" in command("rescale", saved(model, tmp_path), "-o", tmp_path / "out").stdout
    torch.testing.assert_close(loaded(model, tmp_path / "out").state_dict(), model.half().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "largest_shard"), [("llama", 10**5), ("mixtral", 10**9)])
def test_the_files_are_those_that_the_library_would_save(family, largest_shard, tmp_path, monkeypatch):
    """A loader merges Mixtral's experts, and a file has them apart."""
    monkeypatch.setattr(shards, "_LARGEST_SHARD", largest_shard)
    model = small_decoder(family, **{"num_local_experts": 2} if family == "mixtral" else {})
    command("rescale", saved(model, tmp_path), "-o", ours := tmp_path / "ours")
    model.half().save_pretrained(theirs := tmp_path / "theirs", max_shard_size=largest_shard)
    assert contents(ours).keys() == contents(theirs).keys()
    assert contents(ours)["config.json"] == contents(theirs)["config.json"]
    load_file = require("safetensors.torch").load_file
    found, expected = (
        {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}
        for folder in (ours, theirs)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    torch.testing.assert_close(type(model).from_pretrained(ours).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_model_with_no_repair(tmp_path):
    source = saved(enlarge(small_decoder("llama"), {"layers.1.mlp.gate_proj": 1e6}), tmp_path)
    message = refused(tmp_path, "rescale", source, "-o", tmp_path / "new" / "out")
    assert "no exact repair" in message
    assert "model.layers.1.mlp.gate_proj" in message


def test_weights_that_the_inputs_never_reach(tmp_path):
    transformers = require("transformers")
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 64, "add_cross_attention": True}
    model = enlarge(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), {"c_fc": 1e3, "mlp.c_proj": 2e4})
    arguments = "rescale", saved(model, tmp_path), "-o", tmp_path / "out"
    assert "never reach transformer.h.0.crossattention" in refused(tmp_path, *arguments)
    assert "Never reached" in command(*arguments, "--allow-unreached").stdout


def test_gemma_with_its_vision_tower(tmp_path):
    """Both kinds of token must enter the stream at one scale."""
    transformers, text = require("transformers"), gemma()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 2, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)

    def examples():
        return {"input_ids": token_ids().index_fill(1, torch.arange(1, 5), 1), "pixel_values": torch.randn(2, 3, 8, 8)}

    arguments = "rescale", saved(model, tmp_path), "-o", tmp_path / "out"
    assert "For text alone, add --allow-unreached" in command(*arguments, status=1).stderr
    np.savez(tmp_path / "inputs.npz", **examples())
    command(*arguments, "--inputs", tmp_path / "inputs.npz")
    for inputs in (examples(), token_ids()):
        assert error(run(loaded(model, tmp_path / "out"), inputs, torch.float16), run(model, inputs)) < 1e-2


def test_audit_as_json_and_a_picture(tmp_path):
    source = with_tokenizer(saved(language_model(), tmp_path))
    result = command("audit", source, "--json", "--plot", tmp_path / "range.svg", "--prompt", "one two", status=1)
    assert json.loads(result.stdout)["overflows"][0] == "model.layers.1.mlp.down_proj"
    assert "<svg" in (tmp_path / "range.svg").read_text()


def test_code_in_the_folder_is_never_run(tmp_path):
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    source = saved(small_decoder("llama"), tmp_path, auto_map=own, architectures=["Model"], model_type="own")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "never run" in refused(tmp_path, "rescale", source, "-o", tmp_path / "out")
    saved(small_decoder("llama"), tmp_path, auto_map=own, attn_implementation="no such attention")
    command("rescale", source, "-o", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out" / "own.py").exists()


def test_nothing_is_overwritten_or_left_behind(tmp_path, monkeypatch):
    source = saved(language_model(), tmp_path)
    (tmp_path / "link").symlink_to(source)
    for output in (source, tmp_path / "link", source / "config.json"):
        assert "never overwritten" in refused(tmp_path, "rescale", source, "-o", output)

    def spoilt(self, path, feeds):
        return [[2 * output for output in outputs] for outputs in self.run(feeds, torch.float32)]

    monkeypatch.setattr(folders.Folder, "run_written", spoilt)
    assert "on other inputs an output is off by 100.0%" in refused(tmp_path, "rescale", source, "-o", tmp_path / "out")


def test_an_error_above_one_percent_is_pointed_out(tmp_path, monkeypatch):
    def coarse(self, path, feeds):
        return self.run(feeds, torch.bfloat16)

    monkeypatch.setattr(folders.Folder, "run_written", coarse)
    source = saved(small_decoder("llama", initializer_range=0.15), tmp_path)
    assert "The error is above 1%, though no worse" in command("rescale", source, "-o", tmp_path / "out").stdout


def test_bad_input(tmp_path):
    source = saved(small_decoder("llama"), tmp_path)
    np.savez(tmp_path / "pixels.npz", pixels=np.zeros(3))
    np.savez(tmp_path / "ids.npz", input_ids=np.full((1, 3), 999))
    cases = {
        "no such file or folder": [tmp_path / "absent"],
        "has no config.json": [tmp_path],
        "give its folder": [source / "model.safetensors"],
        "needs the model's tokenizer": [source, "--prompt", "one"],
        "takes no 'pixels'": [source, "--inputs", tmp_path / "pixels.npz"],
        "can't run on input_ids (1, 3)": [source, "--inputs", tmp_path / "ids.npz"],
        "not both": [source, "--prompt", "one", "--inputs", tmp_path / "ids.npz"],
    }
    for message, arguments in cases.items():
        assert message in refused(tmp_path, "audit", *arguments)
    saved(small_decoder("llama"), tmp_path, num_hidden_layers=4)
    assert "lacks weights" in refused(tmp_path, "audit", source)
    (source / "model.safetensors").write_bytes(b"half a download")
    assert "can't be loaded" in refused(tmp_path, "audit", source)


def test_a_head_is_never_lost_or_wrong_in_silence(tmp_path):
    """Without `architectures`, the folder is taken for a backbone."""
    untied = saved(small_decoder("qwen2", tie_word_embeddings=False), tmp_path / "untied", architectures=None)
    assert "lm_head.weight" in command("rescale", untied, "-o", tmp_path / "lost", status=1).stderr

    model = qwen2()
    report = command("rescale", saved(model, tmp_path, architectures=None), "-o", tmp_path / "backbone").stdout
    assert "can't serve as a head" in report
    _, loading = type(model).from_pretrained(tmp_path / "backbone", output_loading_info=True)
    assert set(loading["missing_keys"]) == {"lm_head.weight"}


def test_a_head_of_its_own_needs_no_advice(tmp_path):
    """Flan-T5's config says that the head is tied, and its checkpoint has another."""
    model = qwen2()
    model.config.tie_word_embeddings, model.lm_head.weight = False, torch.nn.Parameter(model.lm_head.weight.flip(0))
    report = command("rescale", saved(model, tmp_path, tie_word_embeddings=True), "-o", tmp_path / "out").stdout
    assert "The embedding is scaled" in report
    assert "serve as a head" not in report


def test_a_prompt_that_is_cut_is_reported(tmp_path):
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(with_tokenizer(tmp_path))
    assert text_samples(tokenizer, ["one two three"], 9, 3, True).description == "your prompts"
    assert text_samples(tokenizer, ["one two three"], 9, 2, True).description == "the first 2 tokens of your prompts"
