"""The plain convolutional networks."""

import math
from collections import OrderedDict
from collections.abc import Callable

from pydantic import PositiveInt
from torch import nn

from fedpeel.errors import InputError
from fedpeel.models.dense import with_dense_layers

Shape = tuple[int, ...]
Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]


def convnet(
    num_classes: int, input_shape: Shape, widths: Widths = (64, 64, 128, 2048, 512)
) -> nn.Module:
    """The layer-peeled paper's ConvNet: 3 convolutions and 3 linear layers, with BatchNorm."""
    width, rows, columns = image_shape(input_shape, smallest=4)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, wider in enumerate(widths[:3], start=1):
        layers[f"conv{number}"] = nn.Conv2d(width, wider, 5, padding=2)
        layers[f"bn{number}"] = nn.BatchNorm2d(wider)
        if number < 3:
            # Pooling before the ReLU gives the same result on a quarter of the values.
            layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        width = wider
    layers["flatten"] = nn.Flatten()
    width *= (rows // 4) * (columns // 4)
    for number, wider in enumerate(widths[3:], start=1):
        layers[f"fc{number}"] = nn.Linear(width, wider)
        layers[f"bn{number + 3}"] = nn.BatchNorm1d(wider)
        layers[f"relu{number + 3}"] = nn.ReLU(inplace=True)
        width = wider
    layers["head"] = nn.Linear(width, num_classes)
    return nn.Sequential(layers)


def small_convnet(num_classes: int, input_shape: Shape) -> nn.Module:
    """`convnet` with the widths 16, 16, 32, 256 and 64. It is the default for images."""
    return convnet(num_classes, input_shape, widths=(16, 16, 32, 256, 64))


def cnn(num_classes: int, input_shape: Shape) -> nn.Module:
    """The 4-layer CNN of the FedAvg paper, without normalisation layers."""
    return _plain(num_classes, input_shape, (32, 64), (512,))


def _graded(number: int, filters: int, width: int) -> Callable[..., nn.Module]:
    def build(num_classes: int, input_shape: Shape) -> nn.Module:
        return _plain(num_classes, input_shape, (16, filters), (width, 500))

    build.__doc__ = f"The FedARA paper's CNN{number}: widths 16, {filters}, {width} and 500."
    return build


GRADED = {
    f"cnn{number}": _graded(number, *widths)
    for number, widths in enumerate([(32, 2000), (16, 2000), (32, 1000), (32, 800), (32, 500)], 1)
}


def _plain(
    num_classes: int, input_shape: Shape, filters: tuple[int, int], widths: tuple[int, ...]
) -> nn.Module:
    width, *sides = image_shape(input_shape, smallest=16)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, wider in enumerate(filters, start=1):
        layers[f"conv{number}"] = nn.Conv2d(width, wider, 5)
        layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        width = wider
    width *= math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    return with_dense_layers(layers, width, widths, num_classes)


def image_shape(shape: Shape, smallest: int) -> Shape:
    """Return the shape if it is that of an image with sides of at least `smallest`, or raise."""
    if len(shape) != 3:
        raise InputError(
            f"This model takes images (channels, height, width), but a sample has shape {shape}. "
            "Use model=mlp, or your own.",
            code="model.wrong-input",
        )
    if min(shape[1:]) < smallest:
        raise InputError(
            f"This model needs images of {smallest} pixels or more: raise data.size.",
            code="model.wrong-input",
        )
    return shape
