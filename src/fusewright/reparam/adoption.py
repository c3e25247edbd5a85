"""Moves torch's two styles of weight norm onto our kernel. torch's own functions can still remove them afterwards.

Pickles name `AdoptedHook` and `FusedWeightNorm`, so their names and place are fixed.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.core.internals import parameters_of
from fusewright.reparam import classes, factors, torch_styles
from fusewright.reparam.caching import current_weight
from fusewright.reparam.calls import call_that_owns
from fusewright.reparam.op import check
from fusewright.reparam.rules import Normalised, Parametrised, rules_of
from fusewright.reparam.torch_styles import our_dim


class Outcome(NamedTuple):
    name: str
    left_because: str | None  # None for a weight that was switched


def adopt(module: nn.Module) -> list[Outcome]:
    """Switch the module's own weights, not its children's. Parameter objects and `state_dict` keys stay."""
    outcomes = []
    for name, hook in torch_styles.hooks(module).items():
        if name not in rules_of(module):
            v, g = (parameters_of(module).get(name + suffix) for suffix in ("_v", "_g"))
            outcomes.append(Outcome(name, reason := _obstacle(hook, torch_styles.Hook, v, g)))
            if v is not None and reason is None:
                vars(module).pop(name, None)
                classes.add_rule(module, Normalised(name, our_dim(hook.dim, v)))
                hook.__class__ = AdoptedHook
    for name, chain in torch_styles.chains(module).items():
        if name not in rules_of(module):
            v, g = chain.original1, chain.original0
            outcomes.append(Outcome(name, reason := _obstacle(chain[0], torch_styles.Parametrisation, v, g)))
            if reason is None:
                # That hook can't be pickled, and our class does its work.
                torch_styles.drop_loading_hooks(module, partial(torch_styles.is_torchs_loading_hook, name=name))
                classes.add_rule(module, Parametrised(name, our_dim(chain[0].dim, v)))
                chain[0].__class__ = FusedWeightNorm
    return outcomes


def _obstacle(norm: Any, expected: type, v: Any, g: Any) -> str | None:
    if (kind := type(norm)) not in (expected, FusedWeightNorm):
        return f"{kind.__name__} is a subclass of torch's weight norm, and may compute something else"
    if v is None or g is None:
        return "its g or v is itself computed"
    try:
        check(v, g, our_dim(norm.dim, v))
    except (TypeError, ValueError) as error:
        return str(error)
    return None


class AdoptedHook(torch_styles.Hook):
    """Computes nothing, as the weight is now a property. `torch.nn.utils.remove_weight_norm` looks for it."""

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            module.__dict__[classes.LAST_READS] = {}
        if call := call_that_owns(module, self.name):
            call.weights.pop(self.name, None)  # torch's would overwrite what earlier hooks did
            call.changed.discard(self.name)

    def remove(self, module: nn.Module) -> None:
        rule = rules_of(module)[self.name]
        trains = any(source.requires_grad for source in rule.sources(module))
        with torch.no_grad():
            classes.drop_rule(module, self.name, nn.Parameter(rule.compute(module).clone(), trains))


class FusedWeightNorm(torch_styles.Parametrisation):  # type: ignore[misc, valid-type]
    @torch.jit.unused
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return current_weight(weight_v, weight_g, our_dim(self.dim, weight_v))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        g, v = factors.split(weight, our_dim(self.dim, weight))
        return g.reshape(()) if self.dim == -1 else g, v
