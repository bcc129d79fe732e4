"""Cosines between clients' tensors and the global ones."""

import math
from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from fedpeel.trees import Tensors, numbers


class Baseline(Tensors):
    """Tensors that many others are compared with. Their own norms are computed only once."""

    def cosines(self, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """Return each tensor's cosine with the baseline's of that name, or 1 if either is zero."""
        return {name: _cosine(*products) for name, products in self._products(tensors).items()}

    def joint_cosine(self, tensors: Mapping[str, Tensor]) -> float:
        """Return one cosine with the baseline, with all the tensors joined into one vector."""
        products = self._products(dict(sorted(tensors.items())))
        return _cosine(*(sum(each[at] for each in products.values()) for at in range(3)))

    @cached_property
    def _flat(self) -> Tensors:
        return {name: tensor.float().flatten() for name, tensor in self.items()}

    @cached_property
    def _squares(self) -> dict[str, float]:
        return dict(
            zip(self, numbers([each.dot(each) for each in self._flat.values()]), strict=True)
        )

    def _products(self, tensors: Mapping[str, Tensor]) -> dict[str, tuple[float, float, float]]:
        """Return a·b, a·a and b·b for each given tensor a and the baseline's tensor b."""
        flat = {name: tensors[name].float().flatten() for name in tensors if name in self}
        dots = iter(numbers([a.dot(b) for name, a in flat.items() for b in (self._flat[name], a)]))
        return {name: (next(dots), next(dots), self._squares[name]) for name in flat}


def _cosine(product: float, first_square: float, second_square: float) -> float:
    norms = math.sqrt(first_square * second_square)
    return min(1.0, product / norms) if norms else 1.0
