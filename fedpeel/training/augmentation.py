"""Random changes to whole batches on their device, with different parameters for each image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import code
from fedpeel.tasks.batch import Batch

_MAX_DEGREES = 15


def augmented(batch: Batch, kinds: tuple[str, ...], classes: int = 0) -> Batch:
    """With `classes`, the labels are masks of so many, and change along with their images."""
    inputs, labels = batch.inputs, batch.labels
    for kind in kinds:
        if kind not in CHANGES and classes:
            inputs, labels = code.load(kind)(inputs, labels)
        elif kind not in CHANGES:
            inputs = code.load(kind)(inputs)
        elif classes:
            maps = labels[:, None] == torch.arange(classes, device=labels.device)[:, None, None]
            both = CHANGES[kind](torch.cat([inputs, maps.to(inputs.dtype)], 1))
            inputs, labels = both[:, :-classes], both[:, -classes:].argmax(1)
        else:
            inputs = CHANGES[kind](inputs)
    if kinds and inputs.shape == batch.inputs.shape:
        inputs = torch.empty_like(batch.inputs).copy_(inputs)  # in the memory layout that came
    return batch._replace(inputs=inputs, labels=labels)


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


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "flip": flip,
    "crop": crop,
    "rotate": rotate,
}
