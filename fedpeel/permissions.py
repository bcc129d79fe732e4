"""Folders that the machine's other users cannot look into."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Create a folder that only its owner can open, and return its path.

    An existing folder that everyone can open is made private. One that is shared only with a group
    is left as it is, since someone chose that.
    """
    path.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if path.stat().st_mode & stat.S_IRWXO:
        with suppress(OSError):  # the folder is another user's, or read-only
            path.chmod(stat.S_IRWXU)
    return path


def write_secret(path: Path, content: bytes) -> None:
    """Write a new file that only its owner can read, and return once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
