"""Reads the arrays of an .npz file, one sample at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from fedpeel.data.integrations import integration
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Rows, split_named
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import listed

_USUAL_NAMES = {
    "x": ("x", "images", "image", "imgs", "features", "inputs", "data", "arr_0"),
    "label": ("y", "labels", "label", "targets", "target", "arr_1", "masks", "mask"),
    "domain": ("domain", "domains", "site", "sites"),
    "group": (),
}
LAYOUT = "Save np.savez(FILE, x=..., y=...), or x_train, y_train, x_test and y_test."


@dataclass(frozen=True)
class Array:
    """One array of a file, of which only the header has been read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]] | None = None
    """Returns the whole array, if it is not a member of an .npz file."""
    by_column: bool = False
    """Whether it is stored in Fortran order, so that one sample cannot be read by itself."""

    def samples(self, rows: Rows | None = None) -> Iterator[NDArray[Any]]:
        """Yield these rows, which must be in rising order, or else all rows.

        NumPy reads only whole arrays from an .npz file, so rows are read from the archive here.
        """
        wanted = range(self.shape[0]) if rows is None else rows.tolist()
        if not wanted:
            return
        if self.load or self.by_column:
            yield from map(self.whole().__getitem__, wanted)
            return
        self._require_plain()
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        with opened(self.path) as file, file.zip.open(f"{self.name}.npy") as member:
            read_header(member)
            start = member.tell()
            for row in wanted:
                member.seek(start + row * size)
                yield np.frombuffer(member.read(size), self.dtype).reshape(self.shape[1:])

    def whole(self) -> NDArray[Any]:
        """Return the whole array."""
        if self.load:
            return self.load()
        self._require_plain()
        with opened(self.path) as file:
            return np.asarray(file[f"{self.name}.npy"])

    def _require_plain(self) -> None:
        if self.dtype.kind not in "biufSU":
            raise InputError(
                f"`{self.name}` in {self.path} holds Python objects or records, which are not "
                "read. Save it with .astype(float) or .astype(str).",
                code="data.unknown-format",
            )


@dataclass(frozen=True)
class Part:
    """The arrays of one split of one site."""

    arrays: dict[str, Array]
    """By role: `x`, and optionally `label`, `domain` and `group`."""
    split: str
    site: str = ""
    """The domain of the samples, if no array gives one."""

    def __len__(self) -> int:
        return self.arrays["x"].shape[0]

    def targets(self) -> Array:
        """Return the array of targets, and refuse a part that has none."""
        if "label" not in self.arrays:
            raise InputError(
                f"{self.arrays['x'].path} lacks the targets of a split. {LAYOUT}",
                code="data.no-targets",
            )
        return self.arrays["label"]

    def names(self, role: str, default: str = "") -> list[str]:
        """Return each sample's class, domain or group, or `default` if there is no such array."""
        if role not in self.arrays:
            return [default] * len(self)
        array = self.arrays[role]
        values = array.whole().reshape(array.shape[0], math.prod(array.shape[1:]))
        if values.shape[1] != 1:
            if not (np.isin(values, (0, 1)).all() and ((values == 1).sum(axis=1) == 1).all()):
                raise InputError(
                    f"`{array.name}` in {array.path} must have one value per sample, or be "
                    "one-hot. Or set task=multilabel, regression, segmentation or survival.",
                    code="data.bad-targets",
                )
            values = values.argmax(axis=1)
        if values.dtype.kind == "f" and (values % 1 > 0).any():
            raise InputError(
                f"`{array.name}` in {array.path} must hold whole numbers or names. To predict a "
                "quantity, set task=regression.",
                code="data.bad-targets",
            )
        return [
            cells.name(value.decode(errors="replace") if isinstance(value, bytes) else value)
            for value in values.ravel().tolist()
        ]


def samples_of(parts: Sequence[Part], role: str, rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the name and values of these rows, which count through all parts in rising order."""
    start = 0
    for part in parts:
        array = part.arrays[role]
        first, end = rows.searchsorted([start, start + len(part)])
        own = rows[first:end] - start
        names = (f"{array.path} {array.name}[{row}]" for row in own)
        yield from zip(names, array.samples(own), strict=True)
        start += len(part)


def arrays_in(path: Path, settings: DataSettings) -> dict[str, dict[str, Array]]:
    """Return a file's arrays by split and then by role, such as `x` and `label`.

    If no array's name holds a split, the only split is "".
    """
    every = _every(path)
    names = [array.name for array in every]
    has_splits = any(split_named(word) for name in names for word in re.split("[-_ ]", name))
    by_split: dict[str, dict[str, Array]] = {}
    for array in every:
        words = re.split("[-_ ]", array.name.lower())
        split = next(filter(None, map(split_named, words)), "train" if has_splits else "")
        rest = "_".join(word for word in words if not split_named(word))
        by_split.setdefault(split, {})[rest] = array
    parts: dict[str, dict[str, Array]] = {}
    for split, arrays in by_split.items():
        part = parts[split] = {}
        for role, usual in _USUAL_NAMES.items():
            given = getattr(settings, role, None)
            present = [key for key in ([given.lower()] if given else usual) if key in arrays]
            if present:
                part[role] = arrays[present[0]]
            elif given:
                raise InputError(
                    f"data.{role}: {path} has no `{given}`, only {listed(names)}.",
                    code="data.no-such-column",
                )
        if len(every) == 1:
            parts[split] = {"x": every[0]}
    if not parts or not all("x" in part for part in parts.values()):
        raise InputError(
            f"{path} lacks the inputs: it has {listed(names) or 'nothing'}. {LAYOUT}",
            code="data.no-inputs",
        )
    for part in parts.values():
        _check_lengths(part)
    return parts


def _check_lengths(part: dict[str, Array]) -> None:
    for array in part.values():
        if not array.shape or array.shape[0] != part["x"].shape[0] or 0 in array.shape[1:]:
            shapes = listed(f"`{each.name}` is {each.shape}" for each in part.values())
            raise InputError(
                f"In {array.path}, {shapes}. Give each array one entry per sample.",
                code="data.inconsistent",
            )


def _every(path: Path) -> list[Array]:
    """Return all arrays of a file, from their headers."""
    arrays = []
    with opened(path) as file:
        for entry in file.zip.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            with file.zip.open(entry) as member:
                shape, by_column, dtype = read_header(member)
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > entry.file_size:
                raise EOFError
            name = entry.filename.removesuffix(".npy")
            arrays.append(Array(path, name, shape, dtype, by_column=by_column))
    match arrays:
        case [Array(name=name, shape=(), dtype=dtype)] if dtype.hasobject:  # a pickled dict
            arrays = integration("pfllib")(path, name)
    return arrays


def read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an .npy header, and return the shape, whether the order is Fortran's, and the type."""
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open an .npz file with NumPy. Damage that shows within the block becomes an `InputError`."""
    try:
        with path.open("rb") as content, NpzFile(content, allow_pickle=False) as file:
            yield file
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        raise InputError(
            f"{path} is not a whole .npz file. {LAYOUT}", code="data.damaged-file"
        ) from None
