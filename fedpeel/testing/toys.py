"""Data and a model that are small enough for tests."""

import torch
from torch import Tensor, nn

from fedpeel.models.convolutional import convnet


def pictures(count: int = 240, seed: int = 0) -> list[tuple[Tensor, int, str]]:
    """Four classes of 8×8 patterns, in three domains of different contrast and brightness."""
    patterns = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(99))
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    styles = {"east": (1, 0), "north": (0.8, 0.2), "west": (1.2, -0.2)}
    samples = []
    for row in range(count):
        domain = list(styles)[row % 3]
        scale, shift = styles[domain]
        samples.append((scale * (0.8 * patterns[row % 4] + noise[row]) + shift, row % 4, domain))
    return samples


def numbers() -> list[tuple[Tensor, float, str]]:
    """The same pictures, each with a quantity that follows from its pattern."""
    return [(picture, 100 + 10.0 * label, domain) for picture, label, domain in pictures()]


def labels() -> list[tuple[Tensor, list[int], str]]:
    """With the two bits of the pattern's number."""
    return [(picture, [*divmod(label, 2)], domain) for picture, label, domain in pictures()]


def masks() -> list[tuple[Tensor, Tensor, str]]:
    """With the pixels that are bright in the first channel."""
    return [(picture, (picture[0] > 0.3).long(), domain) for picture, _, domain in pictures()]


def network(num_classes: int, input_shape: tuple[int, ...], tied: bool = False) -> nn.Module:
    """With BatchNorm and dropout, the two things that make runs hard to repeat."""
    model = convnet(num_classes, input_shape, widths=(6, 6, 8, 16, 12))
    model.relu4 = nn.Sequential(nn.ReLU(), nn.Dropout(0.1))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 0.5  # to settle within a few steps
    if tied:
        model.relu5 = tied_to(model.get_submodule("head"))
    return model


def tied_to(head: nn.Module) -> nn.Module:
    """Layers to put before it. They share its weight, as a language model's embedding does."""
    classes, width = head.get_parameter("weight").shape
    twin = nn.Linear(width, classes)
    twin.weight = head.get_parameter("weight")
    return nn.Sequential(nn.ReLU(), twin, nn.Linear(classes, width))
