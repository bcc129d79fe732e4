"""Reads Excel workbooks. Each sheet's cells become the text that a CSV file would hold."""

import re
import warnings
import zipfile
from bisect import bisect
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedpeel.data.settings import DataSettings
from fedpeel.data.tables import cells, grid
from fedpeel.data.tables.summaries import Row
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError, describe
from fedpeel.text import counted, listed, quantity, suggest

MOST_BYTES = 500_000_000
"""The largest unpacked size of a workbook, which is about ten million cells."""
_MOST_CELLS = 50_000_000
_MOST_ROWS = 2**20
_MARKED = re.compile(rb"""<(?:\w+:)?(?:mergeCell\s|row\s[^>]*hidden=["'](?:1|true))[^>]*>""")
_ATTRIBUTE = re.compile(rb"""\s(\w+)=["']([^"']*)""")


class _Sheet(NamedTuple):
    rows: list[Row]
    hidden: list[int]
    """The places of the rows that have content and that Excel does not show."""


def sheets(path: Path, expected: Collection[str], settings: DataSettings) -> list[Table]:
    """Return the sheets that hold samples, or only the one that `data.subset` names."""
    every = _read(path, settings.subset, settings.hidden == "skip")
    shown = {title: sheet for title, sheet in every.items() if sheet}
    filled = {title: sheet.rows for title, sheet in shown.items() if sheet.rows}
    if not filled:
        raise InputError(f"{path} is empty. Export it again.", code="data.empty")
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
        if (hidden := shown[title].hidden) and not settings.hidden:
            message = (
                f"{name} has {counted(len(hidden), 'hidden row')}, from row {hidden[0]} on. To use "
                "them, set data.hidden=read. To leave them out, set data.hidden=skip."
            )
            tables[-1].doubts.append(InputError(message, code="data.ambiguous"))
    if others := [at for at in every if at not in titles and (at in filled or at not in shown)]:
        tables[0].notes.append(
            f"Sheets of {path.name} that are not read: {listed(others)}. Choose with data.subset."
        )
    return tables


def _header_width(rows: list[Row], expected: Collection[str]) -> int:
    """Return the width of a sheet's header, or 0 if it has none.

    A header is near the top, names an expected column, has a row below it, and has at most one row
    of its own width or more above it.
    """
    top = [row for _, row in rows[: grid.MOST_TITLE_ROWS]]
    for at, row in enumerate(top[:-1]):
        if any(cells.key(cell) in expected for cell in row):
            names_above = sum(len(above) >= len(row) for above in top[:at])
            return len(row) if names_above < 2 else 0
    return 0


def _read(path: Path, chosen: str | None, skips_hidden: bool) -> dict[str, _Sheet | None]:
    """Return each sheet by its title. A hidden sheet is None."""
    import openpyxl  # slow to import, and most processes only open the cache

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {quantity(MOST_BYTES, 'B')}. "
                "Save its sheets as CSV.",
                code="data.too-large",
            )
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            found = {sheet.title: sheet for sheet in book.worksheets}
            if chosen and chosen not in found:
                advice = suggest(chosen, found)
                raise InputError(
                    f"data.subset: {path} has no sheet `{chosen}`. {advice}",
                    code="data.no-such-sheet",
                )
            return {
                title: _as_shown(path, sheet, skips_hidden)
                if chosen or sheet.sheet_state == "visible"
                else None
                for title, sheet in found.items()
                if chosen in (None, title)
            }
    except InputError:
        raise
    except Exception as error:  # the archive, its XML or a cell may be damaged
        raise InputError(
            f"{path} is not a whole Excel workbook ({describe(error):.100}). Save it again as "
            ".xlsx, without a password.",
            code="data.damaged-file",
        ) from None


def _as_shown(path: Path, sheet: Any, skips_hidden: bool) -> _Sheet:
    """Return a sheet in which a cell that is merged downwards holds for each of its rows.

    openpyxl tells of merged cells and hidden rows only if it loads every cell as an object, which
    takes many times the memory. So they are looked up in the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    rows, hidden = dict(_rows(path, sheet)), []
    places = list(rows)
    with sheet._get_source() as source:
        tags = _MARKED.findall(source.read())
    for tag in tags:
        attributes = {key.decode(): value.decode() for key, value in _ATTRIBUTE.findall(tag)}
        if "ref" in attributes:
            left, top, _, bottom = range_boundaries(attributes["ref"])
            for value in rows.get(top, [])[left - 1 : left]:
                for place in places[bisect(places, top) : bisect(places, bottom)]:
                    rows[place] += [""] * (left - len(rows[place]))
                    rows[place][left - 1] = value
        elif int(attributes.get("r", 0)) in rows:
            hidden.append(int(attributes["r"]))
    for place in hidden if skips_hidden else ():
        del rows[place]
    return _Sheet(list(rows.items()), hidden)


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # many programs state them wrongly
    count = 0
    for place, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        count += len(values)
        if count > _MOST_CELLS or place > _MOST_ROWS:
            raise InputError(
                f"{path}, sheet {sheet.title} spans more than {_MOST_CELLS:,} cells or "
                f"{_MOST_ROWS:,} rows. Delete its unused rows and columns, or save it as CSV.",
                code="data.too-large",
            )
        row = ["" if value is None else _text(value) for value in values]
        while row and not row[-1].strip():
            row.pop()
        if row:
            yield place, row


def _text(value: Any) -> str:
    """Return a cell as text. A third decimal gets a fourth, so it is not read as thousands."""
    text = str(value)
    if isinstance(value, float) and re.search(r"\.\d{3}$", text):
        return text + "0"
    return text
