"""Rescaling the Flan-T5 models for float16: accuracy beside the alternatives, and what it costs.

Run `python -m benchmarks.precision`. It downloads the models, and fails where a repair is inaccurate.
"""

import copy
import statistics
import time

import torch
import transformers

import fusewright as fw
from benchmarks.harness import beside, duration, main, peak_bytes

SMALL, BASE = "google/flan-t5-small", "google/flan-t5-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEASURED = [
    "translate English to German: The house is wonderful.",
    "Answer the question: what is the capital of France?",
]
UNSEEN = [
    "translate English to French: I like to read books in the evening.",
    "Is this review positive or negative? The film was a waste of time.",
    "summarize: The council met on Monday and agreed to repair the old bridge before the winter.",
    "Why do leaves change colour in autumn?",
    "Write a sentence about a dog that learns to swim.",
    "If Tom has 3 apples and buys 4 more, how many does he have? Explain.",
]
NEW_TOKENS = 16
TEXTS = 24


def load(name, dtype=torch.float32):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM if name == SMOL else transformers.AutoModelForSeq2SeqLM
    return auto.from_pretrained(name, dtype=dtype).eval()


def answer(model, batch):
    return model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=NEW_TOKENS)


def encode(name, model, prompts):
    """The prompts, with the model's own answers as the decoder's input."""
    batch = dict(transformers.AutoTokenizer.from_pretrained(name)(prompts, return_tensors="pt", padding=True))
    return batch | {"decoder_input_ids": answer(model, batch)}


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def megabytes(count):
    return f"{count / 1e6:,.0f} MB"


@torch.no_grad()
def float16_accuracy():
    yield "model", "how", "KL divergence from float32", "same text as float32", "weights"
    for name in (SMALL, BASE):
        yield from _compare(name)


def _compare(name):
    model = load(name)
    batch = encode(name, model, UNSEEN)
    logits, text = model(**batch).logits, batch["decoder_input_ids"]
    is_answer = text[:, 1:] != model.config.pad_token_id
    expected = logits.double().log_softmax(-1)

    def score(candidate):
        found = candidate(**batch).logits.double().log_softmax(-1)
        divergence = float((expected.exp() * (expected - found)).sum(-1)[:, :-1][is_answer].mean())
        pairs = zip(answer(candidate, batch), text, strict=True)
        return divergence, sum(torch.equal(a[a != 0], b[b != 0]) for a, b in pairs), size(candidate)

    scores = {
        "`.half()`, unrepaired": score(copy.deepcopy(model).half()),
        "`.bfloat16()`": score(copy.deepcopy(model).bfloat16()),
        "transformers' float16, with `wo` kept in float32": score(load(name, torch.float16)),
    }
    fw.rescale(model, encode(name, model, MEASURED))
    assert torch.equal(model(**batch).logits, logits), "float32 logits must keep their bits"
    best = min(divergence for divergence, _, _ in scores.values())
    scores["`fw.rescale`, then `.half()`"] = ours = score(model.half())
    for how, found in scores.items():
        divergence, same, weights = found
        shown = beside(divergence, best, "{:.1e}")[0] if found is ours else f"{divergence:.1e}"
        yield name.removeprefix("google/"), how, shown, f"{same} of {len(text)}", megabytes(weights)
    assert ours[0] <= 1e-5, "the divergence must be at most 1e-5"
    assert ours[1] == len(text), "generate must give float32's text"


def _prepare(function):
    model = copy.deepcopy(load(BASE))  # a mapped checkpoint would count as new memory when it is first read
    batch = encode(BASE, model, MEASURED)
    return lambda: getattr(fw, function)(model, batch)


def rescaling_cost():
    yield "call on flan-t5-base", "time", "extra memory", "share of the model's size"
    model_size = size(load(BASE))
    for function in ("audit", "rescale"):
        call = _prepare(function)
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        del call
        extra = peak_bytes(_prepare, function)
        yield f"`fw.{function}`", duration(seconds), megabytes(extra), f"{extra / model_size:.0%}"


@torch.no_grad()
def call_check_cost():
    yield "model", "one step of `generate`", "the check adds", "share", "first call of a form"
    for name in (SMALL, SMOL):
        yield _check_cost(name)


def _rescaled(name):
    model = load(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(MEASURED[0], return_tensors="pt").input_ids
    batch = {"input_ids": ids} | ({} if name == SMOL else {"decoder_input_ids": ids})
    fw.rescale(model, batch)
    return model, batch


def _guard_switch(model):
    guards = {module: module.forward for module in model.modules() if "forward" in vars(module)}

    def set_guards(are_on):
        for module, guard in guards.items():
            vars(module).update(forward=guard) if are_on else vars(module).pop("forward", None)

    return set_guards


def _check_cost(name):
    model, batch = _rescaled(name)
    start = time.perf_counter()
    model(**batch)
    first, set_guards = time.perf_counter() - start, _guard_switch(model)

    def step_times(length):
        """One text, whose steps run with and without the guards in turn: the same weights in the same memory."""
        spans = []

        def switch(input_ids, scores):
            spans.append(time.perf_counter())
            set_guards(len(spans) % 4 != 1)
            spans.append(time.perf_counter())
            return scores

        model.generate(batch["input_ids"], min_new_tokens=length, max_new_tokens=length, logits_processor=[switch])
        steps = [stop - start for start, stop in zip(spans[1::2], spans[2::2], strict=False)]
        return list(zip(steps[::2], steps[1::2], strict=False))

    step_times(4)
    pairs = [pair for _ in range(TEXTS) for pair in step_times(42)]
    step = statistics.median(bare for bare, _ in pairs)
    added = statistics.median(checked - bare for bare, checked in pairs)
    return name.partition("/")[2], duration(step), duration(added), f"{added / step:.1%}", duration(first)


def weight_check_cost():
    yield "flan-t5-small's weights", "a call without a cache", "the check adds", "share"
    loaded, batch = _rescaled(SMALL)
    for label, model in (("as loaded", loaded), ("in shared memory", copy.deepcopy(loaded).share_memory())):
        set_guards = _guard_switch(model)

        def seconds(is_guarded, model=model, set_guards=set_guards):
            set_guards(is_guarded)
            start = time.perf_counter()
            model(**batch)
            return time.perf_counter() - start

        pairs = [(seconds(False), seconds(True)) for _ in range(100)]
        call = statistics.median(bare for bare, _ in pairs)
        added = statistics.median(checked - bare for bare, checked in pairs)
        yield label, duration(call), duration(added), f"{added / call:.1%}"


if __name__ == "__main__":
    main(float16_accuracy, rescaling_cost, call_check_cost, weight_check_cost)
