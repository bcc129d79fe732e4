from pydantic import NonNegativeFloat
from torch import Tensor

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.penalties import squared_distance
from fedpeel.training.client import Step


class FedProx(Strategy):
    """Keep local training near the received model (Li et al., 2020).

    A client adds μ/2 · ‖w − g‖² to its loss, where g is the received model. Parameters that were
    not received are left out of the norm.
    """

    mu: NonNegativeFloat = 0.01
    """μ: the weight of the proximal term."""

    fits_once = True
    steady_step = True

    def loss(self, step: Step) -> Tensor:
        distance = squared_distance(step.model, step.client.received["weights"])
        return super().loss(step) + self.mu / 2 * distance
