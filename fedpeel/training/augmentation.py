"""Random changes to whole batches on their device, with different parameters for each image."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Augmentation = Literal["flip", "crop", "rotate"]
_MAX_DEGREES = 15


def augment(images: Tensor, kinds: tuple[Augmentation, ...]) -> Tensor:
    if not kinds:
        return images
    changed = images
    for kind in kinds:
        changed = _CHANGES[kind](changed)
    return torch.empty_like(images).copy_(changed)  # in the memory layout that came


def flip(images: Tensor) -> Tensor:
    """Mirror left and right, with probability one half."""
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(3), images)


def crop(images: Tensor) -> Tensor:
    """Shift by up to an eighth of the side, as padding and cropping does. The gap holds zeros."""
    count, _, height, width = images.shape
    margin, device = max(1, min(height, width) // 8), images.device
    top, left = torch.randint(2 * margin + 1, (2, count, 1, 1), device=device)
    padded = functional.pad(images, [margin] * 4).permute(0, 2, 3, 1)
    rows = top + torch.arange(height, device=device)[:, None]
    columns = left + torch.arange(width, device=device)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows, columns].permute(0, 3, 1, 2)


def rotate(images: Tensor) -> Tensor:
    """Turn by up to 15° either way."""
    angles = (torch.rand(len(images), device=images.device) * 2 - 1) * math.radians(_MAX_DEGREES)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    aspect = images.shape[2] / images.shape[3]
    turns = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(turns, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


_CHANGES: dict[Augmentation, Callable[[Tensor], Tensor]] = {
    "flip": flip,
    "crop": crop,
    "rotate": rotate,
}
