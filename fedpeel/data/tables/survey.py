"""Surveys a table's columns in one pass, to learn what they hold and how numbers are written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.preparation import Decimal
from fedpeel.data.tables import cells
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError

MAX_CATEGORIES = 1_000
_ENDS = 4
DECIMALS: tuple[Decimal, ...] = ("point", "comma")

Example = tuple[int, str]
"""A row's place, and the text of a cell in it."""


@dataclass
class Survey:
    """Counts and examples of the kinds of value in one column."""

    missing: int = 0
    numbers: int = 0
    censored: int = 0
    """How many of the `numbers` are censored, such as `<5`."""
    dates: int = 0
    nested: int = 0
    others: int = 0
    """How many cells are neither missing, numbers, dates nor nested."""
    spaces: int = 0
    """The number of spaces in those other cells. Prose has many."""
    first: list[Any] = field(default_factory=list)
    """The first values that are present, up to `MAX_CATEGORIES` of them."""
    distinct: set[str] = field(default_factory=set)
    """The distinct values. Collecting stops once there are over `MAX_CATEGORIES`."""
    low: float = math.inf
    high: float = -math.inf
    ends: dict[float, int] = field(default_factory=dict)
    """The few lowest and highest numbers, with how often each occurs."""
    no_number: Example | None = None
    """A value that is not a number."""
    beyond: Example | None = None
    """A censored value."""
    percentage: Example | None = None
    fraction: Example | None = None
    """A number between 0 and 1 that has no percent sign."""
    largest_plain: float = 0.0
    """The largest magnitude among the numbers without a percent sign."""
    either: Example | None = None
    """A number whose value depends on the decimal mark, such as 1,234."""
    only: dict[Decimal, Example] = field(default_factory=dict)
    """For each decimal mark, a number that can be read only with that mark."""

    def add(self, places: Sequence[int], column: Cells) -> None:
        (present, readings), counts = column.readings, np.bincount(column.codes)
        point, comma = ~np.isnan(readings.T)
        values, numeric = np.where(point, *readings.T), point | comma

        def example(which: NDArray[np.bool_]) -> Example | None:
            for row in np.flatnonzero(which[column.codes])[:1]:
                return places[row], cells.written(*column.distinct(column.codes[[row]]))
            return None

        self.missing += int(counts[~present].sum())
        self.numbers += int(counts[numeric].sum())
        self.low = values[numeric].min(initial=self.low)
        self.high = values[numeric].max(initial=self.high)
        self._add_ends(values[numeric], counts[numeric])
        early = column.codes[present[column.codes]][: MAX_CATEGORIES - len(self.first)]
        for code, cell in zip(early, column.distinct(early), strict=True):
            self.first.append(float(values[code]) if numeric[code] else cells.category(cell))
        if len(self.distinct) <= MAX_CATEGORIES:
            names = map(cells.category, column.distinct(np.flatnonzero(present)))
            for name in takewhile(lambda _: len(self.distinct) <= MAX_CATEGORIES, names):
                self.distinct.add(name or "")
        self.no_number = self.no_number or example(present & ~numeric)
        plain, sizes = numeric & ~column.percentages, np.abs(values)
        self.censored += int(counts[column.censored].sum())
        self.beyond = self.beyond or example(column.censored)
        self.percentage = self.percentage or example(numeric & column.percentages)
        self.fraction = self.fraction or example(plain & (sizes > 0) & (sizes <= 1))
        self.largest_plain = sizes[plain].max(initial=self.largest_plain)
        self.either = self.either or example(point & comma & np.not_equal(*readings.T))
        for mark, alone in zip(DECIMALS, (point & ~comma, comma & ~point), strict=True):
            if mark not in self.only and (found := example(alone)):
                self.only[mark] = found
        others = np.flatnonzero(present & ~numeric)
        for cell, count in zip(column.distinct(others), counts[others].tolist(), strict=True):
            if cells.is_nested(cell):
                self.nested += count
            elif cells.is_date(cell):
                self.dates += count
            else:
                self.others += count
                self.spaces += count * cells.written(cell).count(" ")

    def _add_ends(self, values: NDArray[np.float64], counts: NDArray[np.int64]) -> None:
        order = np.argsort(values)
        for at in {*order[:_ENDS], *order[-_ENDS:]}:
            self.ends[float(values[at])] = self.ends.get(values[at], 0) + int(counts[at])
        for value in sorted(self.ends)[_ENDS:-_ENDS]:
            del self.ends[value]


def survey(table: Table, columns: Iterable[str]) -> dict[str, Survey]:
    surveys = {column: Survey() for column in columns}
    for chunk in table.chunks(surveys) if surveys else ():
        for column, found in surveys.items():
            found.add(chunk.places, chunk.cells[column])
    return surveys


def decimal_marks(
    table: Table, surveys: Mapping[str, Survey], numeric: Collection[str], given: Decimal | None
) -> dict[str, Decimal]:
    """Return each numeric column's decimal mark. Refuse text and ambiguous numbers in them."""
    shown = {mark for column in numeric for mark in surveys[column].only}
    marks: dict[str, Decimal] = {}
    for column in numeric:
        found, name = surveys[column], table.spelled(column)
        if found.no_number:
            place, cell = found.no_number
            raise InputError(
                f"{table.at(place)}: `{cell:.40}` is not a number, unlike other values of "
                f"`{name}`. Correct it, leave the cell empty, or remove a row of units or sums. "
                "For a column of codes, set data.categorical or data.drop.",
                code="data.bad-value",
            )
        if len(found.only) == 2:
            (place, point), (other, comma) = found.only["point"], found.only["comma"]
            raise InputError(
                f"{table.at(place)}: `{name}` has `{point}` here, but `{comma}` in {table.unit} "
                f"{other}. Write all its decimals with a point.",
                code="data.ambiguous",
            )
        if found.only or not found.either:
            marks[column] = next(iter(found.only), "point")
            continue
        place, cell = found.either
        if given:
            marks[column] = given
        elif len(shown) == 1 and table.separator not in ("", ","):
            (marks[column],) = shown
        elif shown == {"point"} or ("." in cell and table.separator != ";"):
            marks[column] = "point"
        else:
            raise InputError(
                f"{table.at(place)}: in `{name}`, the mark in `{cell}` may stand before decimals "
                "or between thousands. Say which mark decimals have: data.decimal=point or "
                "data.decimal=comma.",
                code="data.ambiguous",
            )
    return marks
