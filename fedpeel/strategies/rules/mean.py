import math
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedpeel.precision import as_float64
from fedpeel.strategies.rules.base import Rule
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors, Tree

Weighting = Literal["samples", "uniform", "loss", "reported"]


class RunningMean:
    """A weighted mean that holds one set of tensors, however many are added.

    It moves towards each new set instead of summing, so tensors that all agree come out exact.
    """

    def __init__(self) -> None:
        self._held: Tensors = {}
        self._owed: dict[str, float] = {}
        """Factors that have yet to be applied, since each would cost a pass over its tensor."""
        self._log_total = -math.inf

    @property
    def mean(self) -> Tensors:
        for name in list(self._owed):
            self._settled(name)
        return self._held

    def add(
        self,
        tensors: Mapping[str, Tensor],
        log_weight: float = 0.0,
        scales: Mapping[str, float] | None = None,
    ) -> None:
        """Each tensor times its scale. A weight is a logarithm, so exp(−loss) cannot underflow."""
        self._log_total = float(np.logaddexp(self._log_total, log_weight))
        share = math.exp(log_weight - self._log_total)
        # A GPU moves all tensors of one dtype with one kernel.
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for name, tensor in tensors.items():
            value, scale = _as_float(tensor), (scales or {}).get(name, 1)
            if name not in self._held:
                self._held[name] = value * scale
            elif scale == 1:
                held, values = groups.setdefault((value.device, value.dtype), ([], []))
                held.append(self._settled(name))
                values.append(value)
            else:
                self._owed[name] = self._owed.get(name, 1) * (1 - share)
                own = self._settled(name) if self._owed[name] < 1e-6 else self._held[name]
                own.add_(value, alpha=share * scale / self._owed.get(name, 1))
        for held, values in groups.values():
            torch._foreach_lerp_(held, values, share)

    def _settled(self, name: str) -> Tensor:
        held = self._held[name]
        return held.mul_(self._owed.pop(name)) if name in self._owed else held


class EntryMean:
    """A running mean in which each client has a say in some entries. The others stay `current`."""

    def __init__(self, current: Tensors) -> None:
        self.mean = {name: _as_float(tensor).clone() for name, tensor in current.items()}
        self._totals = {name: torch.zeros(t.shape).double() for name, t in current.items()}

    def add(self, tensors: Tensors, entries: Tensors, weight: float) -> None:
        for name, mean in self.mean.items():
            say = weight * entries[name].double()
            share = say / self._totals[name].add_(say).clamp(min=1e-300)
            mean.lerp_(_as_float(tensors[name]), share.to(mean.dtype))


def _as_float(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.float() if narrow else as_float64(tensor)


class Mean(Rule):
    """The weighted mean of parameters and buffers."""

    weighting: Weighting = "samples"
    """By training samples, equally, by softmax(−loss), or by the `weight` in each update."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        average = RunningMean()
        for update in updates:
            average.add(update.payload["weights"], self.log_weight(update))
        return average.mean

    def in_round(self, round: int) -> "Mean":
        """The rule that acts in that round."""
        return self

    def terms(self, current: Tensors, weights: Tensors) -> Tree:
        """What it takes the mean of, as a client can compute it for a secure sum."""
        return {"weights": weights}

    def log_weight(self, update: Update) -> float:
        if update.summed:
            return 0.0
        if self.weighting == "reported":
            if "weight" not in update.payload:
                raise ValueError("this method reports no weight: change strategy.rule.weighting")
            return math.log(max(float(update.payload["weight"]), 1e-300))
        if self.weighting != "loss":
            return math.log(update.who.samples) if self.weighting == "samples" else 0.0
        if update.task_loss is None:
            raise ValueError(f"weighting by loss needs one, and {update.who.name} reported none")
        return -update.task_loss
