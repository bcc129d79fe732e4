"""The lines of a text file of any size, in the encoding that it was saved in."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from fedpeel.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has lone accents. A run of them is another script, and the pairs are UTF-8.
_NOT_WESTERN = re.compile(rb"[\x81-\x90\x98-\x9f\xa1-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80")
_CURE = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1251."


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.notes: list[str] = []
        self.encoding = self._encoding(encoding)

    def lines(self) -> Iterator[str]:
        """Every kind of line end becomes a line feed."""
        with self._opened() as file, io.TextIOWrapper(file, self.encoding) as text:
            try:
                for line in text:
                    yield line.removeprefix("\ufeff")  # on any line, where files were joined
            except UnicodeError:
                raise InputError(f"{self.path} is not valid {self.encoding}. {_CURE}") from None

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        packed = self.path.suffix.lower() == ".gz"
        try:
            with gzip.open(self.path) if packed else self.path.open("rb") as file:
                yield cast(IO[bytes], file)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{self.path} is not a whole gzip file. Copy it again.") from None

    def _blocks(self) -> Iterator[bytes]:
        with self._opened() as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    def _encoding(self, given: str | None) -> str:
        start = next(self._blocks(), b"")[:4096]
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{self.path} is a workbook or an archive. Save it as CSV.")
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if given:
            return given
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 8 > min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        try:
            for _ in codecs.iterdecode(self._blocks(), "utf-8"):
                pass
        except UnicodeDecodeError:
            if any(map(_NOT_WESTERN.search, self._blocks())):
                raise InputError(
                    f"{self.path} is neither UTF-8 nor Western Windows text. {_CURE}"
                ) from None
            self.notes.append(
                f"{self.path.name} is not UTF-8, and is read as Windows-1252. "
                "If its accents come out wrong, set data.encoding."
            )
            return "cp1252"
        return "utf-8"
