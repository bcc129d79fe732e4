"""Fits a preparation to the clients' training rows, which need not be in one place.

Each client summarises its own rows. The summaries are plain JSON, and only they are merged.
"""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedpeel.data.preparation import Column, Preparation, Scaling, Target
from fedpeel.data.source import Rows
from fedpeel.data.spellings import aliases_among
from fedpeel.data.tables.records import Categories
from fedpeel.text import natural_order

_ROWS_AT_ONCE = 16_384


class ColumnSummary(BaseModel):
    """The counts, mean, spread and categories of one column over some rows."""

    model_config = ConfigDict(frozen=True)

    count: int = 0
    missing: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, which loses fewer digits than raw squares."""
    categories: tuple[str, ...] = ()
    levels: dict[str, int] = {}
    """The number of rows with each value, if there are few values. `joined` leaves it out."""

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))

    def joined(self, other: Self) -> Self:
        """Return the summary of both sets of rows together."""
        count = self.count + other.count
        gap, weight = other.mean - self.mean, other.count / max(count, 1)
        return type(self)(
            count=count,
            missing=self.missing + other.missing,
            mean=self.mean + gap * weight,
            squares=self.squares + other.squares + gap * gap * self.count * weight,
            categories=tuple(sorted({*self.categories, *other.categories}, key=natural_order)),
        )


Summary = dict[str, ColumnSummary]


def summarise(
    layout: Preparation, records: NDArray[Any], categories: Categories, rows: Rows
) -> Summary:
    """Return the summary of each of a table's columns over one client's rows."""
    summary = {column.name: ColumnSummary() for column in layout.columns}
    ordered = np.sort(rows)
    for start in range(0, len(ordered), _ROWS_AT_ONCE):
        block = records["values"][ordered[start : start + _ROWS_AT_ONCE]]
        for name, values in zip(summary, block.T, strict=True):
            summary[name] = summary[name].joined(_summary_of(values, categories.get(name)))
    return summary


def summarise_targets(values: NDArray[Any]) -> Summary:
    """Return the summary of each quantity to predict, under the name `TARGET n`.

    No input column can have such a name, since their names are in lower case.
    """
    columns = enumerate(values.astype(np.float64).T)
    return {f"TARGET {at}": _summary_of(column, None) for at, column in columns}


def merge(layout: Preparation, summaries: Mapping[str, Summary]) -> Preparation:
    """Return the preparation that is fitted to all clients' summaries.

    The summaries are merged in the order of the clients' names, because the order affects rounding.
    """
    ordered = [summaries[client] for client in sorted(summaries)]

    def fitted(column: Column) -> Column:
        return _fitted(column, reduce(ColumnSummary.joined, (own[column.name] for own in ordered)))

    target = layout.target
    names = [name for name in ordered[0] if name.startswith("TARGET ")]
    if target and names:
        numbers = [fitted(Column(name=name, kind="number")) for name in names]
        means, scales = zip(*((each.mean, each.scale) for each in numbers), strict=True)
        target = Target(kind=target.kind, means=means, scales=scales)
    return layout.scaled_by(Scaling(columns=tuple(map(fitted, layout.columns)), target=target))


def _summary_of(values: NDArray[np.float64], names: list[str] | None) -> ColumnSummary:
    present = values[~np.isnan(values)]
    count, missing = len(present), len(values) - len(present)
    if names is not None or not count:
        seen = tuple((names or [])[int(code)] for code in np.unique(present))
        return ColumnSummary(count=count, missing=missing, categories=seen)
    mean = float(present.mean())
    squares = float(np.square(present - mean).sum())
    return ColumnSummary(count=count, missing=missing, mean=mean, squares=squares)


def _fitted(column: Column, total: ColumnSummary) -> Column:
    deviation = total.deviation
    constant = deviation <= 1e-14 * abs(total.mean)  # so small a spread is only rounding
    aliases = aliases_among(total.categories)
    return Column(
        name=column.name,
        kind=column.kind,
        mean=total.mean,
        scale=1.0 if constant else deviation,
        categories=tuple(name for name in total.categories if name not in aliases),
        aliases=tuple(aliases.items()),
        flag_missing=total.missing > 0,
    )
