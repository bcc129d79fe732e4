"""The arrays of an .npz file, read a sample at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import pickles
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Rows, split_named, stamp_of
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import listed, quantity

_USUAL_NAMES = {
    "x": ("x", "images", "image", "imgs", "features", "inputs", "data", "arr_0"),
    "label": ("y", "labels", "label", "targets", "target", "arr_1", "masks", "mask"),
    "domain": ("domain", "domains", "site", "sites"),
    "group": (),
}
LAYOUT = "Save np.savez(FILE, x=..., y=...), or x_train, y_train, x_test and y_test."
_MOST_PICKLED_BYTES = 4_000_000_000


@dataclass(frozen=True)
class Array:
    """One array of a file, of which only the header has been read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]] | None = None
    """For one that can be read only as a whole."""

    def samples(self, rows: Rows | None = None) -> Iterator[NDArray[Any]]:
        """These rows, which are in rising order."""
        wanted = range(self.shape[0]) if rows is None else rows.tolist()
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        if wanted and not self.load:
            with self._opened() as member:
                if not _header(member)[1]:  # by column, a sample's values lie all over the file
                    start = member.tell()
                    for row in wanted:
                        member.seek(start + row * size)
                        yield np.frombuffer(member.read(size), self.dtype).reshape(self.shape[1:])
                    return
        yield from map(self.whole().__getitem__, wanted) if wanted else ()

    def whole(self) -> NDArray[Any]:
        if self.load:
            return self.load()
        with self._opened() as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self.dtype.kind not in "biufSU":
            raise InputError(
                f"`{self.name}` in {self.path} holds Python objects or records, which are not "
                "read. Save it with .astype(float) or .astype(str)."
            )
        with _archive(self.path) as archive, archive.open(f"{self.name}.npy") as member:
            yield member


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
                    "one-hot. Or set task=multilabel, task=regression or task=segmentation.",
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
    """By split ("" for none) and then by role: `x`, and perhaps `label`, `domain` and `group`."""
    every = _every(path)
    names = [array.name for array in every]
    found: dict[str, dict[str, Array]] = {}
    has_splits = any(split_named(word) for name in names for word in re.split("[-_ ]", name))
    for array in every:
        words = re.split("[-_ ]", array.name.lower())
        split = next(filter(None, map(split_named, words)), "train" * has_splits)
        rest = "_".join(word for word in words if not split_named(word))
        found.setdefault(split, {})[rest] = array
    parts: dict[str, dict[str, Array]] = {}
    for split, arrays in found.items():
        part = parts[split] = {}
        for role, usual in _USUAL_NAMES.items():
            given = getattr(settings, role, None)
            if key := next(
                (key for key in ([given.lower()] if given else usual) if key in arrays), None
            ):
                part[role] = arrays[key]
            elif given:
                raise InputError(f"data.{role}: {path} has no `{given}`, only {listed(names)}.")
        if len(names) == 1:
            parts[split] = {"x": next(iter(arrays.values()))}
    if not parts or not all("x" in part for part in parts.values()):
        raise InputError(f"{path} lacks the inputs: it has {listed(names) or 'nothing'}. {LAYOUT}")
    for part in parts.values():
        check_lengths(part)
    return parts


def check_lengths(part: dict[str, Array]) -> None:
    for array in part.values():
        if not array.shape or array.shape[0] != part["x"].shape[0] or 0 in array.shape[1:]:
            shapes = listed(f"`{each.name}` is {each.shape}" for each in part.values())
            raise InputError(f"In {array.path}, {shapes}. Give each one entry a sample.")


def _every(path: Path) -> list[Array]:
    arrays = []
    with _archive(path) as archive:
        for entry in (each for each in archive.infolist() if each.filename.endswith(".npy")):
            with archive.open(entry) as member:
                shape, _, dtype = _header(member)
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > entry.file_size:
                raise EOFError
            arrays.append(Array(path, entry.filename.removesuffix(".npy"), shape, dtype))
    match arrays:
        case [Array(name=name, shape=(), dtype=dtype)] if dtype.hasobject:  # as PFLlib saves a dict
            stamp = (path, name, str(stamp_of([path])))
            return [
                Array(path, key, own.shape, own.dtype, _loader(stamp, key))
                for key, own in _pickled(*stamp).items()
            ]
    return arrays


def _loader(stamp: tuple[Path, str, str], key: str) -> Callable[[], NDArray[Any]]:
    if (small := _pickled(*stamp)[key]).ndim < 2:  # labels, for which the file is not read again
        return small.copy().view
    return lambda: _pickled(*stamp)[key]


@lru_cache(maxsize=1)
def _pickled(path: Path, name: str, _: str) -> dict[str, NDArray[Any]]:
    with _archive(path) as archive, archive.open(f"{name}.npy") as member:
        if archive.getinfo(f"{name}.npy").file_size > _MOST_PICKLED_BYTES:
            limit = quantity(_MOST_PICKLED_BYTES, "B")
            raise InputError(f"{path} holds a pickle of more than the limit of {limit}. {LAYOUT}")
        _header(member)
        try:
            return pickles.arrays_in(member)
        except pickles.ForeignError as error:
            raise InputError(
                f"{path} holds a pickle with {error}. No code in a file is run, so only a dict of "
                "plain arrays is read. If you trust it, convert it: "
                f"np.savez(NEW, **np.load(FILE, allow_pickle=True)[{name!r}].item())."
            ) from None


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    old = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        raise InputError(f"{path} is not a whole .npz file. {LAYOUT}") from None
