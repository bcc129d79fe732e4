"""The built-in network for vectors."""

import math
from collections import OrderedDict

from pydantic import PositiveInt
from torch import nn


def mlp(
    num_classes: int, input_shape: tuple[int, ...], widths: tuple[PositiveInt, ...] = (128, 64)
) -> nn.Module:
    """Linear layers with ReLU on the flattened input. The default for anything but images."""
    return with_dense_layers(OrderedDict(), math.prod(input_shape), widths, num_classes)


def with_dense_layers(
    layers: OrderedDict[str, nn.Module], width: int, widths: tuple[int, ...], num_classes: int
) -> nn.Module:
    """Append hidden layers of `widths` and a head to `layers`, which give `width` values."""
    earlier = sum(isinstance(layer, nn.ReLU) for layer in layers.values())
    layers["flatten"] = nn.Flatten()
    for number, wider in enumerate(widths, start=1):
        layers[f"fc{number}"] = nn.Linear(width, wider)
        layers[f"relu{earlier + number}"] = nn.ReLU(inplace=True)
        width = wider
    layers["head"] = nn.Linear(width, num_classes)
    return nn.Sequential(layers)
