"""Inputs to measure a model on, and others to check the result on."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Feed = dict[str, Tensor]

# Pairs are padded to one batch, so masks are measured too. Outliers come with digits, punctuation and line breaks.
_MEASURED = (
    (
        "Summarize: The harbour was closed on Tuesday after a storm, and 14 ferries stayed in port until noon.",
        "Translate English to German: Where is the station?",
    ),
    ('def mean(xs):\n    return sum(xs) / len(xs)\n\nprint(f"{mean([3, 4.5]):.2f}")', "¿Qué hora es? 東京は晴れです。"),
    ("Q: A train covers 180 km in 2.5 hours. How fast is it?\nA:", "Yes."),
)
_UNSEEN = (
    (
        "Is this review positive or negative? The soup was cold, but the waiter could not have been kinder.",
        "Translate English to French: We leave tomorrow.",
    ),
    ("Name three metals, and say in one sentence why copper is used for wires.", "In 1969, the first"),
)
_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
_RANDOM_LENGTHS = 24, 11
_SPECIAL_IDS = 4  # the lowest ids are usually the start and the end of a text, where the largest values arise
_HELD_OUT = 4  # one example in this many is kept for the check
_NOISE = 0.1  # of a varied example, relative to its spread


class Samples(NamedTuple):
    measured: list[Feed]
    unseen: list[Feed]
    description: str


def find_tokenizer(folder: Path) -> Any:
    """None if the folder has none."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def text_samples(tokenizer: Any, prompts: Sequence[str], vocabulary: int, longest: int, alone: bool) -> Samples:
    """Of `input_ids` and `attention_mask`. With `alone`, prompts take the place of the built-in ones."""
    if tokenizer is None:
        if prompts:
            raise ValueError(
                "--prompt needs the model's tokenizer, and there is none beside it. Give --inputs instead."
            )
        generator = torch.Generator().manual_seed(0)
        feeds = [_padded(list(_random_rows(vocabulary, generator)), 0, longest) for _ in (*_MEASURED, *_UNSEEN)]
        return Samples(feeds[: len(_MEASURED)], feeds[len(_MEASURED) :], "random tokens, as there is no tokenizer")

    def encode(texts: Sequence[str], **options: Any) -> Feed:
        rows = tokenizer(list(texts), **options)["input_ids"]
        if not all(rows):
            raise ValueError(f"the prompt {texts[rows.index([])]!r} has no tokens")
        if max(map(max, rows)) >= vocabulary:
            raise ValueError(f"the tokenizer is not this model's: it gives ids beyond its {vocabulary:,}")
        pad = tokenizer.pad_token_id or 0
        return _padded(rows, pad if pad < vocabulary else 0, most)

    most = min(longest, tokenizer.model_max_length)
    is_cut = any(len(tokenizer(prompt)["input_ids"]) > most for prompt in prompts)
    measured = [encode([prompt]) for prompt in prompts]
    names = [f"the first {most:,} tokens of your prompts" if is_cut else "your prompts"] * bool(prompts)
    if not (prompts and alone):
        measured, names = [*measured, *map(encode, _MEASURED)], [*names, "built-in prompts"]
        if tokenizer.chat_template:
            chat = tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
            measured.append(encode([chat], add_special_tokens=False))
    return Samples(measured, [*map(encode, _UNSEEN)], " and ".join(names))


def given_samples(feeds: Sequence[Feed], can_split: bool, alone: bool) -> Samples:
    """Some examples are kept for the check, unless they are measured `alone`. A single one is varied instead."""
    counts = {len(tensor) if tensor.ndim else 1 for tensor in feeds[0].values()}
    if alone:
        return Samples(list(feeds), [], "your inputs")
    if len(feeds) > 1:
        held = max(len(feeds) // _HELD_OUT, 1)
        return Samples(list(feeds[:-held]), list(feeds[-held:]), f"{len(feeds) - held} of your {len(feeds)} examples")
    if not can_split or len(counts) > 1 or (count := min(counts)) < 2:
        return Samples(list(feeds), [_varied(feeds[0])], "your inputs, of which the check uses a variation")
    held = max(count // _HELD_OUT, 1)
    measured, unseen = ({name: x[part] for name, x in feeds[0].items()} for part in (np.s_[:-held], np.s_[-held:]))
    return Samples([measured], [unseen], f"{count - held} of your {count} examples")


def as_feed(arrays: Mapping[str, np.ndarray]) -> Feed:
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            cause = "has NaN" if array.dtype.kind == "f" else f"is of the type {array.dtype}"
            raise ValueError(f"the input {name!r} must hold numbers: it {cause}")
    return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}


def _random_rows(vocabulary: int, generator: torch.Generator) -> Iterator[list[int]]:
    for length in _RANDOM_LENGTHS:
        first, last = torch.randint(min(_SPECIAL_IDS, vocabulary), (2,), generator=generator).tolist()
        yield [first, *torch.randint(vocabulary, (length - 2,), generator=generator).tolist(), last]


def _padded(rows: Sequence[list[int]], pad: int, longest: int) -> Feed:
    ids = [torch.tensor(row[:longest]) for row in rows]
    return {
        "input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=pad),
        "attention_mask": torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }


def _varied(feed: Feed) -> Feed:
    """Numbers get noise, and tokens move by one place. Masks, lengths and the like stay."""
    generator = torch.Generator().manual_seed(0)

    def vary(name: str, x: Tensor) -> Tensor:
        if "mask" in name or x.numel() < 2:
            return x
        if x.is_floating_point():
            return x + _NOISE * x.nan_to_num(0, 0, 0).std() * torch.randn(x.shape, generator=generator, dtype=x.dtype)
        return x.roll(1, -1) if name.endswith("input_ids") or x.ndim > 2 else x

    return {name: vary(name, x) for name, x in feed.items()}
