"""Pixels as the samples of the analysis, for models that give each pixel a class."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_AN_IMAGE = 8


def sampled(masks: NDArray[Any]) -> tuple[Tensor, Tensor]:
    """Images × pixels × axes, as shares of each side, and those pixels' classes in one row.

    An image's classes take turns, or the background would be nearly all.
    """
    rng, places = np.random.default_rng(0), []
    for mask in masks:
        turns = np.resize(rng.permutation(np.unique(mask)), _AN_IMAGE)
        members = {label: np.flatnonzero(mask == label) for label in set(turns)}
        places.append([rng.choice(members[label]) for label in turns])
    classes = np.take_along_axis(masks.reshape(len(masks), -1), np.array(places), 1)
    centres = (np.stack(np.unravel_index(places, masks.shape[1:]), -1) + 0.5) / masks.shape[1:]
    return torch.from_numpy(centres).float(), torch.from_numpy(classes.ravel()).long()


def features_at(maps: Tensor, places: Tensor) -> Tensor:
    """Pixels × channels, from maps at any resolution."""
    cells = (places * torch.tensor(maps.shape[2:])).long().to(maps.device)
    images = torch.arange(len(maps), device=maps.device)[:, None]
    return maps.movedim(1, -1)[(images, *cells.unbind(-1))].flatten(0, 1)
