"""Finds the rows of a data set that a run has trained on, or has made its choices on."""

import hashlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedpeel import data
from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.trained.saved import SavedRun

_AT_ONCE = 1024


def seen_in(saved: SavedRun, dataset: data.Dataset, rows: Rows) -> NDArray[np.bool_] | None:
    """Return for each row whether the run has used it, or None if the run's data is not at hand.

    A row counts if its input equals that of a used row. Where chance could explain that, as in a
    narrow table, it also has to have the same place in its file.
    """
    if (found := _data_of(saved)) is None:
        return None
    own, shares = found
    used = np.concatenate(
        [share[at] for share in shares.values() for at in ("train", "validation")]
    )
    places = set(zip(_hashes(own, used), (own.ids[row] for row in used), strict=True))
    hashes, known = _hashes(dataset, rows), {each for each, _ in places}
    seen = np.array([each in known for each in hashes], bool)
    seen[seen] = dataset.is_distinctive(rows[seen])
    in_place = [(each, dataset.ids[row]) in places for each, row in zip(hashes, rows, strict=True)]
    return np.asarray(seen | in_place)


def _data_of(saved: SavedRun) -> tuple[data.Dataset, dict[str, data.Share]] | None:
    """Return the run's data and split, from the cache or else from its files."""
    if (split := saved.folder.split()) and (cached := data.open_cached(split.dataset)):
        return replace(cached, fitted=saved.preparation), split.shares
    with suppress(InputError):
        return saved.site.dataset, saved.site.shares
    return None


def _hashes(dataset: data.Dataset, rows: Rows) -> list[bytes]:
    parts = (dataset.take(rows[at : at + _AT_ONCE]) for at in range(0, len(rows), _AT_ONCE))
    return [hashlib.sha256(row.tobytes()).digest()[:16] for part in parts for row in part]
