import math
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedpeel.strategies.rules.base import Rule
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors

Weighting = Literal["samples", "uniform", "loss"]


class RunningMean:
    """A weighted mean that holds one set of tensors, however many are added.

    It moves towards each new set instead of summing, so tensors that all agree come out exact.
    """

    def __init__(self) -> None:
        self.mean: Tensors = {}
        self._log_total = -math.inf

    def add(self, tensors: Mapping[str, Tensor], log_weight: float = 0.0) -> None:
        """Weights are logarithms, so that exp(−loss) cannot underflow."""
        self._log_total = float(np.logaddexp(self._log_total, log_weight))
        for name, tensor in tensors.items():
            narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
            value = tensor.float() if narrow else tensor.double()
            if name in self.mean:
                self.mean[name].lerp_(value, math.exp(log_weight - self._log_total))
            else:
                self.mean[name] = value.clone()


class Mean(Rule):
    """The weighted mean of parameters and buffers."""

    weighting: Weighting = "samples"
    """By training samples, equally, or by softmax(−loss)."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        average = RunningMean()
        for update in updates:
            average.add(update.payload["weights"], self.log_weight(update))
        return average.mean

    def log_weight(self, update: Update) -> float:
        if self.weighting != "loss":
            return math.log(update.who.samples) if self.weighting == "samples" else 0.0
        if update.task_loss is None:
            raise ValueError(f"weighting by loss needs one, and {update.who.name} reported none")
        return -update.task_loss
