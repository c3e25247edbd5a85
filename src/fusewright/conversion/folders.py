"""A transformers or diffusers folder. Its repair must be all in the weights and the config."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.conversion import hub
from fusewright.conversion.pages import Pages
from fusewright.conversion.samples import Feed, Samples, find_tokenizer, given_samples, text_samples
from fusewright.conversion.scoring import Outputs, Reference, thinned
from fusewright.conversion.sources import Progress, Repair, Request
from fusewright.conversion.streaming import Stream
from fusewright.precision import saving, search
from fusewright.precision.changes import Change, by_tensor, change_modules, owner
from fusewright.precision.checking import outputs_of
from fusewright.precision.graph import Graph
from fusewright.precision.ranges import Range
from fusewright.precision.replicas import Batch, Stored, replicate, stored_tensors
from fusewright.precision.search import Attempt
from fusewright.precision.solver import Solver
from fusewright.precision.tracer import STAND_IN, Tracer

_ANSWER_TOKENS = 12  # that an encoder-decoder generates, for its decoder to be measured on
_HALVES = ("encode", "decode")  # methods that users call on their own, so that what they pass must keep its scale
_WITH_IMAGES = """The model reads images too.
For text alone, add --allow-unreached. The written model may then be wrong on images.
For both, run this with two or more typical images of yours, and add --inputs inputs.npz:

