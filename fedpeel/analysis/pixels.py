"""Pixels as the samples of the analysis, for models that give each pixel a class."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PIXELS_PER_IMAGE = 8


def sampled(masks: NDArray[Any], count: int) -> tuple[Tensor, Tensor]:
    """Draw a few pixels from each mask, and return their positions and their classes.

    The positions are images × pixels × axes, as shares of each side. The classes are one flat
    vector. An image's classes are drawn in turn, or nearly every pixel would be background.
    Values from `count` on mark ignored pixels.
    """
    rng, places = np.random.default_rng(0), []
    for mask in masks:
        present = np.unique(mask)
        present = present[present < count] if present[0] < count else present
        turns = np.resize(rng.permutation(present), _PIXELS_PER_IMAGE)
        members = {label: np.flatnonzero(mask == label) for label in set(turns)}
        places.append([rng.choice(members[label]) for label in turns])
    classes = np.take_along_axis(masks.reshape(len(masks), -1), np.array(places), 1)
    classes = np.where(classes < count, classes, 0)  # an image may be ignored as a whole
    centres = (np.stack(np.unravel_index(places, masks.shape[1:]), -1) + 0.5) / masks.shape[1:]
    return torch.from_numpy(centres).float(), torch.from_numpy(classes.ravel()).long()


def features_at(maps: Tensor, places: Tensor) -> Tensor:
    """Return a pixels × channels matrix of the features at `places`, in maps of any resolution."""
    cells = (places * torch.tensor(maps.shape[2:])).long().to(maps.device)
    images = torch.arange(len(maps), device=maps.device)[:, None]
    return maps.movedim(1, -1)[(images, *cells.unbind(-1))].flatten(0, 1)
