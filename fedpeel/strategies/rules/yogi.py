from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from fedpeel.strategies.rules.mean import Mean
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors


class Yogi(Mean):
    """A Yogi step along Δ, the mean's distance from the global model.

    m ← β₁m + (1 − β₁)Δ, v ← v − (1 − β₂)Δ² sign(v − Δ²), g ← g + η m / (√v + τ), with Flower's
    defaults. Buffers take the mean itself, since the step could push a variance below zero.
    """

    eta: PositiveFloat = 0.01
    """The server's learning rate."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    tau: PositiveFloat = 0.001
    """Lower is more adaptive."""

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
