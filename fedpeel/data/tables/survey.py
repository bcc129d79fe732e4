"""One pass over a table's columns, to learn what they hold and how their numbers are written."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedpeel.data.preparation import Decimal
from fedpeel.data.tables import cells
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError

MAX_CATEGORIES = 1_000
DECIMALS: tuple[Decimal, ...] = ("point", "comma")

Example = tuple[int, str]
"""A place and the cell that stands there."""


@dataclass
class Survey:
    missing: int = 0
    numbers: int = 0
    dates: int = 0
    nested: int = 0
    others: int = 0
    spaces: int = 0
    """In the other cells. Prose has many."""
    first: list[Any] = field(default_factory=list)
    """The first values, as many as there may be categories."""
    distinct: set[str] = field(default_factory=set)
    """Until there are more than there may be categories."""
    low: float = math.inf
    high: float = -math.inf
    no_number: Example | None = None
    either: Example | None = None
    """A number that the decimal mark changes, such as 1,234."""
    only: dict[Decimal, Example] = field(default_factory=dict)
    """A number that can be read with this decimal mark alone."""

    def add(self, place: int, cell: Any) -> None:
        if (readings := cells.readings(cell)) is None:
            self.missing += 1
            return
        point, comma = readings
        value = comma if point is None else point
        if len(self.first) < MAX_CATEGORIES:
            self.first.append(cells.category(cell) if value is None else value)
        if len(self.distinct) <= MAX_CATEGORIES:
            self.distinct.add(cells.category(cell) or "")
        if value is None:
            self._add_other(place, cell)
            return
        self.numbers += 1
        if value < self.low:
            self.low = value
        if value > self.high:
            self.high = value
        if point is None or comma is None:
            self.only.setdefault("comma" if point is None else "point", (place, cell))
        elif point != comma:
            self.either = self.either or (place, cell)

    def _add_other(self, place: int, cell: Any) -> None:
        self.no_number = self.no_number or (place, cells.written(cell))
        if cells.is_nested(cell):
            self.nested += 1
        elif cells.is_date(cell):
            self.dates += 1
        else:
            self.others += 1
            self.spaces += cells.written(cell).count(" ")


def survey(table: Table, columns: Iterable[str]) -> dict[str, Survey]:
    surveys = {column: Survey() for column in columns}
    for chunk in table.chunks(surveys) if surveys else ():
        for column, found in surveys.items():
            for place, cell in zip(chunk.places, chunk.cells[column], strict=True):
                found.add(place, cell)
    return surveys


def decimal_marks(
    table: Table, surveys: Mapping[str, Survey], numeric: Collection[str], given: Decimal | None
) -> dict[str, Decimal]:
    """Each numeric column's. Refuses a cell that is no number, or could be either of two."""
    shown = {mark for column in numeric for mark in surveys[column].only}
    marks: dict[str, Decimal] = {}
    for column in numeric:
        found, name = surveys[column], table.spelled(column)
        if found.no_number:
            place, cell = found.no_number
            raise InputError(
                f"{table.at(place)}: `{cell:.40}` is not a number, unlike other values of "
                f"`{name}`. Correct it, leave the cell empty, or remove a row of units or sums. "
                "For a column of codes, set data.categorical or data.drop."
            )
        if len(found.only) == 2:
            (place, point), (other, comma) = found.only["point"], found.only["comma"]
            raise InputError(
                f"{table.at(place)}: `{name}` has `{point}` here, but `{comma}` in {table.unit} "
                f"{other}. Write all its decimals with a point."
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
                "data.decimal=comma."
            )
    return marks
