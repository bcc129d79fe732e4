"""Targets other than one class per sample, as the cache stores them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.request import TargetReader
from fedpeel.data.source import Rows

FILE = "targets.npy"


@dataclass(frozen=True, eq=False)
class Targets:
    """The targets of all samples of a data set."""

    kind: str
    values: NDArray[Any]
    """One entry per sample, as `TargetReader.encode` wrote it."""
    names: list[str]
    """The names of the columns of `values`, or of the indices that it holds."""
    sha256: str = ""

    def take(self, rows: Rows, classes: Sequence[str]) -> NDArray[Any]:
        """Return these rows' targets in the order of a run's `classes`, which may be a superset."""
        return reader_of(self.kind).decode(np.asarray(self.values[rows]), self.names, classes)


def reader_of(kind: str) -> TargetReader:
    """Return the reader for a kind of target, which caches and run folders store only by name."""
    reader: TargetReader = resolve_name("fedpeel.tasks.targets:target_spec")(kind)
    return reader


def digest(folder: Path) -> str:
    """Return the SHA-256 of the targets' file in a cache folder."""
    with (folder / FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
