"""Reading text files, as editors and spreadsheets on any system save them."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from fedpeel.errors import InputError
from fedpeel.text import quantity

_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
# With every encoding to choose from, chardet misreads short Western text.
_ENCODINGS = (*_WITH_BYTE_ORDER_MARK, "ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class TextFile:
    """A text file in UTF-8, UTF-16, UTF-32 or Windows-1252, which may be compressed with gzip.

    Args:
        path: The file. It is decompressed if its name ends in `.gz`.
        encoding: The encoding to use instead of the detected one. A byte-order mark overrules it.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._data = _content_of(path)
        detected = chardet.detect(
            self._data,
            max_bytes=len(self._data) + 1,
            include_encodings=_ENCODINGS,
            compat_names=False,
        )["encoding"]
        if detected in _WITH_BYTE_ORDER_MARK:
            encoding = detected
        self.encoding = encoding or detected or "utf-8"
        self.notes: list[str] = []
        """Warnings for the user."""
        if not encoding and detected == "cp1252":
            self.notes.append(
                f"{path.name} is not UTF-8, and is read as Windows-1252. "
                "If its letters come out wrong, set data.encoding."
            )

    def lines(self) -> Iterator[str]:
        """Yield the lines, with every kind of line end turned into a line feed."""
        try:
            for line in io.TextIOWrapper(io.BytesIO(self._data), self.encoding):
                # Files that were joined have a byte-order mark in the middle.
                yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{self.path} is not valid {self.encoding}. Save it as UTF-8. For a data file you "
                "can name its encoding instead, as in data.encoding=cp1251.",
                code="data.wrong-encoding",
            ) from None


def _content_of(path: Path) -> bytes:
    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        try:
            data = gzip.decompress(data)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(
                f"{path} is not a whole gzip file. Copy it again.", code="data.damaged-file"
            ) from None
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise InputError(
            f"{path} is a workbook or an archive. Save it as CSV.", code="data.not-text"
        )
    return data


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text of a file that a setting names. A file over `max_bytes` is refused."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", code="settings.no-such-file")
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {quantity(max_bytes, 'B')}. Is it the right file?",
            code="settings.file-too-large",
        )
    try:
        text = "".join(TextFile(path).lines())
    except OSError as error:
        raise InputError(
            f"Could not read {path}: {error.strerror}.", code="settings.unreadable-file"
        ) from None
    if "\0" in text:
        raise InputError(
            f"{path} is not a text file. Save it as UTF-8.", code="settings.unreadable-file"
        )
    return text
