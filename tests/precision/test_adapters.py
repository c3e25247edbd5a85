"""LoRA adapters on a rescaled model are right, or refused."""

import pytest
import torch

from tests.precision.models import (
    assert_same,
    enlarge,
    language_model,
    lora,
    require,
    run,
    token_ids,
    with_original,
)


def test_an_adapter_on_unscaled_layers_is_right(llama):
    ids = token_ids()
    adapted = [lora(model, ["q_proj", "v_proj"]) for model in llama]
    assert_same(*(run(model, ids) for model in adapted))
    assert_same(*(run(model.merge_and_unload(), ids) for model in adapted))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_adapter_on_scaled_layers_is_refused(llama, merge, dtype):
    model, ids = llama[0].to(dtype), token_ids()
    model(input_ids=ids)
    adapted = lora(model, ["o_proj"])
    with pytest.raises(ValueError, match="adapter"):
        (adapted.merge_and_unload() if merge else adapted)(input_ids=ids)


def test_an_adapter_that_is_switched_off_and_on(llama):
    adapted, ids = lora(llama[0], ["o_proj"]), token_ids()
    for _ in range(2):
        with adapted.disable_adapter():
            assert_same(run(adapted, ids), run(llama[1], ids))
        with pytest.raises(ValueError, match="adapter"):
            run(adapted, ids)


def test_an_adapter_that_starts_at_zero_is_refused_once_it_is_not(llama):
    adapted, ids = lora(llama[0], ["o_proj"]), token_ids()
    state = {name: tensor.clone() for name, tensor in adapted.state_dict().items() if "lora_B" in name}
    assert_same(run(enlarge(adapted, {"lora_B": 0}), ids), run(llama[1], ids))
    adapted.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match="adapter"):
        run(adapted, ids)


def test_an_adapter_that_is_rescaled_with_the_model(tmp_path):
    transformers, ids = require("transformers"), token_ids()
    model, original, _ = with_original(lora(language_model(), ["o_proj", "down_proj"]), {"input_ids": ids})
    assert_same(run(model, ids), run(original, ids))
    with pytest.raises(ValueError, match="merge an adapter first"):
        model.save_pretrained(tmp_path)
    model, expected = model.merge_and_unload(), run(original.merge_and_unload(), ids)
    assert_same(run(model, ids), expected)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), ids), expected)
