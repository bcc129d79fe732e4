"""Which sums may leave together, so that no difference between them is about a few patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Members = NDArray[np.bool_]
"""For each row of a split, whether a sum includes it."""


def harmless(
    sent: Sequence[Members], wanted: Sequence[Members], patients: NDArray[Any], least: int
) -> list[bool]:
    """Return for each wanted sum whether it may leave, beside those `sent` and the earlier ones."""
    leaving, allowed = list(sent), []
    for members in wanted:
        allowed.append(bool(members.any()) and _hides_all([*leaving, members], patients, least))
        if allowed[-1]:
            leaving.append(members)
    return allowed


def _hides_all(sums: Sequence[Members], patients: NDArray[Any], least: int) -> bool:
    """Return whether every linear combination of the sums is 0, or covers `least` patients.

    Rows that are in the same sums form a cell. If leaving out the small cells does not lower the
    rank, then no combination cancels in all the large cells and keeps a small one.
    """
    cells, places = np.unique(np.transpose(sums), axis=0, return_inverse=True)
    sizes = np.bincount(np.unique([places.ravel(), patients], axis=1)[0])
    large = cells * (sizes >= least)[:, None]
    return bool(
        np.linalg.matrix_rank(large.astype(float)) == np.linalg.matrix_rank(cells.astype(float))
    )
