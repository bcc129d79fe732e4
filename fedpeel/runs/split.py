"""Which client holds which sample. A run stores this, so it never depends on dealing them again."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.trees import Tree, text_as_tensor, text_of

Shares = dict[str, dict[str, NDArray[np.int64]]]
"""Row numbers, by client and by the name of a split such as `train`."""


@dataclass(frozen=True)
class Split:
    dataset: str
    """The digest of the samples whose rows these are."""
    shares: Shares

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(self.dataset.encode())
        for client, share in self.shares.items():
            for split, rows in share.items():
                digest.update(f"{client}/{split}".encode() + rows.tobytes())
        return digest.hexdigest()

    def as_tree(self) -> Tree:
        sizes = {
            client: {split: len(rows) for split, rows in share.items()}
            for client, share in self.shares.items()
        }
        rows = np.concatenate([rows for share in self.shares.values() for rows in share.values()])
        index = {"dataset": self.dataset, "sizes": sizes, "digest": self.digest}
        return {"index": text_as_tensor(json.dumps(index)), "rows": torch.from_numpy(rows)}

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        """Return the split that `as_tree` gave. Raise ValueError if the tree has changed."""
        index, rest = json.loads(text_of(tree["index"])), tree["rows"].numpy()
        shares: Shares = {}
        for client, sizes in index["sizes"].items():
            for name, size in sizes.items():
                shares.setdefault(client, {})[name], rest = rest[:size], rest[size:]
        split = cls(index["dataset"], shares)
        if split.digest != index["digest"]:
            raise ValueError("its digest differs")
        return split
