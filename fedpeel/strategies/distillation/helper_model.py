from collections.abc import Hashable

from torch import nn

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy


class HelperModelStrategy(Strategy):
    """The base of methods in which each client keeps its model and only a helper travels.

    The helper is the smallest member of the model family.
    """

    shared = "helper"
    needs = frozenset({"labels", "classes"})

    @classmethod
    def accepts_families(cls) -> bool:
        return True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        own = {} if variant is None else {"model": make()}
        return own | {"helper": make.smallest()}
