"""From the `data` setting to a decoded data set."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fedpeel.data import cache, folders, images
from fedpeel.data.cache import Dataset, cache_folder
from fedpeel.data.demo import demo
from fedpeel.data.functions import from_function
from fedpeel.data.labels import labelled, numbered
from fedpeel.data.named import from_torchvision
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import SPLITS, Listing, Rows, Source
from fedpeel.errors import InputError
from fedpeel.randomness import stream
from fedpeel.settings import code
from fedpeel.text import listed, printable

_CACHE_FORMAT = 1
_LOCK_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Known:
    about: str
    source: Callable[[], Source]


def _download(kind: str, size: int, channels: int) -> Callable[[], Source]:
    return lambda: from_torchvision(kind, cache_folder() / "downloads", size, channels)


DATASETS = {
    "demo": Known("1,797 handwritten digits in four styles. Needs no download.", demo),
    "mnist": Known("70,000 grey digits, 28 px. Downloads.", _download("MNIST", 28, 1)),
    "fashion-mnist": Known(
        "70,000 grey garments, 28 px. Downloads.", _download("FashionMNIST", 28, 1)
    ),
    "cifar10": Known("60,000 photos, 10 classes, 32 px. Downloads.", _download("CIFAR10", 32, 3)),
    "cifar100": Known(
        "60,000 photos, 100 classes, 32 px. Downloads.", _download("CIFAR100", 32, 3)
    ),
}


def load(settings: DataSettings, seed: int, unlabelled: bool = False) -> Dataset:
    """Decode the data, unless the cache has it and its files are unchanged.

    With `unlabelled`, training samples that have no label are kept, and there may be no classes.
    """
    try:
        source = _source(settings)
        defaults = {"size": source.size, "channels": source.channels}
        settings = settings.model_copy(update=defaults | settings.model_dump(exclude_none=True))
        decisive = settings.model_dump(include={"size", "channels", "label", "domain", "group"})
        sample = (settings.limit, seed) if settings.limit else None
        request = ascii((_CACHE_FORMAT, settings.name, decisive, sample, unlabelled, source.stamp))
        pointer = (
            cache_folder() / "data" / f"{hashlib.sha256(request.encode()).hexdigest()[:32]}.ref"
        )
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(pointer.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            known = source.stamp is not None and pointer.exists()
            if known and (dataset := cache.open_cached(pointer.read_text())):
                return dataset
            digest = _decode(source, settings, seed, unlabelled)
            pointer.write_text(digest)
    except Timeout as error:
        raise InputError(f"Another process has held {error.lock_file} for hours: end it.") from None
    except OSError as error:
        place = Path(error.filename or cache_folder())
        cure = " Set FEDPEEL_CACHE to another folder." * place.is_relative_to(cache_folder())
        raise InputError(f"Could not use {place}: {error.strerror}.{cure}") from None
    dataset = cache.open_cached(digest)
    assert dataset is not None
    return dataset


def _source(settings: DataSettings) -> Source:
    if settings.name in DATASETS:
        for key in ("label", "domain", "group"):
            if getattr(settings, key):
                raise InputError(f"data.{key} applies to your own files, not to {settings.name}.")
        return DATASETS[settings.name].source()
    path = Path(settings.name)
    if not path.exists():
        if code.is_reference(settings.name):
            return from_function(settings)
        raise InputError(
            f"data: there is no file or folder {settings.name}. "
            f"Give a path, file.py:function, or one of {listed(DATASETS)}."
        )
    root, files = (path, folders.files_under(path)) if path.is_dir() else (path.parent, [path])
    if tables := [file for file in files if file.suffix.lower() in (".parquet", ".pq")]:
        from fedpeel.data.parquet import parquet_files

        return parquet_files(root, tables, settings)
    if path.is_dir():
        return folders.image_folder(root, files, settings)
    raise InputError(
        f"data: {path} is not a kind of file that is read. "
        "Give Parquet, a folder of images, or file.py:function."
    )


def _decode(source: Source, settings: DataSettings, seed: int, unlabelled: bool) -> str:
    listing = source.listing()
    classes, labels, usable = labelled(listing, settings.name, unlabelled)
    rows = np.sort(stream(seed, "limit").permutation(usable)[: settings.limit])
    names = [listing.domains[row] if listing.domains else "" for row in rows]
    if any(names) and not all(names):
        raise InputError(
            f"In {settings.name}, {listing.ids[rows[names.index('')]]} has no domain, unlike the "
            "other samples. Give it one."
        )
    domain_names, domains = numbered(names)
    columns = {
        "labels": labels[rows],
        "domains": domains,
        "groups": numbered(listing.groups)[1][rows] if listing.groups else rows,
        "splits": numbered(listing.splits, SPLITS)[1][rows],
    }
    facts = {
        "pixels": source.pixels,
        "ids": [listing.ids[row] for row in rows],
        "classes": [printable(name) for name in classes],
        "domain_names": [printable(name) for name in domain_names],
        "notes": listing.notes,
    }
    return cache.store(_samples(listing, rows, settings), columns, facts)


def _samples(listing: Listing, rows: Rows, settings: DataSettings) -> Iterator[NDArray[Any]]:
    assert settings.size and settings.channels
    for row, sample in zip(rows, listing.read(rows), strict=True):
        if isinstance(sample, np.ndarray):
            yield sample
        else:
            name = (
                str(sample) if isinstance(sample, Path) else f"{settings.name} {listing.ids[row]}"
            )
            yield images.decode(sample, name, settings.size, settings.channels)
