"""Finds the highest rank ratio at which a model fits a budget of parameters or FLOPs."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedpeel.errors import InputError
from fedpeel.models import lowrank
from fedpeel.models.parts import Layers

Cost = Callable[[nn.Module], int]
_STEPS = 100


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def flops(model: nn.Module, sample: Tensor) -> int:
    """Return the FLOPs of a forward pass. A multiplication and an addition count as two."""
    with FlopCounterMode(display=False) as counter:
        model.eval()(sample)
    return int(counter.get_total_flops())


def highest_ratio(model: nn.Module, whole: Layers, cost: Cost, budget: float) -> float:
    """Return the highest rank ratio, in steps of 0.01, at which `cost` is within `budget`."""

    def spent(steps: int) -> int:
        ranks = lowrank.ranks(model, steps / _STEPS, whole)
        return cost(lowrank.factorise(copy.deepcopy(model), ranks, fill=False))

    if (least := spent(1)) > budget:
        raise InputError(
            f"No rank brings the model within a budget of {budget:,.0f}: the lowest rank costs "
            f"{least:,}. Raise the budget, or choose a smaller model.",
            code="strategy.budget-too-small",
        )
    fitting, too_high = 1, _STEPS + 1
    while too_high - fitting > 1:
        middle = (fitting + too_high) // 2
        if spent(middle) <= budget:
            fitting = middle
        else:
            too_high = middle
    return fitting / _STEPS
