"""Finds the images that a table holds or points to."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpeel.data import images, scans
from fedpeel.data.tables import cells
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError


def pictures(table: Table, column: str) -> Iterator[tuple[int, Any]]:
    """Yield each row's place and its cell in the column of images."""
    for chunk in table.chunks([column]):
        yield from zip(chunk.places, chunk.cells[column], strict=True)


def file_name(cell: Any) -> str:
    """Return the file name in a cell, or an empty string if it has none."""
    path = cell.get("path") if isinstance(cell, dict) else cell
    return cells.written(path) if isinstance(path, str) else ""


def picture(table: Table, cell: Any) -> bytes | Path:
    """Return a cell's image, as its bytes or its file.

    A file is looked for beside the table, under `images`, and in a folder named after the table.
    Its name may lack the extension.
    """
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes) and content:
        return content
    if not (name := file_name(cell).replace("\\", "/")):
        return b""
    places = [
        table.folder / folder / unicodedata.normalize(form, name)
        for folder in ("", "images", table.stem, f"{table.stem}_images")
        for form in dict.fromkeys(("NFC", "NFC" if name.isascii() else "NFD"))
    ]
    if file := next(filter(os.path.isfile, places), None):
        return file
    for place in places:
        match _by_stem(table, place.parent).get(place.name):
            case [file]:
                return file
            case [first, second, *_]:
                raise InputError(
                    f"In {table.name}, `{name}` may be {first} or {second.name}. "
                    "Write its extension, or keep one of them.",
                    code="data.ambiguous",
                )
    return table.folder / name


def names_a_file(table: Table, cell: Any) -> bool:
    """Return whether a cell names an existing image or scan, with or without its extension."""
    found = picture(table, cell) if isinstance(cell, str) else None
    return isinstance(found, Path) and _stem(found) is not None and os.path.isfile(found)  # noqa: PTH113


def _by_stem(table: Table, folder: Path) -> dict[str | None, list[Path]]:
    if folder not in table.files:
        table.files[folder] = {}
        for file in sorted(folder.iterdir()) if os.path.isdir(folder) else ():  # noqa: PTH112
            table.files[folder].setdefault(_stem(file), []).append(file)
    return table.files[folder]


def _stem(file: Path) -> str | None:
    if file.suffix.lower() in images.SUFFIXES:
        return file.stem
    return scans.stem(file) if scans.suffix_of(file) else None
