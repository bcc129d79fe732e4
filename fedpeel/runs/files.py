"""Files and folders that a kill or a second process cannot leave half made."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedpeel.errors import InputError

DRAFT = ".draft-"
LOCK = ".lock"


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a file to fill and then rename, so a reader finds the old content or the new."""
    draft = folder / (DRAFT + uuid.uuid4().hex)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes, durable: bool = True) -> None:
    """Replace the file in one step. If `durable`, the content also survives a power cut."""
    with draft_in(path.parent) as draft:
        draft.write_bytes(data)
        if durable:
            sync_file(draft)
        draft.replace(path)


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def fresh_folder(parent: Path, label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for attempt in range(1, 1000):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(
                f"Could not make {path}: {error.strerror}. Set `out`.", code="run.unwritable"
            ) from None
        return path
    raise InputError(f"Could not make a new folder in {parent}. Set `out`.", code="run.unwritable")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the operating system releases however the process ends."""
    lock = FileLock(folder / LOCK, timeout=2)  # a process that was just killed may need a moment
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another process is writing {folder}. Wait for it, or stop it. "
            "Ctrl-C does not stop a `flwr run`: `flwr stop` does.",
            code="run.locked",
        ) from None
    except OSError as error:
        raise InputError(
            f"Could not write to {folder}: {error.strerror}.", code="run.unwritable"
        ) from None
    try:
        yield
    finally:
        lock.release()
