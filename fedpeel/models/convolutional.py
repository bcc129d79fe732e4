"""The built-in networks for images."""

from collections import OrderedDict

from pydantic import PositiveInt
from torch import nn

from fedpeel.errors import InputError

Shape = tuple[int, ...]
Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]


def convnet(
    num_classes: int, input_shape: Shape, widths: Widths = (64, 64, 128, 2048, 512)
) -> nn.Module:
    """The layer-peeled paper's ConvNet: 3 convolutions and 3 linear layers, with BatchNorm."""
    width, rows, columns = _image_shape(input_shape, smallest=4)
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
    """`convnet` at widths 16/16/32/256/64. The default for images."""
    return convnet(num_classes, input_shape, widths=(16, 16, 32, 256, 64))


def cnn(num_classes: int, input_shape: Shape) -> nn.Module:
    """The 4-layer CNN of the FedAvg paper, without normalisation layers."""
    channels, *sides = _image_shape(input_shape, smallest=16)
    rows, columns = (((side - 4) // 2 - 4) // 2 for side in sides)
    layers = OrderedDict(
        conv1=nn.Conv2d(channels, 32, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(32, 64, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(inplace=True),
        flatten=nn.Flatten(),
        fc1=nn.Linear(64 * rows * columns, 512),
        relu3=nn.ReLU(inplace=True),
        head=nn.Linear(512, num_classes),
    )
    return nn.Sequential(layers)


def resnet18(num_classes: int, input_shape: Shape, small_stem: bool = False) -> nn.Module:
    """torchvision's ResNet-18. `small-stem` gives it the CIFAR stem: 3×3, stride 1, no pooling."""
    import torchvision

    channels, _, _ = _image_shape(input_shape, smallest=1)
    network: nn.Module = torchvision.models.resnet18(num_classes=num_classes)
    if small_stem or channels != 3:
        size, stride = (3, 1) if small_stem else (7, 2)
        stem = nn.Conv2d(channels, 64, size, stride, padding=size // 2, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        network.conv1 = stem
    if small_stem:
        network.maxpool = nn.Identity()
    return network


def _image_shape(shape: Shape, smallest: int) -> Shape:
    if len(shape) != 3:
        raise InputError(
            f"This model takes images (channels, height, width), but a sample has shape {shape}. "
            "Use model=mlp, or your own."
        )
    if min(shape[1:]) < smallest:
        raise InputError(f"This model needs images of {smallest} pixels or more: raise data.size.")
    return shape
