"""Small models that overflow float16, and the checks that every repair must pass."""

import copy
import importlib

import torch
from torch import nn

import fusewright as fw
from tests.outside import missing


def require(package):
    try:
        return importlib.import_module(package)
    except ImportError:
        missing(f"{package} is not installed")


@torch.no_grad()
def enlarge(model, factors):
    """Multiply the parameters whose names contain each key."""
    for part, factor in factors.items():
        chosen = [parameter for name, parameter in model.named_parameters() if part in name]
        assert chosen, part
        for parameter in chosen:
            parameter.mul_(factor)
    return model


@torch.no_grad()
def settle(model, x):
    """Give the batch norms the statistics of `x`."""
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


@torch.no_grad()
def run(model, inputs, dtype=None):
    def cast(x):
        return x.to(dtype) if dtype and torch.is_tensor(x) and x.is_floating_point() else x

    model = copy.deepcopy(model).to(dtype) if dtype else model
    output = model(**{k: cast(x) for k, x in inputs.items()}) if isinstance(inputs, dict) else model(cast(inputs))
    return getattr(output, "logits", output)


def error(found, expected):
    return float(((found.double() - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def snapshot(model):
    """Everything that a repair could change, in a form that compares by bits."""
    tensors = {name: x.detach().flatten().view(torch.uint8).tolist() for name, x in model.named_parameters()}
    tensors |= {name: x.flatten().view(torch.uint8).tolist() for name, x in model.named_buffers()}
    settings = [
        ({k: x for k, x in vars(m).items() if isinstance(x, float | bool | None)}, "forward" in vars(m))
        for m in model.modules()
    ]
    return tensors, settings, [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]


def assert_repaired(model, measured, unseen, tolerance=1e-2, kinds=("tensor", "eps")):
    before, expected = snapshot(model), run(model, unseen)
    assert error(run(model, unseen, torch.float16), expected) > 0.1
    assert fw.audit(model, measured).overflows

    plan = fw.rescale(model, measured)
    assert {change.kind for change in plan} <= set(kinds)
    assert torch.equal(run(model, unseen), expected)
    assert error(run(model, unseen, torch.float16), expected) < tolerance
    assert not fw.audit(model, measured).overflows

    assert snapshot(plan.undo(model)) == before
    plan.apply(model)
    return plan


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def linear(inputs, outputs, factor, **options):
    return enlarge(nn.Linear(inputs, outputs, **options), {"": factor})


def mlp(norm=None):
    """Its second layer overflows."""
    return nn.Sequential(linear(8, 16, 1e3), nn.ReLU(), linear(16, 16, 1e3), norm or nn.LayerNorm(16)).eval()


def resnet(factor=2e4):
    def block():
        return Residual(nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, padding=1))

    head = [nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), block(), nn.MaxPool2d(2), block(), *head)
    return settle(enlarge(model, {".2.weight": factor}), torch.randn(16, 3, 8, 8))


def decoder():
    def half_block():
        return nn.GroupNorm(2, 8, eps=1e-6), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1)

    upsample = [nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1)]
    blocks = [Residual(*half_block(), *half_block()) for _ in range(2)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), blocks[0], *upsample, blocks[1], *half_block())
    return enlarge(model, {"1.5.weight": 3e3, "4.2.weight": 2e5, "4.5.weight": 3e5}).eval()


def small_decoder(family, **options):
    """Three layers of width 64."""
    transformers = require("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    options = {"num_key_value_heads": 2, "tie_word_embeddings": True, "pad_token_id": 0} | sizes | options
    config = transformers.AutoConfig.for_model(family, vocab_size=64, bos_token_id=1, eos_token_id=None, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def language_model(family="llama", **options):
    """With one huge channel in the residual stream."""
    model = small_decoder(family, **options)
    model.model.layers[1].mlp.up_proj.weight.data *= 1e3
    model.model.layers[1].mlp.down_proj.weight.data[5] *= 5e4
    return model


def gemma(family="gemma3_text", **options):
    """Its norms multiply by `1 + weight`. Those after attention and the feed-forward block have huge gains."""
    model = small_decoder(family, head_dim=16, **options)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(0, 0.2)
        if "post_" in name:
            parameter.data.add_(1).mul_(3e3)[5] = 4e4
    return model


def translator(family="t5"):
    """Its encoder overflows, and shares its embedding with the decoder and the head."""
    transformers = require("transformers")
    sizes = {"d_model": 32, "num_layers": 2, "d_kv": 8, "d_ff": 32, "num_heads": 4, "decoder_start_token_id": 0}
    if family == "pegasus":
        sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    enlarge(model.get_encoder(), {"wi": 30, "wo": 1e4} if family == "t5" else {"fc1": 1e3, "fc2": 1e4})
    return model


def token_ids(length=9):
    return torch.randint(2, 64, (2, length))


def with_original(model, inputs, **options):
    """The model rescaled, a copy from before, and the plan."""
    original = copy.deepcopy(model)
    plan = fw.rescale(model, inputs, **options)
    assert len(plan)
    return model, original, plan


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def lora(model, targets):
    peft = require("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
