from collections.abc import Hashable

from torch import nn

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy


class HelperModelStrategy(Strategy):
    """Each client keeps its own model, and only a helper travels: the family's smallest member."""

    shared = "helper"
    needs = frozenset({"labels", "classes"})

    @classmethod
    def accepts_families(cls) -> bool:
        return True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        own = {} if variant is None else {"model": make()}
        return own | {"helper": make.smallest()}
