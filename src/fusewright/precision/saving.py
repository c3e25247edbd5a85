"""Checkpoints of a rescaled model: they hold the whole repair, or a plain model refuses them."""

import copy
import zlib
from collections.abc import Iterator
from dataclasses import astuple
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.core.internals import is_alias_of, non_persistent_buffers_of, tree_map_only
from fusewright.precision.alignment import whole_view
from fusewright.precision.changes import owner, scale_tensor
from fusewright.precision.checksums import Checksum
from fusewright.precision.following import follow
from fusewright.precision.gains import folded
from fusewright.precision.graph import NUMBERS, RUNTIME_FACTORS
from fusewright.precision.records import Record, record_of, recorded_changes, records
from fusewright.precision.replicas import Batch, qualified
from fusewright.precision.watching import unknown_scale

Setting = tuple[str, ...]  # the path to an attribute of a config

KEY = "rescaled_weights_need_their_fusewright_plan"

_ADMITTED = object()  # in place of the mark, from a module's hook to those inside it
_STORED = ("tensor", "gain")
_COARSEST_GAIN = torch.finfo(torch.bfloat16).eps / 2  # a folded gain may round as much as a bfloat16 weight does
_SHIP_THE_PLAN = "Ship the original checkpoint with `plan.save(...)`"


