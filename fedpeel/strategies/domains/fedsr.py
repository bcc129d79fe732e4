from collections.abc import Hashable

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.heads import NoisyHead
from fedpeel.training.client import Step


class FedSR(Strategy):
    """Keep the representation simple, so that it carries to new domains (Nguyen et al., 2022).

    The head trains on z ~ N(features, σ²), and the loss gains α_L2R · E‖z‖² (the authors' code
    leaves the norm unsquared) and α_CMI · KL(p(z | x) ‖ r(z | y)), with r a trained Gaussian for
    each class. Ours: σ is softplus of a linear map of the features. Without CMI there is no noise.
    """

    l2r: NonNegativeFloat = 0.01
    cmi: NonNegativeFloat = 0.001

    needs = frozenset({"labels", "classes"})

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": NoisyHead.install(make()) if self.cmi else make()}

    def loss(self, step: Step) -> Tensor:
        mean, labels = step.features, step.batch.labels
        penalty = self.l2r * mean.square()
        if self.cmi:
            head = NoisyHead.of(step.model)
            sigma, log_wanted = head.sigma(mean), head.class_log_sigmas.index_select(0, labels)
            spread = sigma.square() + (mean - head.class_means.index_select(0, labels)).square()
            divergence = log_wanted - sigma.log() + spread * (-2 * log_wanted).exp() / 2 - 0.5
            penalty = penalty + self.l2r * sigma.square() + self.cmi * divergence
        return super().loss(step) + penalty.sum(1).mean()
