"""Excel workbooks. Each sheet's cells become the text that a CSV file would hold."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedpeel.data.tables import cells, grid
from fedpeel.data.tables.summaries import Row
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError, describe
from fedpeel.text import listed, quantity, suggest

MOST_BYTES = 500_000_000
"""Unpacked. That is about ten million cells."""
_MOST_CELLS = 50_000_000
_MOST_ROWS = 2**20


def sheets(path: Path, expected: Collection[str], chosen: str | None) -> list[Table]:
    """Those that hold samples, or the one that is `chosen`."""
    every = _read(path, chosen)
    filled = {title: rows for title, rows in every.items() if rows}
    if not filled:
        raise InputError(f"{path} is empty. Export it again.")
    widths = {title: _header_width(rows, expected) for title, rows in filled.items()}
    # A code book names the label too, but in a row of two or three cells.
    most = max(widths.values())
    titles = [title for title, width in widths.items() if 2 * width > most] or [next(iter(filled))]
    tables = []
    for title in titles:
        short = f"{path.name}, sheet {title}" if len(every) > 1 else path.name
        name = str(path.parent / short)
        tables.append(grid.table_of(name, short, partial(iter, filled[title]), expected))
        tables[-1].sheet = title
    if others := [title for title in every if title not in titles and every[title] != []]:
        tables[0].notes.append(
            f"Sheets of {path.name} that are not read: {listed(others)}. Choose with data.subset."
        )
    return tables


def _header_width(rows: list[Row], expected: Collection[str]) -> int:
    """Of a row near the top that names an expected column, above one that is no header."""
    top = [row for _, row in rows[: grid.MOST_TITLE_ROWS]]
    for at, row in enumerate(top[:-1]):
        if any(cells.key(cell) in expected for cell in row):
            names_above = sum(len(above) >= len(row) for above in top[:at])
            return len(row) * (names_above < 2)
    return 0


def _read(path: Path, chosen: str | None) -> dict[str, list[Row] | None]:
    """A hidden sheet has None."""
    import openpyxl  # not for every process that only opens the cache

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {quantity(MOST_BYTES, 'B')}. "
                "Save its sheets as CSV."
            )
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            found = {sheet.title: sheet for sheet in book.worksheets}
            if chosen and chosen not in found:
                advice = suggest(chosen, found)
                raise InputError(f"data.subset: {path} has no sheet `{chosen}`. {advice}")
            return {
                title: list(_rows(path, sheet))
                if chosen or sheet.sheet_state == "visible"
                else None
                for title, sheet in found.items()
                if chosen in (None, title)
            }
    except InputError:
        raise
    except Exception as error:  # of the archive, its XML or a cell
        raise InputError(
            f"{path} is not a whole Excel workbook ({describe(error):.100}). Save it again as "
            ".xlsx, without a password."
        ) from None


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # many programs state them wrongly
    count = 0
    for place, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        count += len(values)
        if count > _MOST_CELLS or place > _MOST_ROWS:
            raise InputError(
                f"{path}, sheet {sheet.title} spans more than {_MOST_CELLS:,} cells or "
                f"{_MOST_ROWS:,} rows. Delete its unused rows and columns, or save it as CSV."
            )
        row = ["" if value is None else _text(value) for value in values]
        while row and not row[-1].strip():
            row.pop()
        if row:
            yield place, row


def _text(value: Any) -> str:
    """A number with three decimals gets a fourth, so that they cannot be taken for thousands."""
    text = str(value)
    return text + "0" * bool(isinstance(value, float) and re.search(r"\.\d{3}$", text))
