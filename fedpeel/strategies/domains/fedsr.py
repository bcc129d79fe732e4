from collections.abc import Hashable

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.heads import NoisyHead
from fedpeel.training.client import Step


class FedSR(Strategy):
    """Keep the representation simple, so that it transfers to new domains (Nguyen et al., 2022).

    The head trains on z ~ N(features, σ²). A client adds α_L2R · E‖z‖² and α_CMI · KL(p(z | x) ‖
    r(z | y)) to its loss, where r is a trained Gaussian for each class.

    The authors' code does not square the norm. It is our choice that σ is the softplus of a linear
    map of the features. With `cmi=0` no noise is added.
    """

    l2r: NonNegativeFloat = 0.01
    """α_L2R: the weight of the representation's squared norm."""
    cmi: NonNegativeFloat = 0.001
    """α_CMI: the weight of the KL term, which bounds the conditional mutual information."""

    needs = frozenset({"labels", "classes"})

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": NoisyHead.install(make()) if self.cmi else make()}

    def loss(self, step: Step) -> Tensor:
        mean, labels = step.features, step.batch.labels
        penalty = self.l2r * mean.square()
        if self.cmi:
            head = NoisyHead.of(step.model)
            sigma = head.sigma(mean)
            log_wanted = head.class_log_sigmas.index_select(0, labels)
            spread = sigma.square() + (mean - head.class_means.index_select(0, labels)).square()
            divergence = log_wanted - sigma.log() + spread * (-2 * log_wanted).exp() / 2 - 0.5
            penalty = penalty + self.l2r * sigma.square() + self.cmi * divergence
        return super().loss(step) + penalty.sum(1).mean()
