"""The built-in networks for signals, volumes and masks."""

import math
from collections import OrderedDict
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.errors import InputError
from fedpeel.models.convolutional import Shape

Widths = tuple[PositiveInt, ...]


def convnet1d(num_classes: int, input_shape: Shape, widths: Widths = (32, 64, 64)) -> nn.Module:
    """Convolutions along time, for windows of channels × time, or channels × 1 × time."""
    if sum(side > 1 for side in input_shape[1:]) > 1:
        raise InputError(
            f"This model takes channels × time, but a sample has shape {input_shape}.",
            code="model.wrong-input",
        )
    shape = (1, *input_shape) if len(input_shape) == 1 else (input_shape[0], max(input_shape[1:]))
    return _classifier(num_classes, shape, widths, kernel=7)


def convnet3d(num_classes: int, input_shape: Shape, widths: Widths = (8, 16, 32)) -> nn.Module:
    """3-D convolutions, for volumes with or without a first axis of channels."""
    if len(input_shape) not in (3, 4):
        raise InputError(
            f"This model takes volumes, but a sample has shape {input_shape}.",
            code="model.wrong-input",
        )
    return _classifier(num_classes, (1, *input_shape)[-4:], widths, kernel=3)


def _classifier(classes: int, shape: Shape, widths: Widths, kernel: int) -> nn.Module:
    width, *sides = shape
    layers = OrderedDict[str, nn.Module](flat=nn.Flatten(), shape=nn.Unflatten(1, shape))
    for number, wider in enumerate(widths, start=1):
        layers |= _convolution(len(sides), width, wider, kernel, number)
        halved = [min(2, side) for side in sides]
        layers[f"pool{number}"] = _layer("MaxPool", len(sides))(halved)
        width, sides = wider, [side // by for side, by in zip(sides, halved, strict=True)]
    layers |= {"flatten": nn.Flatten(), "head": nn.Linear(width * math.prod(sides), classes)}
    return nn.Sequential(layers)


class UNet(nn.Module):
    def __init__(self, classes: int, channels: int, axes: int, widths: Widths) -> None:
        super().__init__()
        self._levels, self._pool = len(widths), getattr(functional, f"max_pool{axes}d")
        for level, (width, wider) in enumerate(zip((channels, *widths), widths, strict=False), 1):
            self.add_module(f"down{level}", _stage(axes, width, wider))
        for level in range(len(widths) - 1, 0, -1):
            joined = widths[level] + widths[level - 1]
            self.add_module(f"up{level}", _stage(axes, joined, widths[level - 1]))
        self.head = _layer("Conv", axes)(widths[0], classes, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        maps = [self.get_submodule("down1")(inputs)]
        for level in range(2, self._levels + 1):
            maps.append(self.get_submodule(f"down{level}")(self._pool(maps[-1], 2, ceil_mode=True)))
        features = maps.pop()
        for level, skip in reversed(list(enumerate(maps, start=1))):
            features = torch.cat([functional.interpolate(features, skip.shape[2:]), skip], 1)
            features = self.get_submodule(f"up{level}")(features)
        scores: Tensor = self.head(features)
        return scores


def unet(num_classes: int, input_shape: Shape, widths: Widths = (8, 16, 32)) -> nn.Module:
    """A small U-Net (Ronneberger et al., 2015), with BatchNorm. The default for masks."""
    if not (2 <= len(input_shape) <= 4 and widths):
        raise InputError(
            "This model needs at least one width, and samples with channels and 1 to 3 further "
            f"axes. A sample has shape {input_shape}.",
            code="model.wrong-input",
        )
    return UNet(num_classes, input_shape[0], len(input_shape) - 1, widths)


def _stage(axes: int, width: int, wider: int) -> nn.Module:
    first, second = _convolution(axes, width, wider, 3, 1), _convolution(axes, wider, wider, 3, 2)
    return nn.Sequential(OrderedDict(first | second))


def _convolution(axes: int, width: int, wider: int, kernel: int, number: int) -> dict[str, Any]:
    return {
        f"conv{number}": _layer("Conv", axes)(
            width, wider, kernel, padding=kernel // 2, bias=False
        ),
        f"bn{number}": _layer("BatchNorm", axes)(wider),
        f"relu{number}": nn.ReLU(inplace=True),
    }


def _layer(kind: str, axes: int) -> Any:
    return getattr(nn, f"{kind}{axes}d")