import numpy, transformers
processor = transformers.AutoProcessor.from_pretrained({folder!r})
question = dict(type="text", text="What does this show?")
chats = [[dict(role="user", content=[dict(type="image", path=path), question])] for path in ("a.jpg", "b.jpg")]
inputs = processor.apply_chat_template(chats, tokenize=True, return_dict=True, processor_kwargs=dict(padding=True))
numpy.savez("inputs.npz", **inputs)"""


class Folder:
    def __init__(self, path: Path, progress: Progress, allow_unreached: bool = False) -> None:
        self.path, self._progress, self._allow_unreached = path, progress, allow_unreached
        self._unreached: list[str] = []
        self._unused: list[str] = []
        self.gives_logits = hasattr(self._model, "generate") and self._model.get_output_embeddings() is not None

    @cached_property
    def _model(self) -> Any:
        model, self._unused = hub.load(self.path)
        self._pages = Pages(model.parameters())
        model.register_forward_hook(_without_hidden_states)
        return model

    def samples(self, request: Request) -> Samples:
        model = self._model
        if request.feed:
            takes = inspect.signature(model.forward).parameters
            if unknown := [name for name in request.feed if name not in takes]:
                names = ", ".join(name for name, each in takes.items() if each.kind is not each.VAR_KEYWORD)
                raise ValueError(f"{type(model).__name__} takes no {unknown[0]!r}: its arguments are {names}")
            samples = given_samples([request.feed], True, request.alone)
        elif getattr(model, "main_input_name", None) == "input_ids":
            longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
            samples = text_samples(
                find_tokenizer(self.path),
                request.prompts,
                len(model.get_input_embeddings().weight),
                longest if longest > 0 else sys.maxsize,
                request.alone,
            )
        else:
            name = next(iter(inspect.signature(model.forward).parameters))
            raise ValueError(f"{type(model).__name__} reads no text: give --inputs FILE.npz, with examples of {name!r}")
        if getattr(model.config, "is_encoder_decoder", False) and self.gives_logits:
            self._progress("generating answers for the decoder to read")
            for feed in samples.measured if request.alone else (*samples.measured, *samples.unseen):
                if "decoder_input_ids" not in feed:
                    feed["decoder_input_ids"] = self._answer(feed)
        return samples

    def run(self, feeds: Sequence[Feed], dtype: torch.dtype, changes: Sequence[Change] = ()) -> Outputs:
        with self._replica(dtype, changes) as replica:
            return [self._running(lambda batch: thinned(outputs_of(replica, batch.copied(dtype))), f) for f in feeds]

    def trace(self, feeds: Sequence[Feed]) -> Graph:
        tracer = _StreamedTracer(self._model, self._wide_buffers, self._pages)
        for feed in feeds:
            self._running(tracer.trace, feed)
        self._unreached = [
            w.stored.name for w in tracer.weights if not w.seen and isinstance(w.stored.tensor, nn.Parameter)
        ]
        return tracer.finish()

    def repair(self, feeds: Sequence[Feed], reference: Reference, headroom: float, scratch: Path) -> Repair:
        graph, sources = self.trace(feeds), saving.eps_sources(self._model) or {}
        graph.unavailable += search.unsaved(self._model, graph)
        solver, tried = Solver(graph, torch.float16), []
        if solver.headroom([0] * len(graph.variables)) < 1:  # it will need changes, so spare the user their trials
            self._check_reached()

        def held(changes: list[Change]) -> list[Change]:
            """A setting moves only if every `eps` that it gives must move alike."""
            moves = {change.name: change.exponent for change in changes if change.kind == "eps"}
            split = {
                sources[name]
                for name in moves
                if name in sources
                for other in sources
                if sources[other] == sources[name] and moves.get(other) != moves[name]
            }
            return [c for c in changes if c.kind != "eps" or (c.name in sources and sources[c.name] not in split)]

        def attempts() -> Iterator[Attempt]:
            for solution in self._solutions(graph, solver, sources, headroom):
                exact = list(search.changes_of(graph, solution, lambda name: getattr(*owner(self._model, name))))
                if exact not in tried:
                    tried.append(exact)
                    self._progress(f"trying {len(held(exact))} changes in float16")
                    outputs = self.run(feeds, torch.float16, held(exact))
                    yield Attempt(reference.closeness(outputs), exact, solver.headroom(solution))

        found = search.until_good(attempts())
        try:
            best = search.preferred(found, graph, solver, torch.float16)
        except ValueError as error:
            if not tried or any(held(exact) == exact for exact in tried):
                raise
            raise ValueError(
                f"{error} The cause may also be an eps that has no setting in the config, and so can't be scaled in "
                "a folder. `fw.rescale` can scale it in memory."
            ) from None
        changes = held(best.changes)
        if changes:
            self._check_reached()
        return Repair(best._replace(changes=changes), self._notes(feeds, reference, best.changes, changes))

    def write(self, repair: Repair, path: Path) -> None:
        changes = repair.attempt.changes
        moved = [change.name for change in changes if change.kind == "eps"]
        sources = (moved and saving.eps_sources(self._model)) or {}
        with self._replica(torch.float16, changes) as replica:
            saving.set_config(replica, {sources[name]: getattr(*owner(replica, name)) for name in moved})
            if self._embedding_exponent(changes) and self._lends_embedding():
                replica.config.tie_word_embeddings = False  # its logits would be wrong, and now the loader warns
            hub.save(replica, self.path, path)

    def run_written(self, path: Path, feeds: Sequence[Feed]) -> Outputs:
        del self._model, self._pages  # a loader may have copied weights. It is loaded again if it is needed.
        gc.collect()
        outputs = Folder(path, self._progress).run(feeds, torch.float16)
        gc.collect()
        return outputs

    @contextlib.contextmanager
    def _replica(self, dtype: torch.dtype, changes: Sequence[Change] = ()) -> Iterator[Any]:
        """The model after the changes and a cast. The loaded one never runs, since a pass may write to a weight."""
        model, stream, grouped = self._model, Stream(self._pages), _by_weight(changes)

        def convert(stored: Stored) -> Tensor:
            own = torch.float32 if stored.name in self._wide_buffers else dtype
            return stream.stand_in(stored, grouped.get(stored.name, ()), own)

        replica = replicate(model, convert)
        change_modules(replica, [change for change in changes if change.kind == "eps"])
        with stream:
            yield replica

    @cached_property
    def _wide_buffers(self) -> set[str]:
        """Those that a loader computes in float32 for a float16 model, such as rotary frequencies."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float16)
        try:
            built = saving.built_with(self._model, {}) or nn.Module()
        finally:
            torch.set_default_dtype(default)
        return {s.name for s in stored_tensors(built) if not s.persistent and s.tensor.dtype == torch.float32}

    def _check_reached(self) -> None:
        if not self._unreached or self._allow_unreached:
            return
        advice = "Give --inputs FILE.npz that reach them, or --allow-unreached if you will never use those weights."
        takes = inspect.signature(self._model.forward).parameters
        if "input_ids" in takes and "pixel_values" in takes:
            advice = _WITH_IMAGES.format(folder=str(self.path))
        raise ValueError(
            f"the inputs never reach {self._unreached[0]} and {len(self._unreached) - 1} more weights, so the repair "
            f"could break what uses them. {advice}"
        )

    def _solutions(self, graph: Graph, solver: Solver, sources: Any, headroom: float) -> Iterator[list[int]]:
        """First the model as it is, if it fits, and then those whose every `eps` the config can carry."""
        if solver.headroom(unchanged := [0] * len(graph.variables)) >= headroom:
            yield unchanged
        ties = search.config_ties(graph, sources)
        if not solver.allows(ties):
            ties = [tie for tie in ties if len(tie.terms) > 1]  # an eps without a setting stays behind
        yield from search.solutions(solver, headroom, ties)

    def _notes(self, feeds: Sequence[Feed], reference: Reference, exact: list[Change], held: list[Change]) -> list[str]:
        gains, stayed = sum(change.kind == "gain" for change in held), len(exact) - len(held)
        causes = [f"{gains} gains of 1 + weight are rounded"] * bool(gains)
        causes += [f"{stayed} eps stay as they are, having no setting in the config"] * bool(stayed)
        notes = []
        if causes:
            self._progress("measuring what the file can't hold exactly")
            change = reference.error(self.run(feeds, torch.float32, held))
            notes.append(f"{', and '.join(causes)}. In float32 that changes the outputs by {change:.1e}.")
        if exponent := self._embedding_exponent(held):
            notes.append(
                f"The embedding is scaled by 2^{exponent}, so `inputs_embeds` from elsewhere need that factor."
            )
            head = self._model.get_output_embeddings()
            if getattr(head, "weight", None) is self._model.get_input_embeddings().weight:
                notes.append(
                    f"The head shares it, so the last hidden state, as `AutoModel` gives, is scaled by 2^{-exponent}."
                )
            elif head is None and getattr(self._model.config, "tie_word_embeddings", False):
                notes.append(
                    "So it can't serve as a head. To keep one, name its class in the source's `architectures`."
                )
        if held and self._unreached:
            notes.append(f"Never reached, so what uses them may be wrong: {_some(self._unreached)}.")
        if self._unused:
            notes.append(f"Left out, since {type(self._model).__name__} does not load them: {_some(self._unused)}.")
        return notes

    def _embedding_exponent(self, changes: Sequence[Change]) -> int:
        if getattr(self._model, "main_input_name", None) != "input_ids":
            return 0
        table = self._model.get_input_embeddings().weight
        return sum(each.exponent for each in changes if getattr(*owner(self._model, each.name)) is table)

    def _lends_embedding(self) -> bool:
        """Whether it has no head, but a class with one would take the embedding for it."""
        model = self._model
        is_tied = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        return getattr(model.config, "tie_word_embeddings", False) and not is_tied

    def _answer(self, feed: Feed) -> Tensor:
        def generate(batch: Batch) -> Tensor:
            inputs = {name: x for name, x in batch.copied(torch.float32).kwargs.items() if name != "use_cache"}
            return replica.generate(**inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False, num_beams=1)

        with self._replica(torch.float32) as replica:
            return self._running(generate, feed)

    def _running(self, function: Callable[[Batch], Any], feed: Feed) -> Any:
        """Without a cache. A model that fills its own agrees with itself, at whatever scale."""
        takes_cache = "use_cache" in inspect.signature(self._model.forward).parameters
        try:
            return function(Batch((), {**feed, **({"use_cache": False} if takes_cache else {})}))
        except Exception as error:
            shown = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in feed.items())
            raise ValueError(
                f"{type(self._model).__name__} can't run on {shown}: {error}. Give its arguments with --inputs."
            ) from error


