"""What a strategy's modules hold of the networks that it was given, and what is frozen or tied."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from fedpeel.models.parts import is_frozen_norm, ties
from fedpeel.trees import Tensors, Tree


@dataclass(frozen=True)
class Origins:
    """By name, since a move to another device may make new tensors."""

    frozen: frozenset[str] = frozenset()
    """The module's names for what the model or `freeze` has frozen."""
    aliases: frozenset[str] = frozenset()
    """Its names for a tied tensor, but for the first."""
    kept: frozenset[str] = frozenset()
    """The network's own names for those of its tensors that the module holds."""

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        found: Self = vars(module).get("fedpeel_origins", cls())
        return found


class OriginTracker:
    """Is shown each new network, and then marks the modules that were built from them."""

    def __init__(self) -> None:
        self._given: list[tuple[str, Tensor]] = []
        self._frozen: set[int] = set()

    def __call__(self, network: nn.Module) -> None:
        self._given += network.state_dict(keep_vars=True).items()
        self._frozen.update(map(id, frozen_tensors(network).values()))

    def mark(self, module: nn.Module) -> None:
        held = module.state_dict(keep_vars=True)
        ids = set(map(id, held.values()))
        vars(module)["fedpeel_origins"] = Origins(
            frozenset(
                name for name, t in held.items() if id(t) in self._frozen and not t.requires_grad
            ),
            frozenset(name for names in ties(module) for name in names[1:]),
            frozenset(name for name, tensor in self._given if id(tensor) in ids),
        )


def frozen_tensors(network: nn.Module) -> Tensors:
    """Parameters that take no gradient, and the statistics of such normalisation layers."""
    frozen = {id(each) for each in network.parameters() if not each.requires_grad}
    frozen |= {id(t) for norm in filter(is_frozen_norm, network.modules()) for t in norm.buffers()}
    return {name: t for name, t in network.state_dict(keep_vars=True).items() if id(t) in frozen}


def without(frozen: Collection[str], payload: Tree) -> tuple[Tree, list[str]]:
    """A payload without these `weights`, and the names that it had."""
    weights = payload.get("weights")
    if not frozen or not isinstance(weights, Mapping):
        return payload, []
    rest = {name: weights[name] for name in weights if name not in frozen}
    return payload | {"weights": rest}, [name for name in weights if name in frozen]
