"""What a model is to predict where that is not one class: numbers, several labels, or a mask."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import masks
from fedpeel.data.labels import matched
from fedpeel.data.preparation import TargetKind
from fedpeel.data.settings import SourceSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.errors import InputError
from fedpeel.text import counted, listed, natural_order, printable

FILE = "targets.npy"
_BINS = 5
_NO_LABEL = "(none)"
_MOST_MASK_VALUES, _USUAL_MASK_VALUES = 255, 32
_WANTED = {
    "numbers": "numbers to predict. Give a table, arrays or a function",
    "labels": "several labels a sample. Give a table, arrays or a function",
    "mask": f"masks. {masks.LAYOUT} Or give arrays, or a function",
}


@dataclass(frozen=True, eq=False)
class Targets:
    kind: TargetKind
    values: NDArray[Any]
    """For each sample its numbers, a 0 or 1 for each label, or a mask of indices."""
    names: list[str]
    """Of those columns or indices."""
    sha256: str = ""

    def take(self, rows: Rows, classes: Sequence[str]) -> NDArray[Any]:
        """In the order of a run's `classes`, which may be more than this data has."""
        values = np.asarray(self.values[rows])
        if self.kind == "numbers":
            return values
        places = matched(np.arange(len(self.names)), self.names, classes, "The data")
        if self.kind == "mask":
            return places.astype(np.min_scalar_type(len(classes) - 1)).take(values)
        wider = np.zeros((len(values), len(classes)), np.float32)
        wider[:, places] = values
        return wider


def strata(kind: TargetKind | Literal["class"], classes: Sequence[str]) -> list[str]:
    """What stands for a sample's class in partitions and in the analysis."""
    if kind == "numbers":
        return [f"quintile {number}" for number in range(1, _BINS + 1)]
    return [*classes, *[_NO_LABEL] * (kind == "labels")]


def usable(listing: Listing, settings: SourceSettings) -> Rows:
    """The rows that have all their targets. Adds to the notes."""
    settings.refuse(["classes", "recode"], "this task")
    if not len(listing.ids):
        raise InputError(f"{settings.name} has no samples.")
    if settings.target == "mask" and listing.masks:
        return np.arange(len(listing.ids))
    if settings.target == "mask" or listing.values is None:
        advice = f" {listing.how_to_label}" * (listing.classes == ())
        raise InputError(f"{settings.name} has no {_WANTED[settings.target]}.{advice}")
    missing = np.isnan(listing.values).any(axis=1)
    if missing.all():
        raise InputError(
            f"No sample of {settings.name} has all of {listed(listing.classes or ())}."
        )
    if missing.any():
        what, example = counted(int(missing.sum()), "sample"), listing.ids[int(missing.argmax())]
        listing.notes.append(f"Left out for want of a target: {what} (such as {example}).")
    return np.flatnonzero(~missing)


def write(
    folder: Path, listing: Listing, rows: Rows, settings: SourceSettings, sides: tuple[int, ...]
) -> tuple[list[str], Rows, dict[str, Any]]:
    """The classes, the rows' strata, and what the cache has to know of the file."""
    if settings.target == "mask":
        names, labels = _write_masks(folder / FILE, listing, rows, sides)
        classes = sorted(names, key=natural_order)
        labels = matched(labels, names, classes, settings.name)
    else:
        assert listing.values is not None
        values = listing.values[rows]
        classes = names = [printable(name) for name in listing.classes or ()]
        labels = _quantiles(values[:, 0]) if settings.target == "numbers" else _rarest(values)
        np.save(folder / FILE, values if settings.target == "numbers" else values.astype(np.uint8))
    return classes, labels, {"kind": settings.target, "names": names, "sha256": digest(folder)}


def digest(folder: Path) -> str:
    with (folder / FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checked(values: NDArray[Any], kind: str, name: str) -> NDArray[np.float64]:
    """A row of numbers, or of 0s and 1s, for each sample. NaN is a missing one."""
    if values.dtype.kind not in "biuf" or sum(side > 1 for side in values.shape[1:]) > 1:
        raise InputError(f"{name} must hold a number or a row of numbers for each sample.")
    rows = values.reshape(len(values), -1).astype(np.float64)
    if kind == "labels" and not np.isin(rows[~np.isnan(rows)], (0, 1)).all():
        raise InputError(
            f"{name} must hold a 0 or 1 for each label. For one class a sample, leave out `task`."
        )
    return np.where(np.abs(rows) < np.finfo(np.float32).max, rows, np.nan)


def numbered_names(values: NDArray[Any], kind: str) -> list[str]:
    single = kind == "numbers" and values.shape[1] == 1
    return ["target"] if single else [str(at) for at in range(values.shape[1])]


def _quantiles(values: NDArray[Any]) -> Rows:
    edges = np.quantile(values, np.arange(1, _BINS) / _BINS)
    return np.searchsorted(edges, values).astype(np.int64)


def _rarest(values: NDArray[Any]) -> Rows:
    counts = np.where(values > 0, values.sum(0), np.inf)
    return np.asarray(np.where(values.any(1), counts.argmin(1), values.shape[1]), np.int64)


def _write_masks(
    path: Path, listing: Listing, rows: Rows, sides: tuple[int, ...]
) -> tuple[list[str], Rows]:
    """The values in the order in which they come, and each mask's largest but the background."""
    stored = np.lib.format.open_memmap(path, "w+", np.uint8, (len(rows), *sides))
    codes: dict[str, int] = {}
    largest = np.zeros(len(rows), np.int64)
    for at, (name, mask) in enumerate(_fitted(listing, rows, sides)):
        values, places, counts = np.unique(mask, return_inverse=True, return_counts=True)
        own = [codes.setdefault(masks.spelled(value), len(codes)) for value in values.tolist()]
        if len(codes) > _MOST_MASK_VALUES:
            raise InputError(
                f"With {name}, the masks have over {_MOST_MASK_VALUES} distinct values, each of "
                f"which would be a class. {masks.EXACTLY}"
            )
        stored[at] = np.array(own, np.uint8)[places].reshape(sides)
        largest[at] = own[np.where(values == 0, 0, counts).argmax()]
    stored.flush()
    if len(codes) > _USUAL_MASK_VALUES:
        listing.notes.append(
            f"The masks have {len(codes)} distinct values, and each is a class. If that is from "
            f"smoothed edges: {masks.EXACTLY}"
        )
    return list(codes), largest


def _fitted(listing: Listing, rows: Rows, sides: tuple[int, ...]) -> Iterator[tuple[str, Rows]]:
    assert listing.masks is not None
    for row, given in zip(rows.tolist(), listing.masks(rows), strict=True):
        name = str(given) if isinstance(given, Path) else f"the mask of {listing.ids[row]}"
        mask = masks.decode(given, name)
        if (listing.pixels or listing.scans) and mask.ndim == len(sides):
            mask = masks.resized(mask, sides)
        if mask.shape != sides:
            raise InputError(
                f"The shape of {name} is {mask.shape}, where its input has {sides}. Give a mask "
                "one class for each pixel."
            )
        yield name, mask
