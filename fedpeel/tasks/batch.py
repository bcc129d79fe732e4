"""A batch of samples, as tasks and strategies get it."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Prepared inputs, with each sample's class index or other target, and its domain's index."""

    inputs: Tensor
    labels: Tensor
    domains: Tensor
