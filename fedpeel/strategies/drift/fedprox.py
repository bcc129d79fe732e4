from pydantic import NonNegativeFloat
from torch import Tensor

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.penalties import squared_distance
from fedpeel.training.client import Step


class FedProx(Strategy):
    """Keep local training near the received model (Li et al., 2020).

    The loss gains μ/2 · ‖w − g‖², over the parameters that were received.
    """

    mu: NonNegativeFloat = 0.01
    """The weight of the proximal term."""

    fits_once = True
    steady_step = True

    def loss(self, step: Step) -> Tensor:
        distance = squared_distance(step.model, step.client.received["weights"])
        return super().loss(step) + self.mu / 2 * distance