def mark_state(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Add the one key that a plain model lacks. Pickles name this hook and the next."""
    for name, seal, tensor in (record_of(module) or Record()).sealed(module):
        if not seal.holds(tensor):
            raise unknown_scale(prefix + name)
        if (entry := state.get(prefix + name)) is not None and entry is not tensor and is_alias_of(entry, tensor):
            state[prefix + name] = whole_view(tensor)
    for key in [key for key in state if key.endswith(KEY) and key.startswith(prefix)]:
        del state[key]
    if not _is_all_in_weights(module):
        # A byte to an entry comes whole through a cast of the state_dict to any type.
        mark = torch.tensor([*_digest(module), *b"".join(_vouchers(module))], device="cpu")
        state[prefix + KEY] = mark.as_subclass(_MarkOfPart) if prefix else mark


def admit_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let in this repair's weights, scale the original's, and refuse any whose scale is unknown, before any is read."""
    mark = state.pop(prefix + KEY, None)
    if mark is _ADMITTED:
        return
    words = [_digest(module)] if mark is None else [bytes(each.tolist()) for each in mark.round().byte().split(4)]
    digest, vouchers = words[0], {*words[1:]}
    if digest != _digest(module):
        raise ValueError("This state_dict is of a model with another plan. Apply that plan to the original checkpoint.")
    admitted = []
    for path, part, record in records(module):
        if path:
            state[prefix + qualified(path, KEY)] = _ADMITTED
        for name, before in record.before.items():
            key, seal = prefix + qualified(path, name), record.after.get(name)
            tensor = state.get(key)
            if not isinstance(tensor, Tensor) or tensor.shape != getattr(getattr(part, name, None), "shape", None):
                continue  # torch reports these
            if seal is None:  # a gain's weight keeps its values, but `save_pretrained` folds the factor in
                if mark is None and not before.matches(tensor):
                    raise _foreign(key)
                continue
            known = next((each for each in dict.fromkeys((seal.current, seal.planned)) if each.matches(tensor)), None)
            if not known and before.matches(tensor):
                wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
                state[key] = tensor = scale_tensor(wide, record.of("tensor", name)).to(tensor.dtype)
                known = seal.planned if seal.planned.matches(tensor) else None
            elif not known:
                known = Checksum.of(tensor)
                if _voucher(qualified(path, name), known.sums[0]) not in vouchers:
                    raise _foreign(key)
            admitted.append((seal, known or Checksum.of(tensor)))
    for seal, checksum in admitted:
        seal.expect(checksum)


def _vouchers(module: nn.Module) -> Iterator[bytes]:
    """By which a model with the same plan knows trained weights, and their casts, from edited ones."""
    for path, part, record in records(module):
        for name, seal, tensor in record.sealed(part):
            checksum = seal.current if seal.current.shape == tensor.shape else Checksum.of(tensor)
            yield from (_voucher(qualified(path, name), sums) for sums in checksum.sums)


def _voucher(name: str, sums: bytes) -> bytes:
    return zlib.crc32(sums, zlib.crc32(name.encode())).to_bytes(4)


def _foreign(key: str) -> ValueError:
    return ValueError(
        f"{key} is neither the original's nor what a rescaled model saved, so its scale is unknown. Edit, average "
        "and load checkpoints in a model that is not rescaled, and rescale that. The model is unchanged."
    )


class _MarkOfPart(Tensor):
    """The mark in the state_dict of a larger model, whose `save_pretrained` knows nothing of the repair.

    `from_pretrained` passes over a key that it does not know. So this one keeps its memory from safetensors.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("untyped_storage", "storage", "data_ptr"):
            raise ValueError(
                "Only a part of this model is rescaled, and a safetensors file would lose that part's `eps`. "
                f"{_SHIP_THE_PLAN}, or rescale the whole model."
            )
        args, kwargs = tree_map_only(cls, lambda mark: mark.as_subclass(Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def save_pretrained(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a model's own method, and puts the new `eps` in its config first. Pickles name it."""
    record = record_of(module) or Record()
    settings = _settings(module, record)
    state = kwargs.pop("state_dict", None) or module.state_dict()
    state = _with_gains_folded(module, {key: tensor for key, tensor in state.items() if not key.endswith(KEY)})
    record.settings = {path: _get(module.config, path) for path in settings} | record.settings
    set_config(module, settings)
    return type(module).save_pretrained(module, *args, state_dict=state, **kwargs)


def set_config(model: Any, settings: dict[Setting, float]) -> None:
    """Give the model a config of its own with these settings. Other models may have been built from the old one."""
    if all(_get(model.config, path) == number for path, number in settings.items()):
        return
    copies: dict[int, Any] = {}
    old = model.config
    _changed(old, settings, copies)
    for part in model.modules():
        if "config" in vars(part):
            part.config = copies.get(id(part.config), part.config)


def eps_sources(model: Any) -> dict[str, Setting] | None:
    """For each attribute of a module that is a number in the config, which one. None if no config builds the model."""
    if not hasattr(type(model), "save_pretrained") or "config" not in vars(model):
        return None
    numbers = dict(_small_numbers(model.config))
    tags = {path: number * (1 + 2.0**-30 * count) for count, (path, number) in enumerate(numbers.items(), 1)}
    sources = {tag: path for path, tag in tags.items()}
    if (built := built_with(model, tags)) is None:
        return None
    return {
        qualified(path, name): sources[number]
        for path, part in built.named_modules()
        for name, number in vars(part).items()
        if isinstance(number, float) and number in sources
    }


def _settings(module: Any, record: Record) -> dict[Setting, float]:
    """What the config must say for a stock loader to build the rescaled model."""

    def refuse(cause: str) -> ValueError:
        return ValueError(f"`save_pretrained` can't hold this repair: {cause}. {_SHIP_THE_PLAN} instead.")

    changes = recorded_changes(module)
    if name := next((name for name, change in changes if change.kind in RUNTIME_FACTORS), None):
        raise refuse(f"it multiplies by a factor at run time, at '{name}'")
    sources = eps_sources(module) or {}
    names = [name for name, change in changes if change.kind in NUMBERS]
    settings = {sources[name]: getattr(*owner(module, name)) for name in names if name in sources}
    if (built := built_with(module, settings)) is None:
        raise refuse(f"a {type(module).__name__} is not built from its config alone (merge an adapter first)")

    keys = built.state_dict().keys()
    if name := next((name for name, change in changes if change.kind in _STORED and name not in keys), None):
        raise refuse(f"it scales {name}, which a stock model does not load (merge an adapter first)")
    parts = dict(built.named_modules(remove_duplicate=False))
    for name in dict.fromkeys([*names, *(name for name, path in sources.items() if path in settings)]):
        path, _, attribute = name.rpartition(".")
        if getattr(parts.get(path), attribute, None) != (eps := getattr(*owner(module, name))):
            raise refuse(f"{name} is {eps:g}, and the config has no setting for that alone")
    if not record.given and not _keeps_its_scale(module):
        raise refuse(f"this {type(module).__name__} is a part of the rescaled model, and has scaled results")
    return settings


def _with_gains_folded(module: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, change in recorded_changes(module):
        if change.kind == "gain" and change.original is not None:
            exact = folded(state[name], change.original, change.exponent)
            rounded = exact.to(state[name].dtype)
            state[name] = rounded.to(state[name].device)
            rounding = float((rounded - exact).norm() / (exact + change.original).norm())
            if rounding > _COARSEST_GAIN:
                raise ValueError(
                    f"`save_pretrained` can't hold this repair: {change.original:g} + {name} would round by "
                    f"{rounding:.1%}. `fusewright rescale` writes such a model, and measures what that changes."
                )
    return state


def _keeps_its_scale(module: Any) -> bool:
    try:
        inputs = {name: tensor.to(module.device) for name, tensor in module.dummy_inputs.items()}
        return not any(map(any, follow(module, Batch((), inputs)).boundary))
    except Exception:  # it takes other inputs, so this can't be shown
        return False


def built_with(model: Any, settings: dict[Setting, float]) -> nn.Module | None:
    """The model, without weights, as a loader would build it from its config with these settings."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            return type(model)(_changed(model.config, settings, {}))
    except Exception:  # any class may have a `save_pretrained`
        return None


def _changed(config: Any, settings: dict[Setting, float], copies: dict[int, Any]) -> Any:
    config = copy.deepcopy(config, copies)
    for path, number in settings.items():
        setattr(_get(config, path[:-1]), path[-1], number)
    return config


def _get(config: Any, path: Setting) -> Any:
    return reduce(getattr, path, config)


def _small_numbers(config: Any, path: Setting = ()) -> Iterator[tuple[Setting, float]]:
    for name, entry in getattr(config, "__dict__", {}).items():
        if isinstance(entry, float) and entry > 0 and (entry < 1e-2 or "eps" in name):
            yield (*path, name), entry
        elif hasattr(entry, "to_dict"):
            yield from _small_numbers(entry, (*path, name))


def _is_all_in_weights(module: nn.Module) -> bool:
    """Whether a plain model with this state_dict computes the same."""
    if not (record_of(module) or Record()).given:
        return False
    return all(
        not record.untied
        and record.is_as_planned
        and all(each.kind == "tensor" and each.name not in non_persistent_buffers_of(part) for each in record.changes)
        for _, part, record in records(module)
    )


def _digest(module: nn.Module) -> bytes:
    """Of the changes."""
    changes = sorted(repr((name, astuple(change))) for name, change in recorded_changes(module))
    return zlib.crc32("".join(changes).encode()).to_bytes(4)
