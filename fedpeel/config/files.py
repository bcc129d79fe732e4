"""Text files as editors and spreadsheets on any system save them."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from fedpeel.errors import InputError
from fedpeel.text import quantity

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# With every encoding to choose from, chardet misreads short Western text.
_ENCODINGS = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
_CURE = "Save it as UTF-8, or for data name its encoding, as in data.encoding=cp1251."


class TextFile:
    """A byte-order mark overrules the `encoding` that is given."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, data = path, path.read_bytes()
        try:
            self._data = data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{path} is not a whole gzip file. Copy it again.") from None
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or an archive. Save it as CSV.")
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
        )["encoding"]
        self.encoding = (found if found in _MARKED else encoding or found) or "utf-8"
        self.notes = [
            f"{path.name} is not UTF-8, and is read as Windows-1252. "
            "If its letters come out wrong, set data.encoding."
        ] * (not encoding and found == "cp1252")

    def lines(self) -> Iterator[str]:
        """Every kind of line end becomes a line feed."""
        try:
            for line in io.TextIOWrapper(io.BytesIO(self._data), self.encoding):
                yield line.removeprefix("\ufeff")  # on any line, where files were joined
        except UnicodeError:
            raise InputError(f"{self.path} is not valid {self.encoding}. {_CURE}") from None


def read_text(path: Path, max_bytes: int) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {quantity(max_bytes, 'B')}. Is it the right file?"
        )
    try:
        text = "".join(TextFile(path).lines())
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.")
    return text
