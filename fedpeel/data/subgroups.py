"""The subgroups that `evaluate.by` names. They follow from the preparation, so all sites agree."""

import json
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.dataset import Dataset
from fedpeel.data.preparation import Column, Preparation
from fedpeel.data.source import Rows
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import suggest

MOST_SUBGROUPS = 20
"""Of one column."""
_ENTRY = re.compile(r"(.*?)((?::-?\d+(?:\.\d+)?)*)", re.S)


class Subgroup(NamedTuple):
    """The rows with one category, with numbers in one band, or else with no value in a column."""

    name: str
    column: str
    category: str | None = None
    band: tuple[float, float] | None = None
    """The lowest number that belongs to it, and the lowest above that does not."""

    def key(self, split: str) -> str:
        """Return the key under which its statistics travel beside those of the whole split."""
        return f"{split}:{quote(json.dumps(self), safe='')}"

    @classmethod
    def of(cls, key: str) -> tuple[str, Self | None]:
        """Return the split that a key names, and its subgroup if it has one."""
        split, _, rest = key.partition(":")
        if not rest:
            return split, None
        name, column, category, band = json.loads(unquote(rest))
        return split, cls(name, column, category, band and (band[0], band[1]))

    def holds(self, dataset: Dataset, rows: Rows) -> NDArray[np.bool_]:
        """Return for each row whether it belongs to the subgroup."""
        values = dataset.values_of(self.column, rows)
        if self.band:
            return (self.band[0] <= values) & (values < self.band[1])
        if self.category is None:
            return np.isnan(values)
        (column,) = (at for at in dataset.preparation.columns if at.name == self.column)
        aliases, names = dict(column.aliases), dataset.categories[self.column]
        codes = [at for at, name in enumerate(names) if aliases.get(name, name) == self.category]
        return np.isin(values, codes)


def parsed(entry: str) -> tuple[str, list[float]]:
    """Return the column and the cuts of an entry such as `sex` or `age:50:65`."""
    found = _ENTRY.fullmatch(entry)
    assert found is not None
    return cells.key(found[1]), sorted({float(cut) for cut in found[2].split(":")[1:]})


def subgroups_of(entries: Sequence[str] | None, preparation: Preparation) -> list[Subgroup]:
    """Return the subgroups of these entries, or refuse a column that is not one of the inputs."""
    columns, found = {column.name: column for column in preparation.columns}, []
    for name, cuts in map(parsed, entries or ()):
        if not columns:
            raise InputError(
                f"evaluate.by needs a table's columns, but the model takes {preparation.described}."
                " Leave it out: scores by client and by domain are always given.",
                code="settings.conflict",
            )
        if name not in columns:
            raise InputError(
                f"evaluate.by: `{name}` is not one of the model's input columns. "
                f"{suggest(name, columns)} Scores by site are always given.",
                code="data.no-such-column",
            )
        found += _of_column(columns[name], cuts)
    return found


def _of_column(column: Column, cuts: list[float]) -> list[Subgroup]:
    name = column.name
    if column.kind == "number":
        found = _bands(column, cuts)
    elif cuts:
        raise InputError(
            f"evaluate.by: `{name}` has categories, which cannot be cut. Write {name} alone.",
            code="settings.conflict",
        )
    else:
        found = [Subgroup(f"{name} = {each}", name, each) for each in column.categories]
    if len(found) > MOST_SUBGROUPS:
        raise InputError(
            f"evaluate.by: `{name}` would give {len(found):,} subgroups, and the most is "
            f"{MOST_SUBGROUPS}. Choose another column, or fewer cuts.",
            code="settings.conflict",
        )
    return [*found, Subgroup(f"{name} missing", name)]


def _bands(column: Column, cuts: list[float]) -> list[Subgroup]:
    """Return a number's bands. Without cuts, a code such as 0 and 1 has two, and others three."""
    name, mean, first = column.name, column.mean, math.floor(column.mean)
    # Of all whole numbers with this mean, only two neighbours have so small a variance.
    if not cuts and math.isclose(
        column.scale**2, (mean - first) * (first + 1 - mean), rel_tol=1e-6
    ):
        return [
            Subgroup(f"{name} = {at}", name, band=(at - 0.5, at + 0.5)) for at in (first, first + 1)
        ]
    if not cuts:
        power = 10.0 ** math.floor(math.log10(column.scale))
        step = power * max(digit for digit in (0.5, 1, 2, 5) if digit * power <= column.scale)
        near = (round((mean + side * column.scale) / step) * step for side in (-0.5, 0.5))
        cuts = sorted({float(f"{cut:.12g}") for cut in near})
    texts = [f"{cut:z.12g}" for cut in cuts]
    between = (f"{low} ≤ {name} < {high}" for low, high in pairwise(texts))
    names = f"{name} < {texts[0]}", *between, f"{name} ≥ {texts[-1]}"
    bands = pairwise([-math.inf, *cuts, math.inf])
    return [Subgroup(text, name, band=band) for text, band in zip(names, bands, strict=True)]
