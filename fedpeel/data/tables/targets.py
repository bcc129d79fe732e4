"""A table's targets: columns of numbers, columns of 0 and 1, or `a|b` in one column."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import targets
from fedpeel.data.labels import MAX_CLASSES
from fedpeel.data.settings import SourceSettings
from fedpeel.data.source import Listing
from fedpeel.data.tables import cells
from fedpeel.data.tables.remarks import percent_notes, unified
from fedpeel.data.tables.survey import DECIMALS, Survey, decimal_marks, survey
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.text import natural_order

_FLAGS = dict.fromkeys(("1", "true", "yes", "y"), 1.0) | dict.fromkeys(("0", "false", "no", "n"), 0)


def add_targets(
    listing: Listing, columns: Mapping[Table, Sequence[str]], settings: SourceSettings
) -> None:
    """`columns` has each table's. The rows of one that lacks them have no target."""
    main = next((table for table in columns if columns[table]), None)
    if main is None:
        listing.classes = ()
    elif settings.target == "labels" and len(columns[main]) == 1:
        _add_lists(listing, columns)
    else:
        listing.classes = columns[main]
        surveys = {table: survey(table, own) for table, own in columns.items() if own}
        if settings.target == "numbers" and not settings.percent:
            listing.notes += percent_notes(columns[main], surveys.values())
        listing.values = np.concatenate(
            [
                _read(table, surveys[table], settings) if own else _blank(table, len(columns[main]))
                for table, own in columns.items()
            ]
        )


def _blank(table: Table, width: int) -> NDArray[np.float64]:
    return np.full((sum(len(chunk.places) for chunk in table.chunks([])), width), np.nan)


def _read(
    table: Table, surveys: Mapping[str, Survey], settings: SourceSettings
) -> NDArray[np.float64]:
    columns = list(surveys)
    if settings.target == "labels":
        return np.column_stack([_flags(table, column) for column in columns])
    for column, found in surveys.items():
        if wrong := found.no_number or found.beyond:
            raise InputError(
                f"{table.at(wrong[0])}: `{wrong[1]:.40}` is not a number, and "
                f"`{table.spelled(column)}` is to be predicted. Correct it, leave the cell empty, "
                "or name another column with data.label."
            )
    marks = decimal_marks(table, surveys, columns, settings.decimal)
    fractions = settings.percent == "fraction"
    chunks = (
        [own.numbers(DECIMALS.index(marks[at]), fractions) for at, own in chunk.cells.items()]
        for chunk in table.chunks(columns)
    )
    return np.concatenate([np.column_stack(each) for each in chunks])


def _flags(table: Table, column: str) -> list[float]:
    flags: list[float] = []
    for chunk in table.chunks([column]):
        for place, name in zip(chunk.places, chunk.cells[column].map(cells.label), strict=True):
            if name is not None and name.lower() not in _FLAGS:
                raise InputError(
                    f"{table.at(place)}: `{table.spelled(column)}` is a label, so it must be 0 or "
                    f"1, not `{name:.40}`. Correct it, or leave the cell empty."
                )
            flags.append(np.nan if name is None else _FLAGS[name.lower()])
    return flags


def _add_lists(listing: Listing, columns: Mapping[Table, Sequence[str]]) -> None:
    """An empty cell has no label that applies, and one that says `n/a` is not known."""
    rows: list[list[str] | None] = []
    for table, own in columns.items():
        for chunk in table.chunks(own):
            rows += chunk.cells[own[0]].map(_names_in) if own else [None] * len(chunk.places)
    known = np.array([row is not None for row in rows])
    lists = [row for row in rows if row is not None]
    names, notes = unified([name for row in lists for name in row], "label")
    where = next(
        f"`{table.spelled(own[0])}` of {table.name}" for table, own in columns.items() if own
    )
    classes, widths = sorted(set(names), key=natural_order), set(map(len, lists))
    if not 1 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"{where} has {len(classes):,} different labels. Check data.label.")
    if set(classes) <= {"0", "1"} and len(widths) == 1:  # a list of flags, or a single one
        values = np.array(names, float).reshape(len(lists), -1)
        classes = targets.numbered_names(values, "labels")
    elif max(widths) == 1 and (joined := [at for at in classes if "," in at or ";" in at]):
        raise InputError(f"{where} has `{joined[0]:.40}`. Put `|` between the labels of a row.")
    else:
        values, index = (
            np.zeros((len(lists), len(classes))),
            {n: at for at, n in enumerate(classes)},
        )
        owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        values[owners, [index[name] for name in names]] = 1
    listing.values = np.full((len(rows), len(classes)), np.nan, np.float32)
    listing.values[known], listing.classes = values, classes
    listing.notes += notes


def _names_in(cell: Any) -> list[str] | None:
    if not cells.is_nested(cell) and cells.written(cell) and cells.label(cell) is None:
        return None
    parts = list(cell) if cells.is_nested(cell) else cells.written(cell).split("|")
    return list(filter(None, map(cells.name, parts)))
