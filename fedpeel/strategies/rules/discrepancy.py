from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedpeel.precision import as_float64
from fedpeel.strategies.rules.mean import Mean, RunningMean
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors, Tree

# The fixed-point numbers of a secure sum are too coarse for the unscaled squares of small steps.
_MAGNIFIED = 2.0**16


class Discrepancy(Mean):
    """Update less often the layers on which the clients differ least.

    A layer's unit discrepancy is Σ_k a_k ‖w_k − w̄‖², divided by the layer's size. How it is used
    is our reconstruction: the share `hold` of layers with the lowest discrepancy keep their values,
    except in every `interval`-th round.
    """

    hold: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of layers that keep their values."""
    interval: PositiveInt = 2
    """All layers are updated once in this many rounds."""

    def in_round(self, round: int) -> Mean:
        return Mean(weighting=self.weighting) if round % self.interval == 0 else self

    def terms(self, current: Tensors, weights: Tensors) -> Tree:
        squares = _mean_squares(weights, {name: current[name] for name in weights})
        return {"weights": weights, "rule": {at: each * _MAGNIFIED for at, each in squares.items()}}

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        if server.round % self.interval == 0:
            return super().combine(server, current, updates)
        # With g the current model, spread about the mean = spread about g − ‖mean − g‖².
        average, spread = RunningMean(), RunningMean()
        for update in updates:
            weights, summed = update.payload["weights"], update.payload.get("rule", {})
            squares = {layer: each / _MAGNIFIED for layer, each in summed.items()}
            average.add(weights, self.log_weight(update))
            spread.add(squares or _mean_squares(weights, current), self.log_weight(update))
        moved = _mean_squares(average.mean, current)
        rising = sorted(moved, key=lambda layer: float(spread.mean.get(layer, 0) - moved[layer]))
        held = set(rising[: int(self.hold * len(rising))])
        return {name: new for name, new in average.mean.items() if _layer_of(name) not in held}


def _mean_squares(weights: Tensors, current: Tensors) -> Tensors:
    """Return each layer's mean squared difference between `weights` and `current`."""
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name in (name for name, tensor in current.items() if tensor.is_floating_point()):
        layers[_layer_of(name)].append((weights[name] - current[name]).flatten())
    return {layer: as_float64(torch.cat(parts)).square().mean() for layer, parts in layers.items()}


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or "."
