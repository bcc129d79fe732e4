"""Finds held-out samples that training has, in effect, already seen."""

from collections.abc import Mapping

import numpy as np

from fedpeel.data.dataset import Dataset
from fedpeel.data.source import Share
from fedpeel.text import counted

_PAIRS = (("train", "validation"), ("train", "test"), ("train", "unseen"), ("validation", "test"))


def leaks(dataset: Dataset, shares: Mapping[str, Share]) -> list[str]:
    """Return a note for each pair of splits that share samples or groups, over all clients."""
    notes = []
    for pair in _PAIRS:
        seen, held_out = (np.concatenate([share[at] for share in shares.values()]) for at in pair)
        for column, relation in (
            (dataset.hashes, "identical to"),
            (dataset.groups, "grouped with"),
        ):
            leaked = np.sort(held_out[np.isin(column[held_out], column[seen])])
            if len(leaked):
                twin = seen[column[seen] == column[leaked[0]]][0]
                notes.append(
                    f"Scores may be too high: {counted(len(leaked), f'{pair[1]} sample')} "
                    f"{relation} a {pair[0]} sample "
                    f"(such as {dataset.ids[leaked[0]]} and {dataset.ids[twin]})."
                )
    return notes
