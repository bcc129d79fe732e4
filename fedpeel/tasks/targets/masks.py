"""One class per pixel or voxel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data import masks
from fedpeel.data.labels import matched
from fedpeel.data.npz import Part, samples_of
from fedpeel.data.request import Encoded, SourceSettings, TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.base import TargetSpec, require_samples
from fedpeel.text import natural_order

_MOST_VALUES, _USUAL_VALUES = 255, 32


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
        settings.refuse(["classes", "recode"], "this task")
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
        largest = np.zeros(len(rows), np.int64)
        for at, (name, mask) in enumerate(_resized(listing, rows, sides)):
            values, places, counts = np.unique(mask, return_inverse=True, return_counts=True)
            own = [codes.setdefault(masks.spelled(value), len(codes)) for value in values.tolist()]
            if len(codes) > _MOST_VALUES:
                raise InputError(
                    f"With {name}, the masks have over {_MOST_VALUES} distinct values, each of "
                    f"which would be a class. {masks.EXACTLY}",
                    code="data.class-count",
                )
            stored[at] = np.array(own, np.uint8)[places].reshape(sides)
            largest[at] = own[np.where(values == 0, 0, counts).argmax()]
        stored.flush()
        names, classes = list(codes), sorted(codes, key=natural_order)
        if len(classes) < self.fewest_outputs and not settings.part:
            raise InputError(
                f"The masks of {settings.name} have only the value {classes[0]}.",
                code="data.class-count",
            )
        if len(classes) > _USUAL_VALUES:
            listing.notes.append(
                f"The masks have {len(classes)} distinct values, and each is a class. If that is "
                f"from smoothed edges: {masks.EXACTLY}"
            )
        return Encoded(classes, matched(largest, names, classes, settings.name), names)

    def decode(
        self, stored: NDArray[Any], names: Sequence[str], classes: Sequence[str]
    ) -> NDArray[Any]:
        places = matched(np.arange(len(names)), names, classes, "The data")
        return places.astype(np.min_scalar_type(len(classes) - 1)).take(stored)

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


def _resized(listing: Listing, rows: Rows, sides: tuple[int, ...]) -> Iterator[tuple[str, Rows]]:
    """Yield the name and values of each mask, with the sides of its decoded input."""
    assert listing.masks is not None
    for row, given in zip(rows.tolist(), listing.masks(rows), strict=True):
        name = str(given) if isinstance(given, Path) else f"the mask of {listing.ids[row]}"
        mask = masks.decode(given, name)
        if (listing.pixels or listing.scans) and mask.ndim == len(sides):
            mask = masks.resized(mask, sides)
        if mask.shape != sides:
            raise InputError(
                f"The shape of {name} is {mask.shape}, where its input has {sides}. Give a mask "
                "one class for each pixel.",
                code="data.bad-targets",
            )
        yield name, mask
