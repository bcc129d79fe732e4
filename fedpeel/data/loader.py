"""Turns the `data` settings into a decoded data set."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fedpeel.data import cache, images, scans, targets
from fedpeel.data.cache import cache_folder
from fedpeel.data.dataset import Dataset
from fedpeel.data.labels import numbered
from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings, TargetReader
from fedpeel.data.resolver import locate
from fedpeel.data.settings import DEALING_KEYS, INPUT_KEYS, DataSettings
from fedpeel.data.source import SPLITS, Listing, Rows, Source, stamp_of
from fedpeel.data.tables.remarks import unknown_note
from fedpeel.errors import InputError, code_of
from fedpeel.randomness import stream
from fedpeel.text import counted, listed, printable

_CACHE_FORMAT = 3
_SCANS_TO_CHECK = 8
_LOCK_SECONDS = 6 * 3600


def load(
    settings: DataSettings,
    seed: int,
    unlabelled: bool = False,
    part: bool = False,
    target: TargetReader | str = "class",
    tokenizer: str | None = None,
) -> Dataset:
    """Return the decoded data set, from the cache if its files are unchanged.

    Args:
        settings: The `data` settings.
        seed: Chooses the sample that `data.limit` keeps.
        unlabelled: Keep training samples that have no label. There may then be no classes.
        part: The data is a part of a larger whole, so it may have a single class.
        target: The kind of target to read, or its name.
        tokenizer: The model's tokenizer, as the text of Hugging Face's tokenizer.json.
    """
    wanted = SourceSettings.model_construct(
        **dict(settings),
        target=targets.reader_of(target) if isinstance(target, str) else target,
        tokenizer=tokenizer,
        unlabelled=unlabelled,
        part=part,
    )
    return _load(wanted, seed, None)


def load_like(
    settings: DataSettings, preparation: Preparation, classes: Sequence[str], seed: int = 0
) -> Dataset:
    """Return labelled data as a run's model takes it, with the run's preparation and classes."""
    given: dict[str, Any] = dict(settings) | dict.fromkeys(INPUT_KEYS)
    target = targets.reader_of(preparation.target_kind)
    wanted = SourceSettings.model_construct(**given, target=target, part=True)
    like = preparation.read_as(settings.decimal, settings.percent)
    dataset = _load(wanted, seed, like.with_target(None))
    if dataset.layout is None and dataset.unfitted.with_target(preparation.target) != preparation:
        raise InputError(
            f"The model takes {preparation.described}, "
            f"but {settings.name} has {dataset.preparation.described}.",
            code="data.unsuited-input",
        )
    return replace(
        dataset.numbered_like(classes, settings.name),
        fitted=preparation,
        notes=dataset.notes + unknown_note(preparation, dataset.categories),
    )


def _load(settings: SourceSettings, seed: int, like: Preparation | None) -> Dataset:
    try:
        dataset = _cached_or_decoded(settings, seed, like)
    except Timeout as error:
        raise InputError(
            f"Another process has held {error.lock_file} for hours. End that process.",
            code="data.cache-unusable",
        ) from None
    except OSError as error:
        place = Path(error.filename or cache_folder())
        problem = f"Could not use {place}: {error.strerror}."
        if place.is_relative_to(cache_folder()):
            raise InputError(
                f"{problem} Set FEDPEEL_CACHE to another folder.", code="data.cache-unusable"
            ) from None
        raise InputError(problem, code="data.unreadable") from None
    if not dataset.window:
        settings.refuse(["window"], "anything but DICOM, NIfTI and MedMNIST's volumes")
    if not (dataset.pixels or dataset.window):
        settings.refuse(("size", "channels", "broken"), f"{settings.name}, which has no images")
    return dataset


def _cached_or_decoded(settings: SourceSettings, seed: int, like: Preparation | None) -> Dataset:
    source = locate(settings, like)
    channels, size = settings.channels or source.channels, settings.size or source.size
    if like and like.kind == "image":
        channels, size = like.shape[:2]
    scan = scans.Format(size, settings.channels, settings.window or source.window)
    if like and like.window:
        scan = scans.Format(like.shape[1], like.shape[0], like.window)
    source = replace(source, size=size, channels=channels)
    request = (
        _CACHE_FORMAT,
        settings.model_dump(exclude={*DEALING_KEYS, "size", "channels", "target"}),
        settings.target.kind,
        size,
        channels,
        scan,
        seed if settings.limit else None,
        like,
        source.stamp,
    )
    # The pointer names the data set that this request gave the last time.
    pointer = cache.own_folder("data") / f"{_digest(request)}.ref"
    with FileLock(pointer.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        if source.stamp is not None and (dataset := _unchanged(pointer)):
            return dataset
        listing = source.listing()
        if listing.scans:
            listing.pixels = False
        digest = _decode(listing, source, scan, settings, seed)
        linked, stamp = [*map(str, listing.linked)], _digest(stamp_of(listing.linked))
        pointer.write_text(json.dumps([digest, linked, stamp, listing.notes, listing.guesses]))
        dataset = cache.open_cached(digest)
        assert dataset is not None
        return replace(dataset, guesses=listing.guesses)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _unchanged(pointer: Path) -> Dataset | None:
    """Return the data set that a pointer names, if it is intact and its files are unchanged.

    Files with equal content share one cached data set, so the pointer holds the notes.
    """
    try:
        digest, linked, stamp, notes, guesses = json.loads(pointer.read_text())
    except (FileNotFoundError, ValueError, TypeError):
        return None
    dataset = cache.checked(digest) if _digest(stamp_of(map(Path, linked))) == stamp else None
    return replace(dataset, notes=notes, guesses=guesses) if dataset else None


def _decode(
    listing: Listing, source: Source, scan: scans.Format, settings: SourceSettings, seed: int
) -> str:
    """Write the listing's samples to the cache, and return the data set's digest."""
    usable = settings.target.usable(listing, settings)
    chosen = np.sort(stream(seed, "limit").permutation(usable)[: settings.limit])
    nameless = [row for row in chosen if listing.domains and not listing.domains[row]]
    if 0 < len(nameless) < len(chosen):
        raise InputError(
            f"In {settings.name}, {listing.ids[nameless[0]]} has no domain, unlike the other "
            "samples. Give it one.",
            code="data.inconsistent",
        )
    with cache.draft() as folder:
        broken: list[int] = []
        samples = _samples(listing, chosen, source, scan, settings, broken)
        hashes = cache.write_inputs(folder, samples, len(chosen))
        rows = chosen[~np.isin(chosen, broken)]
        if not len(rows):
            raise InputError(
                f"No image in {settings.name} can be read. To see why, leave out data.broken.",
                code="data.damaged-file",
            )
        if broken:
            names = listed((listing.ids[row] for row in broken), 20)
            listing.notes.append(f"Skipped {counted(len(broken), 'broken image')}: {names}.")
        inputs = np.load(folder / "inputs.npy", mmap_mode="r")
        # The digest covers the facts in the order in which they are added.
        facts: dict[str, Any] = {}
        if listing.scans:
            facts["window"] = scan.window
            listing.notes += scan.notes_on(inputs[:_SCANS_TO_CHECK])
        sides = inputs.shape[1:3] if listing.pixels else inputs.shape[2:]
        del inputs  # Windows cannot rename a folder while one of its files is mapped
        encoded = settings.target.encode(folder / targets.FILE, listing, rows, sides, settings)
        if encoded.names is not None:
            facts["targets"] = {
                "kind": settings.target.kind,
                "names": encoded.names,
                "sha256": targets.digest(folder),
            }
        domain_names, domains = numbered(
            [listing.domains[r] if listing.domains else "" for r in rows]
        )
        columns = {
            "labels": encoded.strata,
            "domains": domains,
            "groups": numbered(listing.groups)[1][rows] if listing.groups else rows,
            "splits": numbered(listing.splits, SPLITS)[1][rows],
            "hashes": hashes,
        }
        facts |= {
            "pixels": listing.pixels,
            "ids": [listing.ids[row] for row in rows.tolist()],
            "classes": [printable(name) for name in encoded.classes],
            "domain_names": [printable(name) for name in domain_names],
            "notes": listing.notes,
        }
        if listing.layout:
            facts |= {"layout": listing.layout.model_dump(), "categories": listing.categories}
        if listing.fields:
            facts["fields"] = [each.model_dump() for each in listing.fields]
        return cache.store(folder, columns, facts)


def _samples(
    listing: Listing,
    rows: Rows,
    source: Source,
    scan: scans.Format,
    settings: SourceSettings,
    broken: list[int],
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each sample's name and decoded input. Skipped rows are added to `broken`."""
    sample: Any
    for row, sample in zip(rows.tolist(), listing.read(rows), strict=True):
        if listing.pixels or listing.scans:
            own = isinstance(sample, Path)
            name = str(sample) if own else f"{settings.name} {listing.ids[row]}"
            try:
                if listing.scans:
                    sample = scan.decode(sample, name)
                else:
                    sample = images.decode(sample, name, source.size, source.channels)
            except scans.MissingExtraError:
                raise
            except InputError as error:
                if settings.broken != "skip":
                    raise InputError(
                        f"{error} Or leave such images out: data.broken=skip.",
                        code=code_of(error, "data.damaged-file"),
                    ) from None
                broken.append(row)
                continue
        yield listing.ids[row], sample
