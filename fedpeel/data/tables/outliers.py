"""Flags the values of new rows that lie far outside those that a model was trained on."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.preparation import Preparation
from fedpeel.text import counted, listed

_MOST_DEVIATIONS = 8


def columns_of(preparation: Preparation, inputs: NDArray[Any]) -> list[list[str]]:
    """Return, for each prepared row, the columns whose value is far from the training mean."""
    starts = np.cumsum([0, *(column.width for column in preparation.columns)])
    numeric = {
        at.name: starts[n] for n, at in enumerate(preparation.columns) if at.kind == "number"
    }
    if not numeric:
        return [[] for _ in inputs]
    far = np.abs(inputs[:, list(numeric.values())]) > _MOST_DEVIATIONS
    return [list(compress(numeric, row)) for row in far]


def note_on(flagged: Sequence[Sequence[str]]) -> str:
    counts = Counter(name for row in flagged for name in row)
    if not counts:
        return ""
    found = listed(f"`{name}` in {counted(count, 'row')}" for name, count in counts.items())
    return (
        f"Some values are over {_MOST_DEVIATIONS} standard deviations from the training mean, so "
        f"their predictions are unreliable: {found}. Check their units."
    )
