"""Tells copies of a sample from rows that are equal by chance, as in a narrow table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.source import Rows
from fedpeel.randomness import stream

_SAMPLED_ROWS, _MOST_CELLS = 2_000, 4_000_000
_MOST_HOLDERS = 3
_MARGIN_BITS = 14  # for columns that depend on each other


def joined(groups: Rows, hashes: Rows, is_distinctive: Callable[[Rows], NDArray[np.bool_]]) -> Rows:
    """Return the groups, with those joined that hold copies of one sample."""
    _, first, kind, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    copied = counts > 1
    if copied.any() and len(np.unique(groups)) < len(groups):
        # What many patients have, such as a placeholder, would chain them all together.
        holders = np.bincount(np.unique([kind, groups], axis=1)[0], minlength=len(counts))
        copied &= holders <= _MOST_HOLDERS
    if copied.any():
        copied[copied] = is_distinctive(first[copied])
    rows = np.flatnonzero(copied[kind])
    links = groups[rows], groups[first[kind[rows]]]
    if np.array_equal(*links):
        return groups
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(rows)), links), shape=(groups.max() + 1,) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1][groups], np.int64)


def distinctive(inputs: NDArray[Any], rows: Rows) -> NDArray[np.bool_]:
    """Return for each row whether its values are too rare together for chance to repeat them.

    A row's surprise is the sum of −log₂(share of its value) over the columns. Among n rows, chance
    repeats only those with a surprise of up to about log₂ n.
    """
    at_once = max(100, _MOST_CELLS // _flat(inputs[:1]).size)
    sampled = stream(0, "duplicates").permutation(len(inputs))[: min(_SAMPLED_ROWS, at_once)]
    columns = np.sort(_flat(inputs[np.sort(sampled)]).T, axis=1)
    varying = np.flatnonzero(columns[:, 0] != columns[:, -1])
    needed, found = np.log2(len(inputs)) + _MARGIN_BITS, []
    for start in range(0, len(rows), at_once):
        values = _flat(inputs[rows[start : start + at_once]])
        surprise = np.zeros(len(values))
        for at in varying:
            low, high = (columns[at].searchsorted(values[:, at], end) for end in ("left", "right"))
            surprise += np.log2(len(sampled) / np.maximum(high - low, 1))
            if surprise.min() > needed:
                break
        found.append(surprise > needed)
    return np.concatenate(found) if found else np.zeros(0, bool)


def _flat(inputs: NDArray[Any]) -> NDArray[np.float64]:
    """Return a row of numbers for each sample. Infinity stands for a missing value."""
    parts = [inputs[name] for name in inputs.dtype.names] if inputs.dtype.names else [inputs]
    values = np.hstack([part.reshape(len(inputs), part[0].size) for part in parts], dtype=float)
    return np.asarray(np.nan_to_num(values, nan=np.inf))
