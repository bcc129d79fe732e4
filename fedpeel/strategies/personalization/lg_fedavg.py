from collections.abc import Hashable

from torch import nn

from fedpeel.models import Models
from fedpeel.models.parts import head_name, head_of
from fedpeel.strategies.base import Strategy


class LGFedAvg(Strategy):
    """Share the head, and keep a private extractor of any architecture (Liang et al., 2020).

    The paper first trains with FedAvg. To do the same, start from a FedAvg run with `init`.
    """

    shared = "head"
    needs = frozenset({"labels", "one-feature-size"})
    refuses = frozenset({"private"})
    uploads = "the head"

    @classmethod
    def accepts_families(cls) -> bool:
        return True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        model = make()
        if make.target == "mask":  # a segmentation head need not be linear
            head = model.get_submodule(head_name(model) or "")
        else:
            head = head_of(model)
        return {"head": head} if variant is None else {"model": model, "head": head}
