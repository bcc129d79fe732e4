"""The site's log: a line of JSON for each message, which is only ever added to.

Each line has the hash of the one before it, so a line that is changed or removed shows.
"""

import hashlib
import mmap
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError


class Entry(BaseModel):
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    kind: str
    """The message's type, or else `start` or `purge`."""
    submission: int = 0
    """Flower's number of the run. Each resume has another."""
    message: str = ""
    """Flower's name of the request."""
    run: str = ""
    """The run's folder at the site. A new run has none when it registers its sites."""
    round: int = 0
    strategy: str = ""
    fedpeel: str = ""
    """The hash of the installed code."""
    files: dict[str, str] = {}
    """The hash of each of the app's files that the run names or could import."""
    policy: str = ""
    """The hash of the policy's file."""
    sent: dict[str, int] = {}
    """The bytes of the reply, by kind."""
    sha256: str = ""
    """Of those bytes."""
    failure: str = ""
    """In full, whatever the server was told of it."""
    previous: str = ""


def append(path: Path, entry: Entry) -> None:
    """It is on the disk when this returns."""
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
        last = b""
        if file.tell():
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                last = content[content.rfind(b"\n", 0, len(content) - 1) + 1 :]
        line = entry.model_copy(update={"previous": _hash(last)}).model_dump_json()
        cut_short = last and not last.endswith(b"\n")
        file.write(b"\n" * bool(cut_short) + line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> Iterator[tuple[Entry | None, bool]]:
    """Each line's entry, if it can be read, and whether it follows from the line before."""
    last = b""
    with path.open("rb") as file:
        for line in file:
            try:
                entry = Entry.model_validate_json(line)
            except ValidationError:
                entry = None
            yield entry, entry is not None and entry.previous == _hash(last)
            last = line


def _hash(line: bytes) -> str:
    return hashlib.sha256(line.rstrip(b"\r\n")).hexdigest() if line else ""
