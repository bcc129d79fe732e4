"""Keeping a client's tensors at fixed addresses, so that one graph serves every client."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fedpeel.trees import Tree, copy_all, leaves


class Pinned:
    """Tensors at fixed addresses, which can stand in for any trees of the same layout."""

    def __init__(self, trees: list[Tree]) -> None:
        self._trees: list[Tree] = tree_map(torch.empty_like, trees)

    @staticmethod
    def layout(trees: list[Tree]) -> Hashable:
        """Return a key that is equal for all trees that can share one `Pinned`."""
        return tuple(
            (at, path, each.shape, each.stride(), each.dtype, each.device)
            for at, tree in enumerate(trees)
            for path, each in leaves(tree)
        )

    @contextmanager
    def holding(self, trees: list[Tree]) -> Iterator[None]:
        """Swap the trees' tensors for the fixed ones within the block, and copy the values back."""
        originals = [dict(tree) for tree in trees]
        own: list[Tensor] = tree_leaves(originals)
        fixed: list[Tensor] = tree_leaves(self._trees)
        copy_all(fixed, own)
        for tree, pinned in zip(trees, self._trees, strict=True):
            tree.update(pinned)
        try:
            yield
        finally:
            for tree, original in zip(trees, originals, strict=True):
                tree.update(original)
        copy_all(own, fixed)
