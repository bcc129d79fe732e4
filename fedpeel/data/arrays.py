"""NumPy's .npz files, read a sample at a time and never unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import images, masks, targets
from fedpeel.data.labels import by_number
from fedpeel.data.numbers import as_input
from fedpeel.data.preparation import Preparation
from fedpeel.data.settings import MAX_IMAGE_SIDE, TABLE_KEYS, DataSettings, SourceSettings
from fedpeel.data.source import Listing, Rows, Source, split_named, stamp_of
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import listed

_USUAL_NAMES = {
    "x": ("x", "images", "image", "imgs", "features", "inputs", "data", "arr_0"),
    "label": ("y", "labels", "label", "targets", "target", "arr_1", "masks", "mask"),
    "domain": ("domain", "domains", "site", "sites"),
    "group": (),
}
_LAYOUT = "Save np.savez(FILE, x=..., y=...), or x_train, y_train, x_test and y_test."


@dataclass(frozen=True)
class Array:
    """One array of a file, of which only the header has been read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def samples(self, rows: Rows | None = None) -> Iterator[NDArray[Any]]:
        """These rows, which are in rising order."""
        wanted = range(self.shape[0]) if rows is None else rows.tolist()
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        with self._opened() as member:
            by_column = _header(member)[1]
            if by_column:  # a sample's values lie all over the file
                whole = self.whole()
                yield from (whole[row] for row in wanted)
                return
            start = member.tell()
            for row in wanted:
                member.seek(start + row * size)
                yield np.frombuffer(member.read(size), self.dtype).reshape(self.shape[1:])

    def whole(self) -> NDArray[Any]:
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


def arrays_in(path: Path, settings: DataSettings) -> dict[str, dict[str, Array]]:
    """By split and then by role: `x`, and perhaps `label`, `domain` and `group`."""
    found: dict[str, dict[str, Array]] = {}
    with _archive(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        for name in names:
            with archive.open(f"{name}.npy") as member:
                shape, _, dtype = _header(member)
            words = re.split("[-_ ]", name.lower())
            split = next(filter(None, map(split_named, words)), "train")
            rest = "_".join(word for word in words if not split_named(word))
            found.setdefault(split, {})[rest] = Array(path, name, shape, dtype)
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
        raise InputError(f"{path} lacks the inputs: it has {listed(names) or 'nothing'}. {_LAYOUT}")
    for part in parts.values():
        _check_lengths(part)
    return parts


def npz_file(path: Path, settings: SourceSettings, like: Preparation | None) -> Source:
    settings.refuse(TABLE_KEYS, "arrays")
    if len(settings.labels) > 1:
        raise InputError(f"data.label: name one array of {path}. It may have several columns.")
    parts = arrays_in(path, settings)
    first = next(iter(parts.values()))["x"]
    seen = images.array_shape(first.shape[1:]) if first.dtype == np.uint8 else None
    labelled = [part["label"] for part in parts.values() if "label" in part]
    if settings.target != "class" and len(labelled) < len(parts):
        raise InputError(f"{path} lacks the targets of a split. {_LAYOUT}")
    sides = masks.sides_of(labelled[0].shape[1:]) if settings.target == "mask" else None
    pixels = like.kind == "image" if like else seen is not None and sides in (None, seen[:2])
    height, width, channels = seen or (1, 1, 1)
    return Source(
        lambda: _listing(parts, pixels, settings.target, sides),
        stamp_of([path]),
        size=min(max(height, width), MAX_IMAGE_SIDE),
        channels=1 if channels == 1 else 3,
    )


def _listing(
    parts: dict[str, dict[str, Array]], pixels: bool, kind: str, sides: tuple[int, ...] | None
) -> Listing:
    """`sides` are those of the masks."""

    def column(role: str) -> list[str]:
        return [
            name
            for part in parts.values()
            for name in (_names(part[role]) if role in part else [""] * part["x"].shape[0])
        ]

    def samples(role: str, rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
        start = 0
        for array in (part[role] for part in parts.values()):
            own = rows[(rows >= start) & (rows < start + array.shape[0])] - start
            names = (f"{array.path} {array.name}[{row}]" for row in own)
            yield from zip(names, array.samples(own), strict=True)
            start += array.shape[0]

    def read(rows: Rows) -> Iterator[Any]:
        for name, sample in samples("x", rows):
            if pixels:
                yield images.from_array(sample, name)
            else:
                values = np.atleast_1d(as_input(sample, name))
                yield masks.channels_first(values, sides) if sides else values

    ids = [f"{split}:{row}" for split, part in parts.items() for row in range(part["x"].shape[0])]
    labels = [name or None for name in (column("label") if kind == "class" else [""] * len(ids))]
    if "0" in labels:  # beside 0 it marks a sample without a label, but −1 and 1 are two classes
        labels = [None if name == "-1" else name for name in labels]
    domains, groups = column("domain"), column("group")
    listing = Listing(
        ids,
        labels,
        [name.partition(":")[0] for name in ids],
        read,
        domains=domains if any(domains) else None,
        groups=groups if any(groups) else None,
        classes=by_number(labels),
        how_to_label="Save them as `y`, or name their array with data.label.",
        pixels=pixels,
    )
    if kind == "mask":
        listing.masks = lambda rows: (mask for _, mask in samples("label", rows))
    elif kind != "class" and ids:
        arrays = [part["label"] for part in parts.values() if part["label"].shape[0]]
        values = [targets.checked(at.whole(), kind, f"`{at.name}` in {at.path}") for at in arrays]
        if len({each.shape[1] for each in values}) > 1:
            raise InputError(f"The splits of {arrays[0].path} have different numbers of targets.")
        listing.values = np.concatenate(values)
        listing.classes = targets.numbered_names(listing.values, kind)
    return listing


def _names(array: Array) -> list[str]:
    values = array.whole().reshape(array.shape[0], math.prod(array.shape[1:]))
    if values.shape[1] != 1:
        if not (np.isin(values, (0, 1)).all() and ((values == 1).sum(axis=1) == 1).all()):
            raise InputError(
                f"`{array.name}` in {array.path} must have one value a sample, or be one-hot. "
                "Or set task=multilabel, task=regression or task=segmentation."
            )
        values = values.argmax(axis=1)
    plain = values.ravel().tolist()
    if values.dtype.kind == "f" and (values % 1 > 0).any():
        raise InputError(
            f"`{array.name}` in {array.path} must hold whole numbers or names. To predict a "
            "quantity, set task=regression."
        )
    return [cells.name(v.decode(errors="replace") if isinstance(v, bytes) else v) for v in plain]


def _check_lengths(part: dict[str, Array]) -> None:
    for array in part.values():
        if not array.shape or array.shape[0] != part["x"].shape[0] or 0 in array.shape[1:]:
            shapes = listed(f"`{each.name}` is {each.shape}" for each in part.values())
            raise InputError(f"In {array.path}, {shapes}. Give each one entry a sample.")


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
        raise InputError(f"{path} is not a whole .npz file. {_LAYOUT}") from None
