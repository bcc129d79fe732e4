"""The images that a table holds or points to."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpeel.data.tables import cells
from fedpeel.data.tables.table import Table


def pictures(table: Table, column: str) -> Iterator[tuple[int, Any]]:
    """Each row's place and cell."""
    for chunk in table.chunks([column]):
        yield from zip(chunk.places, chunk.cells[column], strict=True)


def file_name(cell: Any) -> str:
    path = cell.get("path") if isinstance(cell, dict) else cell
    return cells.written(path) if isinstance(path, str) else ""


def picture(table: Table, cell: Any) -> bytes | Path:
    """A file is looked for beside the table, under `images`, and in a folder of its name."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes) and content:
        return content
    if not (name := file_name(cell).replace("\\", "/")):
        return b""
    folders = ("", "images", Path(table.name).name.partition(".")[0])
    places = (
        table.folder / folder / unicodedata.normalize(form, name)
        for folder in folders
        for form in ("NFC", "NFD")
    )
    return next(filter(os.path.isfile, places), table.folder / name)
