from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from fedpeel.strategies.rules.mean import Mean
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors


class Yogi(Mean):
    """Take a Yogi step along Δ, the clients' mean minus the global model.

    The step is m ← β₁m + (1 − β₁)Δ, v ← v − (1 − β₂)Δ² sign(v − Δ²), g ← g + η m / (√v + τ). The
    defaults are Flower's. Buffers are set to the mean itself, since the step could make a variance
    negative.
    """

    eta: PositiveFloat = 0.01
    """η: the server's learning rate."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """β₁: the decay of the first moment m."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """β₂: the decay of the second moment v."""
    tau: PositiveFloat = 0.001
    """τ: added to the step's divisor. A lower value makes the step more adaptive."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        new = super().combine(server, current, updates)
        moments = server.state.setdefault("rule", {})
        buffers = {name for each in server.modules.values() for name, _ in each.named_buffers()}
        for name in new.keys() - buffers:
            change = new[name] - current[name]
            own = moments.setdefault(name, {key: torch.zeros_like(change) for key in "mv"})
            own["m"] = self.beta1 * own["m"] + (1 - self.beta1) * change
            own["v"] -= (1 - self.beta2) * change.square() * (own["v"] - change.square()).sign()
            new[name] = current[name] + self.eta * own["m"] / (own["v"].sqrt() + self.tau)
        return new
