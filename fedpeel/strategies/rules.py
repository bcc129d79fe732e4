"""How the server combines the clients' shared tensors."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fedpeel.settings import Catalogue, Component
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors


class Rule(Component):
    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        """The new shared tensors, from each update's `payload["weights"]`.

        They may have any dtype: the caller restores the model's own.
        """
        raise NotImplementedError


class RunningMean:
    """A weighted mean that holds one set of tensors, however many are added.

    It moves towards each new set instead of summing, so tensors that all agree come out exact.
    """

    def __init__(self) -> None:
        self.mean: Tensors = {}
        self._weight = 0.0

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        self._weight += weight
        for name, tensor in tensors.items():
            narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
            value = tensor.float() if narrow else tensor.double()
            if name not in self.mean:
                self.mean[name] = value.clone()
            elif weight:
                self.mean[name].lerp_(value, weight / self._weight)


class Mean(Rule):
    """The mean of parameters and buffers, weighted by the clients' training samples."""

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        average = RunningMean()
        for update in updates:
            average.add(update.payload["weights"], update.who.samples)
        return average.mean


RULES: Catalogue[Rule] = Catalogue("rule", Rule, {"mean": Mean})
