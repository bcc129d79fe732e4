"""Which tensors in a strategy's modules come from the model, and which are frozen or tied."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from fedpeel.models.parts import is_frozen_norm, ties
from fedpeel.trees import Tensors, Tree


@dataclass(frozen=True)
class Origins:
    """Facts about a module's tensors, by name because a move to a device may copy the tensors."""

    frozen: frozenset[str] = frozenset()
    """The module's names for the tensors that the model itself or `freeze` has frozen."""
    aliases: frozenset[str] = frozenset()
    """The module's names for tied tensors, except for each tensor's first name."""
    kept: frozenset[str] = frozenset()
    """The original network's names for those of its tensors that the module still holds."""

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Return what `OriginTracker.mark` recorded on the module, or empty sets."""
        found: Self = vars(module).get("fedpeel_origins", cls())
        return found


class OriginTracker:
    """Remembers each network that it is called with, and marks the modules built from those."""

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
            frozen=frozenset(
                name
                for name, tensor in held.items()
                if id(tensor) in self._frozen and not tensor.requires_grad
            ),
            aliases=frozenset(name for names in ties(module) for name in names[1:]),
            kept=frozenset(name for name, tensor in self._given if id(tensor) in ids),
        )


def frozen_tensors(network: nn.Module) -> Tensors:
    """Return the parameters that take no gradient, and the buffers that are constant.

    Those are the statistics of frozen normalisation, and attention masks that hold infinity.
    """
    frozen = {id(each) for each in network.parameters() if not each.requires_grad}
    frozen |= {id(each) for each in network.buffers() if _is_mask(each)}
    frozen |= {id(t) for norm in filter(is_frozen_norm, network.modules()) for t in norm.buffers()}
    return {name: t for name, t in network.state_dict(keep_vars=True).items() if id(t) in frozen}


def _is_mask(buffer: Tensor) -> bool:
    return buffer.ndim > 1 and not buffer.is_sparse and bool(buffer.isinf().any())


def without(frozen: Collection[str], payload: Tree) -> tuple[Tree, list[str]]:
    """Return the payload without the `frozen` names in its `weights`, and the names it dropped."""
    weights = payload.get("weights")
    if not frozen or not isinstance(weights, Mapping):
        return payload, []
    rest = {name: weights[name] for name in weights if name not in frozen}
    return payload | {"weights": rest}, [name for name in weights if name in frozen]
