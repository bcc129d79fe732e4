"""Folders that the machine's other users cannot look into."""

import stat
from contextlib import suppress
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Make it, or close one that is open to all. One that only a group shares is meant so."""
    path.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if path.stat().st_mode & stat.S_IRWXO:
        with suppress(OSError):  # it is another user's, or read-only
            path.chmod(stat.S_IRWXU)
    return path
