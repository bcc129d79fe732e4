"""Reads samples from arrays: one .npz file, or one file for each site or split."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpeel.data import images, masks, names, npz
from fedpeel.data.npz import Part
from fedpeel.data.numbers import as_input
from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.settings import MAX_IMAGE_SIDE, TABLE_KEYS
from fedpeel.data.source import Listing, Rows, Source, ids_by_split, stamp_of
from fedpeel.errors import InputError

_MEDMNIST = {f"{split}_{at}" for split in ("train", "val", "test") for at in ("images", "labels")}


def npz_files(
    root: Path, files: list[Path], settings: SourceSettings, like: Preparation | None
) -> Source:
    """Return the source for .npz files, whose names may give each file's site and split."""
    settings.refuse(TABLE_KEYS, "arrays")
    if isinstance(settings.label, tuple):
        raise InputError(
            f"data.label: name a single array of {files[0]}, which may have several columns.",
            code="data.bad-setting",
        )
    paths = [file.relative_to(root).with_suffix("") for file in files]
    splits = names.splits_of(paths, list(map(str, files)))
    sites = names.without_years(names.sites_of(paths, splits), settings.years)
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
        if "domain" not in roles:
            found.guesses += names.site_guesses(sites, splits, "file")
            found.doubts += names.years_doubt(sites, settings.years)
        found.guesses += names.split_guesses(splits, "file")
        return found

    first = parts_of(files[0], None, "")
    if _are_volumes(first, settings, like):
        return Source(listing, stamp_of(files), first[0].arrays["x"].shape[1], window=(0, 255))
    height, width, channels = _image_shape(first[0]) or (1, 1, 1)
    size = min(max(height, width), MAX_IMAGE_SIDE)
    return Source(listing, stamp_of(files), size, channels=1 if channels == 1 else 3)


def _image_shape(part: Part) -> tuple[int, int, int] | None:
    """Return the height, width and channels of the inputs if they are 8-bit images."""
    x = part.arrays["x"]
    return images.array_shape(x.shape[1:]) if x.dtype == np.uint8 else None


def _are_volumes(parts: Sequence[Part], settings: SourceSettings, like: Preparation | None) -> bool:
    """Return whether the inputs are volumes, as in MedMNIST's 3-D files.

    With `like`, that run decides: a model that was trained on them as plain arrays gets arrays.
    """
    x = parts[0].arrays["x"]
    cubes = x.dtype == np.uint8 and len(x.shape) == 4 and min(x.shape[1:]) == max(x.shape[1:]) > 4
    named = {array.name for part in parts for array in part.arrays.values()} == _MEDMNIST
    wanted = bool(like.window) if like else named
    return cubes and wanted and not settings.target.per_pixel


def listing_of(
    parts: Sequence[Part], settings: SourceSettings, like: Preparation | None
) -> Listing:
    """Return the listing of arrays. With `like`, they are read as that run's inputs."""
    image_shape, sides = _image_shape(parts[0]), None
    if settings.target.per_pixel:
        sides = masks.sides_of(parts[0].targets().shape[1:])
    if like:
        pixels = like.kind == "image"
    else:
        pixels = image_shape is not None and sides in (None, image_shape[:2])

    def read(rows: Rows) -> Iterator[Any]:
        for name, sample in npz.samples_of(parts, "x", rows):
            if pixels:
                yield images.from_array(sample, name)
            else:
                values = np.atleast_1d(as_input(sample, name))
                yield masks.channels_first(values, sides) if sides else values

    splits = [part.split for part in parts for _ in range(len(part))]
    domains = [name for part in parts for name in part.names("domain", part.site)]
    groups = [name for part in parts for name in part.names("group")]
    listing = Listing(
        ids=ids_by_split(splits),
        labels=[None] * len(splits),
        splits=splits,
        read=read,
        domains=domains if any(domains) else None,
        groups=groups if any(groups) else None,
        how_to_label="Save them as `y`, or name their array with data.label.",
        pixels=pixels,
        scans=_are_volumes(parts, settings, like),
    )
    settings.target.read_arrays(listing, parts)
    return listing
