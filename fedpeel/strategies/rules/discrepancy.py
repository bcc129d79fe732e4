from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from fedpeel.precision import as_float64
from fedpeel.strategies.rules.mean import Mean, RunningMean
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors


class Discrepancy(Mean):
    """Update less often the layers on which the clients differ least.

    A layer's unit discrepancy is Σ_k a_k ‖w_k − w̄‖² / its size. What is done with it is our
    reconstruction: the `hold` share of layers with the lowest keep their values, except in every
    `interval`-th round.
    """

    hold: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of layers that is held."""
    interval: PositiveInt = 2
    """Rounds between updates of all layers."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        if server.round % self.interval == 0:
            return super().combine(server, current, updates)
        layers: dict[str, list[str]] = defaultdict(list)
        for name in (name for name, tensor in current.items() if tensor.is_floating_point()):
            layers[name.rpartition(".")[0]].append(name)

        def mean_square_from_current(weights: Tensors) -> Tensors:
            return {
                layer: as_float64(torch.cat([(weights[n] - current[n]).flatten() for n in names]))
                .square()
                .mean()
                for layer, names in layers.items()
            }

        # The spread about the mean is that about g, less the mean's own distance from g.
        average, spread = RunningMean(), RunningMean()
        for update in updates:
            average.add(update.payload["weights"], self.log_weight(update))
            spread.add(mean_square_from_current(update.payload["weights"]), self.log_weight(update))
        moved = mean_square_from_current(average.mean)
        rising = sorted(layers, key=lambda layer: float(spread.mean[layer] - moved[layer]))
        held = set(rising[: int(self.hold * len(rising))])
        return {
            name: new for name, new in average.mean.items() if name.rpartition(".")[0] not in held
        }
