"""Random changes to whole batches on their device, with different parameters for each image."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import code
from fedpeel.data.masks import IGNORED
from fedpeel.tasks.batch import Batch

_MAX_DEGREES = 15


def augmented(batch: Batch, kinds: tuple[str, ...], classes: int = 0) -> Batch:
    """Return the batch after each of the augmentations in `kinds`, built-in or the user's.

    If `classes` is not 0, the labels are masks of that many classes, and change with their images.
    """
    inputs, labels = batch.inputs, batch.labels
    for kind in kinds:
        change: Callable[..., Any] = CHANGES.get(kind) or code.load(kind)
        if not classes:
            inputs = change(inputs)
        elif kind in CHANGES:
            inputs, labels = _with_masks(change, inputs, labels, classes)
        else:
            inputs, labels = _with_own_function(change, inputs, labels)
    if kinds and inputs.shape == batch.inputs.shape:
        inputs = torch.empty_like(batch.inputs).copy_(inputs)  # restores the batch's memory layout
    return batch._replace(inputs=inputs, labels=labels)


def _with_masks(
    change: Callable[[Tensor], Tensor], images: Tensor, masks: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """Change images and masks alike, by treating each class's map as a further channel."""
    values = torch.arange(classes + 1, device=masks.device).to(masks.dtype)
    values = torch.where(values < classes, values, IGNORED)
    maps = masks[:, None] == values[:, None, None]
    both = change(torch.cat([images, maps.to(images.dtype)], 1))
    return both[:, : -len(values)], values[both[:, -len(values) :].argmax(1)]


def _with_own_function(
    change: Callable[..., Any], images: Tensor, masks: Tensor
) -> tuple[Tensor, Tensor]:
    """Call a user's function. torchvision's transforms move only masks that are marked as such."""
    from torchvision import tv_tensors

    images, masks = change(images, tv_tensors.Mask(masks))
    return images.as_subclass(Tensor), masks.as_subclass(Tensor)


def flip(images: Tensor) -> Tensor:
    """Mirror each image left to right, with probability one half."""
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(3), images)


def crop(images: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its shorter side, and fill the gap with zeros."""
    count, _, height, width = images.shape
    margin, device = max(1, min(height, width) // 8), images.device
    top, left = torch.randint(2 * margin + 1, (2, count, 1, 1), device=device)
    padded = functional.pad(images, [margin] * 4).permute(0, 2, 3, 1)
    rows = top + torch.arange(height, device=device)[:, None]
    columns = left + torch.arange(width, device=device)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows, columns].permute(0, 3, 1, 2)


def rotate(images: Tensor) -> Tensor:
    """Rotate each image about its centre, by up to 15° in either direction."""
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
