from collections.abc import Hashable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.strategies.distillation.fused import Fused, beheaded
from fedpeel.strategies.distillation.helper_model import HelperModelStrategy
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class PFedAFM(HelperModelStrategy):
    """Mix a client's own features with those of a small shared extractor (Yi et al., 2024).

    The head reads α ⊙ own + (1 − α) ⊙ small, where α starts at 1 and stays in [0, 1]. In each round
    a client first trains its own extractor, the head and α. It then trains only the small
    extractor, under the same head.
    """

    alpha_lr: NonNegativeFloat = 0.01
    """The learning rate of α, which is trained by plain gradient descent."""

    needs = frozenset({"labels", "trainable-extractor"})
    uploads = "a small extractor"

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        small, unused = beheaded(make.smallest(), make.example())
        if variant is None:
            return {"helper": small}
        own, head = beheaded(make(), make.example(), unused.in_features)
        model = Fused(own, small, _Mixture(head.in_features), head)
        return {"model": model, "helper": small, "small-only": nn.Sequential(small, head)}

    def train(self, client: Client) -> Tree:
        client.fit(only=("own", "mix", "head"))
        client.fit(["small-only"], only=("extractor",))
        return {"weights": self.weights(client.modules)}

    def gradients(self, step: Step) -> None:
        alpha = step.client.model.get_parameter("mix.alpha")
        if alpha.grad is not None:
            alpha.sub_(self.alpha_lr * alpha.grad).clamp_(0, 1)
            alpha.grad = None  # so that the optimiser does not take a second step


class _Mixture(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(size))

    def forward(self, own: Tensor, small: Tensor) -> Tensor:
        return self.alpha * own + (1 - self.alpha) * small
