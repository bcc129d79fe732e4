"""The site's append-only log, with one line of JSON for each message.

Each line holds the hash of the line before it, so a changed or removed line can be detected.
"""

import hashlib
import mmap
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError


class Entry(BaseModel):
    """One line of the log."""

    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    """When the message arrived, in UTC."""
    kind: str
    """The message's type. The site's own events have `start` or `purge`."""
    submission: int = 0
    """Flower's number for the run. Each resume gets a new number."""
    message: str = ""
    """Flower's id for the request."""
    run: str = ""
    """The run's folder at the site. It is empty while a new run registers its sites."""
    round: int = 0
    strategy: str = ""
    operator: str = ""
    """The roster's name of the operator who has signed the submission."""
    label: str = ""
    columns: list[str] = []
    settings: dict[str, Any] = {}
    """All settings of the study, in its registration and wherever they change."""
    fedpeel: str = ""
    """The hash of the installed code."""
    files: dict[str, str] = {}
    """The hash of each of the app's files that the run names or could import."""
    policy: str = ""
    """The hash of the policy's file."""
    sent: dict[str, int] = {}
    """The size of the reply in bytes, by kind of output."""
    sha256: str = ""
    """The hash of the reply."""
    failure: str = ""
    """The full text of a refusal or an error, even if the server was told less."""
    previous: str = ""
    """The hash of the line before this one."""


def append(path: Path, entry: Entry) -> None:
    """Add an entry to the log, and return once it is on the disk."""
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
        last = b""
        if file.tell():
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                last = content[content.rfind(b"\n", 0, len(content) - 1) + 1 :]
        line = entry.model_copy(update={"previous": _hash(last)}).model_dump_json()
        if last and not last.endswith(b"\n"):  # a power cut has left half a line
            file.write(b"\n")
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> Iterator[tuple[Entry | None, bool]]:
    """Yield each line's entry (None if unreadable), and whether it has the last line's hash."""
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
