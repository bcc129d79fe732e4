"""The built-in network for vectors."""

import math
from collections import OrderedDict

from pydantic import PositiveInt
from torch import nn


def mlp(
    num_classes: int, input_shape: tuple[int, ...], widths: tuple[PositiveInt, ...] = (128, 64)
) -> nn.Module:
    """Linear layers with ReLU on the flattened input. The default for anything but images."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    width = math.prod(input_shape)
    for number, wider in enumerate(widths, start=1):
        layers[f"fc{number}"] = nn.Linear(width, wider)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        width = wider
    layers["head"] = nn.Linear(width, num_classes)
    return nn.Sequential(layers)
