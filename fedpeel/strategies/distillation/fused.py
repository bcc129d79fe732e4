"""A model with two extractors under one head."""

import torch
from torch import Tensor, nn

from fedpeel.errors import InputError
from fedpeel.models.parts import head_inputs, linear_head, mark_head


class Fused(nn.Module):
    """The model head(mix(own(x), small(x))), where `own` and `small` are networks without heads."""

    side_branches = ("small",)

    def __init__(self, own: nn.Module, small: nn.Module, mix: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.own, self.small, self.mix, self.head = own, small, mix, head
        mark_head(self, "head")

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.head(self.mix(self.own(inputs), self.small(inputs)))
        return scores


@torch.no_grad()
def beheaded(model: nn.Module, example: Tensor, size: int = 0) -> tuple[nn.Module, nn.Linear]:
    """Remove a model's head, and return the model, which now outputs features, and the head.

    If `size` is given, the model must have that many features.
    """
    name, head = linear_head(model, "A method with two extractors")
    if size not in (0, head.in_features):
        raise InputError(
            f"The method joins the features of two models, but they have {size} and "
            f"{head.in_features}. Set model.features={max(size, head.in_features)}.",
            code="strategy.feature-sizes-differ",
        )
    model.set_submodule(name, nn.Identity())
    with head_inputs(model.eval()) as features:
        output = model(example)
    if output.shape != features[-1].shape or not output.equal(features[-1]):
        raise InputError(
            f"The method needs a model that does nothing after its head, `{name}`. "
            "Make the model return the head's output unchanged.",
            code="strategy.needs-final-head",
        )
    return model.train(), head