class _StreamedTracer(Tracer):
    def __init__(self, model: nn.Module, wide: set[str], pages: Pages) -> None:
        self._stream, self._wide, self._pages = Stream(pages), wide, pages
        super().__init__(model, torch.float16, gains=True)
        for name in _HALVES:
            if callable(method := getattr(self.model, name, None)) and not isinstance(method, nn.Module):
                setattr(self.model, name, partial(self._public, name, method))

    def trace(self, batch: Batch) -> list[Tensor]:
        with self._stream:
            return super().trace(batch)

    def _is_cast(self, stored: Stored) -> bool:
        return stored.name not in self._wide

    def _copy(self, stored: Stored, narrow: bool) -> Tensor:
        return self._stream.stand_in(stored, (), STAND_IN if narrow else torch.float32)

    def _range(self, tensor: Tensor) -> Range:
        found = super()._range(tensor)
        self._pages.release(tensor)
        return found

    def _public(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.keep_scale((args, kwargs), name, "takes it from its caller")
        result = method(*args, **kwargs)
        self.keep_scale(result, name, "hands it to its caller")
        return result


def _without_hidden_states(model: nn.Module, args: Any, output: Any) -> Any:
    """Those that come unasked beside logits, such as an image's tokens, are part of the stream and take its scale."""
    if not isinstance(output, Mapping) or "logits" not in output:
        return output
    kind: Any = type(output)
    tensors = {name: each for name, each in output.items() if isinstance(each, Tensor)}
    return kind(**{name: each for name, each in tensors.items() if not name.endswith("hidden_states")})


def _by_weight(changes: Sequence[Change]) -> dict[str, list[Change]]:
    return by_tensor(changes) | {change.name: [change] for change in changes if change.kind == "gain"}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
