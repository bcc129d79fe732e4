"""One class per pixel or voxel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data import codings, masks
from fedpeel.data.labels import matched
from fedpeel.data.npz import Part, samples_of
from fedpeel.data.request import Encoded, SourceSettings, TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.base import TargetSpec, require_samples
from fedpeel.text import listed, natural_order

_MOST_VALUES, _USUAL_VALUES = 255, 32
_IGNORED = "(ignored)"


class Mask(TargetSpec):
    """Each sample has a mask, whose distinct values are the classes.

    A sample's stratum is the class that covers the most pixels, other than the background.
    """

    kind = "mask"
    per_pixel = True

    def read_columns(
        self, listing: Listing, columns: TargetColumns, main: Table, settings: DataSettings
    ) -> None:
        """Add nothing, because masks are not read from tables. `usable` then refuses the data."""

    def read_arrays(self, listing: Listing, parts: Sequence[Part]) -> None:
        for part in parts:
            part.targets()
        listing.masks = lambda rows: (mask for _, mask in samples_of(parts, "label", rows))

    def read_samples(self, listing: Listing, targets: Sequence[Any]) -> None:
        listing.masks = lambda rows: (targets[row] for row in rows)

    def usable(self, listing: Listing, settings: SourceSettings) -> Rows:
        if settings.classes != ("all",):
            settings.refuse(["classes"], "this task")
        require_samples(listing, settings)
        if listing.masks is None:
            raise InputError(
                f"{settings.name} has no masks. {masks.LAYOUT} Or give arrays, or a function.",
                code="data.no-targets",
            )
        return np.arange(len(listing.ids))

    def encode(
        self,
        file: Path,
        listing: Listing,
        rows: Rows,
        sides: tuple[int, ...],
        settings: SourceSettings,
    ) -> Encoded:
        """Write each mask as indices into its values, which are numbered as they first appear."""
        stored = np.lib.format.open_memmap(file, "w+", np.uint8, (len(rows), *sides))
        codes: dict[str, int] = {}
        largest, sites = np.zeros(len(rows), np.int64), dict[str, set[str]]()
        renamed = dict(pair.rsplit(":", 1) for pair in settings.recode or ())
        for at, (name, mask) in enumerate(_resized(listing, rows, sides)):
            site = listing.domains[rows[at]] if listing.domains else ""
            values, places, counts = np.unique(mask, return_inverse=True, return_counts=True)
            spelled = map(masks.spelled, values.tolist())
            found = [renamed.get(f"{site}/{each}", renamed.get(each, each)) for each in spelled]
            sites.setdefault(site, set()).update(found)
            own = [codes.setdefault(each, len(codes)) for each in found]
            if len(codes) > _MOST_VALUES:
                raise InputError(
                    f"With {name}, the masks have over {_MOST_VALUES} distinct values, each of "
                    f"which would be a class. {masks.EXACTLY}",
                    code="data.class-count",
                )
            stored[at] = np.array(own, np.uint8)[places].reshape(sides)
            largest[at] = own[np.where(values == 0, 0, counts).argmax()]
        stored.flush()
        meanings = _meanings(listing, sites, stored, codes, settings)
        names = [meanings.get(name, name) for name in codes]
        classes = sorted(set(names) - {_IGNORED}, key=natural_order)
        if len(classes) < (1 if settings.part else self.fewest_outputs):
            raise InputError(
                f"The masks of {settings.name} have only the value {listed(classes or codes)}.",
                code="data.class-count",
            )
        for at in np.flatnonzero(np.array(names)[largest] == _IGNORED).tolist():
            counts = np.bincount(stored[at].ravel(), minlength=len(names)) + 1
            counts[np.array(names) == "0"], counts[np.array(names) == _IGNORED] = 1, 0
            largest[at] = counts.argmax()
        return Encoded(classes, _indices(names, classes)[largest].astype(np.int64), names)

    def decode(
        self, stored: NDArray[Any], names: Sequence[str], classes: Sequence[str]
    ) -> NDArray[Any]:
        return _indices(names, classes).take(stored)

    def output_shape(self, outputs: int, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (outputs, *input_shape[1:])

    def target_shape(self, outputs: int, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[1:]

    def describe_output(self, outputs: int) -> str:
        return f"a map for each of the {outputs} classes, as large as the input"

    def served(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def predicted(self, outputs: Tensor, classes: Sequence[str]) -> list[Any]:
        return list(masks.painted(outputs.argmax(1).numpy(), classes))


def _indices(names: Sequence[str], classes: Sequence[str]) -> NDArray[Any]:
    """Return the index among `classes` of each stored value, or `masks.IGNORED`."""
    known = list(dict.fromkeys(name for name in names if name != _IGNORED))
    places = dict(
        zip(known, matched(np.arange(len(known)), known, classes, "The data"), strict=True)
    )
    indices = [places.get(name, masks.IGNORED) for name in names]
    return np.array(indices, np.min_scalar_type(len(classes) - 1))


def _meanings(
    listing: Listing,
    sites: dict[str, set[str]],
    stored: NDArray[Any],
    codes: dict[str, int],
    settings: SourceSettings,
) -> dict[str, str]:
    """Return the values that are no class of their own, each with the class that it stands for."""
    if settings.ignore or settings.classes:
        return dict.fromkeys(settings.ignore or (), _IGNORED)
    others = codes.keys() - {"255"}
    if len(codes) > _USUAL_VALUES and not all(at.isdecimal() and int(at) < 200 for at in others):
        message = (
            f"The masks have {len(codes)} distinct values. If each is a class, set "
            f"data.classes=all. If they come from smoothed edges: {masks.EXACTLY}"
        )
        listing.doubts.append(InputError(message, code="data.ambiguous"))
    counts_up = all(at.isdecimal() and int(at) < 2 * len(others) for at in others)
    if "255" not in codes or len(others) < 2 or not counts_up:
        listing.doubts += codings.doubts_on(sites)
        return {}
    if others == {"0", "1"} and not any(
        {codes["1"], codes["255"]} <= {*np.unique(at)} for at in stored
    ):
        listing.notes.append("Read as one class: `255` as `1`.")
        return {"255": "1"}
    listing.guesses.append("ignored pixels: 255")
    return {"255": _IGNORED}


def _resized(listing: Listing, rows: Rows, sides: tuple[int, ...]) -> Iterator[tuple[str, Rows]]:
    """Yield the name and values of each mask, with the sides of its decoded input."""
    assert listing.masks is not None
    for row, given in zip(rows.tolist(), listing.masks(rows), strict=True):
        name = str(given) if isinstance(given, Path) else f"the mask of {listing.ids[row]}"
        mask = masks.without_channels(masks.decode(given, name), len(sides))
        if (listing.pixels or listing.scans) and mask.ndim == len(sides):
            mask = masks.resized(mask, sides)
        if mask.shape != sides:
            raise InputError(
                f"The shape of {name} is {mask.shape}, where its input has {sides}. Give a mask "
                "one class for each pixel.",
                code="data.bad-targets",
            )
        yield name, mask
