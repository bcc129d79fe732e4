"""Decodes a listing's samples into the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import cache, images, scans, targets
from fedpeel.data.labels import numbered
from fedpeel.data.medical.libraries import MissingExtraError
from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.source import MAX_CLIENTS, SPLITS, Listing, Rows, Source
from fedpeel.errors import InputError, code_of
from fedpeel.randomness import stream
from fedpeel.text import counted, listed, printable

_SCANS_TO_CHECK = 8
_MOST_DEPTH_GAP = 2


@dataclass(frozen=True)
class Formats:
    """What a source's pictures and scans are brought to."""

    image: images.Format
    scan: scans.Format
    is_settled: bool
    """Whether a trained model fixes them. Otherwise a depth or window may follow from the data."""

    @classmethod
    def of(cls, source: Source, settings: SourceSettings, like: Preparation | None) -> Self:
        channels, size = settings.channels or source.channels, settings.size or source.size
        image = images.Format(size, channels, settings.bits or 16)
        scan = scans.Format(size, settings.channels, settings.window or source.window)
        if like and like.kind == "image":
            image = images.Format(like.shape[1], like.shape[0], like.bits or 16)
        if like and like.window:
            scan = scans.Format(like.shape[1], like.shape[0], like.window)
        return cls(image, scan, like is not None)


def decode(listing: Listing, formats: Formats, settings: SourceSettings, seed: int) -> str:
    """Write the listing's samples to the cache, and return the data set's digest."""
    if (sites := len(set(listing.domains or ()))) > MAX_CLIENTS:
        raise InputError(
            f"{settings.name} has {sites:,} sites, and a run can have {MAX_CLIENTS:,} clients. "
            "Name another column with data.domain, or join some sites.",
            code="partition.client-count",
        )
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
        samples = _Samples(listing, formats, settings)
        hashes = cache.write_inputs(folder, samples.of(chosen), len(chosen))
        if not formats.is_settled and (better := samples.better_formats()):
            samples = _Samples(listing, formats := better, settings)
            hashes = cache.write_inputs(folder, samples.of(chosen), len(chosen))
        broken = samples.broken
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
            facts["window"] = formats.scan.window
        if samples.brightest and formats.image.bits < 16:
            facts["bits"] = formats.image.bits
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


class _Samples:
    """One pass over a listing's samples, and what it finds out about their values."""

    def __init__(self, listing: Listing, formats: Formats, settings: SourceSettings) -> None:
        self._listing, self._formats, self._settings = listing, formats, settings
        self.broken: list[int] = []
        """The rows that were skipped."""
        self.brightest: dict[str, int] = {}
        """The largest value in each site's 16-bit images."""
        self._first_scans: list[NDArray[Any]] = []

    def of(self, rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield each sample's name and decoded input."""
        listing = self._listing
        sample: Any
        for row, sample in zip(rows.tolist(), listing.read(rows), strict=True):
            try:
                decoded = self._decoded(row, sample) if listing.pixels or listing.scans else sample
            except MissingExtraError:
                raise
            except InputError as error:
                if self._settings.broken != "skip":
                    raise InputError(
                        f"{error} Or leave such images out: data.broken=skip.",
                        code=code_of(error, "data.damaged-file"),
                    ) from None
                self.broken.append(row)
            else:
                yield listing.ids[row], decoded

    def better_formats(self) -> Formats | None:
        """Return the formats that suit the values better than the defaults did, if any do."""
        if self.brightest and not self._settings.bits:
            return self._with_fewer_bits()
        scan = self._formats.scan
        if self._settings.window or not self._first_scans or scan.suits(self._first_scans):
            return None
        if self._settings.part:  # all sites need the same window
            message = (
                "These scans are not in CT's units, so they need a scaling. Give the run "
                "data.window=standardise, or data.window=[LOW,HIGH]."
            )
            self._listing.doubts.append(InputError(message, code="data.ambiguous"))
            return None
        self._listing.guesses.append("window: standardise")
        return replace(self._formats, scan=replace(scan, window="standardise"))

    def _with_fewer_bits(self) -> Formats | None:
        depths = {images.depth_of(value): site for site, value in self.brightest.items()}
        fewest, most = min(depths), max(depths)
        if most - fewest > _MOST_DEPTH_GAP:
            message = (
                f"The images of {depths[fewest]} use {fewest} bits, and those of {depths[most]} "
                f"use {most}. Save them with one depth. To take them as they are, set "
                f"data.bits={most}."
            )
            self._listing.doubts.append(InputError(message, code="data.sites-disagree"))
        if most == 16:
            return None
        self._listing.guesses.append(f"bits: {most}")
        return replace(self._formats, image=replace(self._formats.image, bits=most))

    def _decoded(self, row: int, sample: Any) -> NDArray[Any]:
        listing, image = self._listing, self._formats.image
        name = (
            str(sample) if isinstance(sample, Path) else f"{self._settings.name} {listing.ids[row]}"
        )
        if listing.scans:
            scan = self._formats.scan.decode(sample, name)
            if len(self._first_scans) < _SCANS_TO_CHECK:
                self._first_scans.append(scan)
            return scan
        pixels = image.decode(sample, name)
        if image.brightest:
            site = listing.domains[row] if listing.domains else ""
            self.brightest[site] = max(self.brightest.get(site, 0), image.brightest)
        return pixels
