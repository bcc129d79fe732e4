"""The built-in networks for vectors."""

import math
from collections import OrderedDict

import torch
from pydantic import PositiveInt
from torch import Tensor, nn


def linear(num_classes: int, input_shape: tuple[int, ...]) -> nn.Module:
    """One linear layer on the flattened input. The default for `newton` and `ridge`."""
    return with_dense_layers(OrderedDict(), math.prod(input_shape), (), num_classes)


def skip_mlp(
    num_classes: int, input_shape: tuple[int, ...], widths: tuple[PositiveInt, ...] = (128, 64)
) -> nn.Module:
    """An MLP whose head also reads the input, so a linear model is a special case of it."""
    return SkipMLP(num_classes, input_shape, widths)


class SkipMLP(nn.Module):
    """A head on the input, followed by an MLP's last hidden layer."""

    def __init__(self, outputs: int, input_shape: tuple[int, ...], widths: tuple[int, ...]) -> None:
        super().__init__()
        self.inputs = math.prod(input_shape)
        self.hidden = with_dense_layers(OrderedDict(), self.inputs, widths, 1)[:-1]
        self.head = nn.Linear(self.inputs + (self.inputs, *widths)[-1], outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.head(torch.cat([inputs.flatten(1), self.hidden(inputs)], 1))
        return outputs


def mlp(
    num_classes: int, input_shape: tuple[int, ...], widths: tuple[PositiveInt, ...] = (128, 64)
) -> nn.Module:
    """Linear layers with ReLU on the flattened input. The default for anything but images."""
    return with_dense_layers(OrderedDict(), math.prod(input_shape), widths, num_classes)


def with_dense_layers(
    layers: OrderedDict[str, nn.Module], width: int, widths: tuple[int, ...], num_classes: int
) -> nn.Sequential:
    """Append hidden layers of `widths` and a head to `layers`, which give `width` values."""
    earlier = sum(isinstance(layer, nn.ReLU) for layer in layers.values())
    layers["flatten"] = nn.Flatten()
    for number, wider in enumerate(widths, start=1):
        layers[f"fc{number}"] = nn.Linear(width, wider)
        layers[f"relu{earlier + number}"] = nn.ReLU(inplace=True)
        width = wider
    layers["head"] = nn.Linear(width, num_classes)
    return nn.Sequential(layers)
