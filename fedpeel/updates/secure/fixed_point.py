"""Tensors as multiples of 2⁻³², in 64-bit integers whose sums wrap around."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.trees import Tree, leaves, nested

Vector = NDArray[np.int64]
STEP = 2.0**-32


def encoded(tree: Tree, weights: dict[str, float], clients: int) -> Vector:
    """Return all leaves as one vector, with each branch multiplied by its weight.

    Raise FloatingPointError if a sum over so many `clients` could overflow.
    """
    limit, parts = (2**31 - 1) / clients, sorted(leaves(tree))
    vector = torch.empty(sum(tensor.numel() for _, tensor in parts), dtype=torch.int64)
    sizes = [tensor.numel() for _, tensor in parts]
    for (path, tensor), part in zip(parts, vector.split(sizes), strict=True):
        weight = weights.get(path.partition("/")[0], 1.0)
        if not tensor.numel():
            continue
        values = tensor.flatten().to(torch.float64, copy=True)
        low, high = values.aminmax()
        if not (largest := float(high.maximum(-low))) * weight <= limit:
            raise FloatingPointError(
                f"{path} holds a value beyond the ±{limit / max(weight, STEP):.2g} that a secure "
                "sum can take" + ("" if np.isfinite(largest) else " (it is not finite)")
            )
        part.copy_(values.mul_(weight / STEP).round_())
    return vector.numpy()


def shaped(vector: Vector, like: Tree) -> Tree:
    parts = sorted(leaves(like))
    pieces = torch.from_numpy(vector).split([tensor.numel() for _, tensor in parts])
    return nested((path, at.view(t.shape)) for (path, t), at in zip(parts, pieces, strict=True))


def in_a_row(tree: Tree) -> Vector:
    return torch.cat([t.flatten() for _, t in sorted(leaves(tree)) if t.numel()]).numpy()


def decoded(vector: Vector, like: Tree) -> Tree:
    """Return the vector as a float64 tree with the shapes of `like`."""
    return nested((path, each.double() * STEP) for path, each in leaves(shaped(vector, like)))
