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
    """A weighted mean that holds only one set of tensors, however many are added.

    The mean moves towards each new set instead of summing them, so a value on which all sets agree
    comes out exactly.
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
        """Add a set of tensors, each multiplied by its entry in `scales`, if it has one.

        The weight is given as a logarithm, so that a weight of exp(−loss) cannot underflow.
        """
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
    """A running mean to which each client contributes only some entries of each tensor.

    An entry to which no client contributes keeps its value in `current`.
    """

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
    """Take the weighted mean of parameters and buffers."""

    weighting: Weighting = "samples"
    """The clients' weights: by samples, equal, by softmax(−loss), or each update's `weight`."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        average = RunningMean()
        for update in updates:
            average.add(update.payload["weights"], self.log_weight(update))
        return average.mean

    def in_round(self, round: int) -> "Mean":
        """Return the rule that applies in this round, which may be a plainer one."""
        return self

    def terms(self, current: Tensors, weights: Tensors) -> Tree:
        """Return what this rule averages, computed by one client for a secure sum."""
        return {"weights": weights}

    def log_weight(self, update: Update) -> float:
        """Return the logarithm of an update's weight in the mean, before normalisation."""
        if update.summed:
            return 0.0
        if self.weighting == "reported":
            if "weight" not in update.payload:
                raise ValueError("this method reports no weight: change strategy.rule.weighting")
            return math.log(max(float(update.payload["weight"]), 1e-300))
        if self.weighting == "loss":
            if update.task_loss is None:
                raise ValueError(
                    f"weighting by loss needs a training loss, and {update.who.name} reported none"
                )
            return -update.task_loss
        if self.weighting == "samples":
            return math.log(update.who.samples)
        return 0.0
