"""Caches a text model's answers on disk, so that the next run need not ask again."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedpeel.data.cache import cache_folder
from fedpeel.data.source import stamp_of
from fedpeel.permissions import private_folder
from fedpeel.runs.files import write_whole


def remembered(model: str, question: object, answer: Callable[[], bytes]) -> bytes:
    """Return the model's cached answer to `question`, or call `answer` and cache its result.

    A model in a folder is asked again once any of its files has changed.
    """
    name = hashlib.sha256(ascii((model, version_of(model), question)).encode()).hexdigest()[:32]
    path = cache_folder() / "language" / name
    with suppress(OSError):
        digest, _, data = path.read_bytes().partition(b"\n")
        if digest == _digest(data):
            return data
    data = answer()
    with suppress(OSError):  # the run works without the cache
        private_folder(path.parent)
        write_whole(path, _digest(data) + b"\n" + data)
    return data


def version_of(model: str) -> object:
    """Return a stamp of the model's files if it is a folder, and otherwise None."""
    return stamp_of(sorted(Path(model).iterdir())) if Path(model).is_dir() else None


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
