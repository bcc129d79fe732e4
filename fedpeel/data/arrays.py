"""Samples in arrays: one .npz file, or one for each site or split."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import images, masks, names, npz, targets
from fedpeel.data.labels import by_number
from fedpeel.data.npz import Array
from fedpeel.data.numbers import as_input
from fedpeel.data.preparation import Preparation
from fedpeel.data.settings import MAX_IMAGE_SIDE, TABLE_KEYS, SourceSettings
from fedpeel.data.source import Listing, Rows, Source, stamp_of
from fedpeel.data.tables import cells
from fedpeel.errors import InputError

_MEDMNIST = {f"{split}_{at}" for split in ("train", "val", "test") for at in ("images", "labels")}


@dataclass(frozen=True)
class Part:
    arrays: dict[str, Array]
    """By role."""
    split: str
    site: str = ""
    """The domain, where no array gives one."""

    def __len__(self) -> int:
        return self.arrays["x"].shape[0]


def npz_files(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Source:
    settings.refuse(TABLE_KEYS, "arrays")
    if len(settings.labels) > 1:
        raise InputError(f"data.label: name one array of {files[0]}. It may have several columns.")
    paths = [file.relative_to(root).with_suffix("") for file in files]
    splits = names.splits_of(paths, list(map(str, files)))
    sites = names.sites_of(paths, splits)
    numbered = [path.name for path in paths]  # as PFLlib names its clients
    if not any(sites) and len(set(numbered)) > 1 and all(map(str.isdecimal, numbered)):
        sites = numbered

    def parts_of(file: Path, split: str | None, site: str) -> list[Part]:
        found = npz.arrays_in(file, settings)
        return [Part(arrays, own or split or "train", site) for own, arrays in found.items()]

    def listing() -> Listing:
        parts = [part for own in map(parts_of, files, splits, sites) for part in own]
        found = listing_of(parts, settings, like)
        roles = parts[0].arrays
        for role, key in (("label", "label"), ("sites", "domain")):
            if key in roles and not getattr(settings, key):
                found.guesses.append(f"{role}: `{roles[key].name}`")
        by_name = names.guesses(sites, splits, "file")
        found.guesses += [at for at in by_name if "domain" not in roles or at.startswith("split")]
        found.notes += [] if "domain" in roles else names.years_note(sites)
        return found

    first = parts_of(files[0], None, "")
    if _are_volumes(first, settings, like):
        return Source(listing, stamp_of(files), first[0].arrays["x"].shape[1], window=(0, 255))
    height, width, channels = _image_shape(first[0]) or (1, 1, 1)
    size = min(max(height, width), MAX_IMAGE_SIDE)
    return Source(listing, stamp_of(files), size, channels=1 if channels == 1 else 3)


def _image_shape(part: Part) -> tuple[int, int, int] | None:
    x = part.arrays["x"]
    return images.array_shape(x.shape[1:]) if x.dtype == np.uint8 else None


def _are_volumes(parts: Sequence[Part], settings: SourceSettings, like: Preparation | None) -> bool:
    """As MedMNIST's 3-D files are. A model that was trained on them as arrays gets arrays."""
    x = parts[0].arrays["x"]
    cubes = x.dtype == np.uint8 and len(x.shape) == 4 and min(x.shape[1:]) == max(x.shape[1:]) > 4
    named = {array.name for part in parts for array in part.arrays.values()} == _MEDMNIST
    wanted = bool(like.window) if like else named
    return cubes and wanted and settings.target != "mask"


def listing_of(
    parts: Sequence[Part], settings: SourceSettings, like: Preparation | None
) -> Listing:
    kind, seen = settings.target, _image_shape(parts[0])
    for part in parts:
        if kind != "class" and "label" not in part.arrays:
            raise InputError(f"{part.arrays['x'].path} lacks the targets of a split. {npz.LAYOUT}")
    sides = masks.sides_of(parts[0].arrays["label"].shape[1:]) if kind == "mask" else None
    pixels = like.kind == "image" if like else seen is not None and sides in (None, seen[:2])

    def column(role: str) -> list[str]:
        return [
            name
            for part in parts
            for name in (
                _names(part.arrays[role])
                if role in part.arrays
                else [part.site * (role == "domain")] * len(part)
            )
        ]

    def samples(role: str, rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
        start = 0
        for array in (part.arrays[role] for part in parts):
            own = rows[slice(*rows.searchsorted([start, start + array.shape[0]]))] - start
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

    numbers = {part.split: count() for part in parts}
    ids = [f"{part.split}:{next(numbers[part.split])}" for part in parts for _ in range(len(part))]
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
        scans=_are_volumes(parts, settings, like),
    )
    if kind == "mask":
        listing.masks = lambda rows: (mask for _, mask in samples("label", rows))
    elif kind != "class" and ids:
        arrays = [part.arrays["label"] for part in parts if len(part)]
        values = [targets.checked(at.whole(), kind, f"`{at.name}` in {at.path}") for at in arrays]
        if len({each.shape[1] for each in values}) > 1:
            raise InputError(
                f"The arrays beside {arrays[0].path} differ in their number of targets."
            )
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
