"""Messages in Ray's object store, which hands NumPy's arrays over without a copy."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from flwr.app import Message
from numpy.typing import NDArray

from fedpeel.transport.flower import DirectMessage
from fedpeel.trees import Tree, leaves, nested

Arrays = list[tuple[str, torch.dtype, tuple[int, ...], NDArray[Any]]]
"""A tree: each tensor's path, dtype and shape, and its bytes."""
_ALIGNMENT = 64  # torch's own, on which the last bits of a BLAS result can depend


def as_arrays(tree: Tree) -> Arrays:
    return [
        (path, leaf.dtype, tuple(leaf.shape), leaf.cpu().reshape(-1).view(torch.uint8).numpy())
        for path, leaf in leaves(tree)
    ]


def as_tree(arrays: Arrays, copy: bool = False) -> Tree:
    """Return the tree. Without `copy` it may use the store's memory, and must not be changed."""

    def tensor(dtype: torch.dtype, shape: tuple[int, ...], raw: NDArray[Any]) -> torch.Tensor:
        if not len(raw):
            return torch.empty(shape, dtype=dtype)
        flat = torch.from_numpy(raw)
        if copy or flat.data_ptr() % _ALIGNMENT:
            flat = flat.clone()
        return flat.view(dtype).view(shape)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return nested((each[0], tensor(*each[1:])) for each in arrays)


def emptied(message: DirectMessage) -> tuple[Tree, Tree]:
    """Take the payload and the statistics out of a message, since pickling would copy them."""
    ours = message.ours
    message.holding(replace(ours, payload={}, statistics={}))
    return ours.payload, ours.statistics


def filled(message: DirectMessage, payload: Arrays, statistics: Arrays, *, copy: bool) -> Message:
    trees = {"payload": as_tree(payload, copy), "statistics": as_tree(statistics, True)}
    return message.holding(replace(message.ours, **trees))
