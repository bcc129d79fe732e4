"""What the kinds of target that are a row of numbers for each sample have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.npz import Part
from fedpeel.data.request import Encoded, SourceSettings, TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.base import TargetSpec, require_samples
from fedpeel.text import counted, listed, printable


class Vector(TargetSpec):
    """A target of the same few numbers for each sample. A sample that lacks one is left out."""

    fewest_outputs = 1
    description: ClassVar[str]
    """The words that complete "the data has no ..." in a message."""
    unsuited_keys: ClassVar[tuple[str, ...]] = ("classes", "recode")
    """The `data` settings that mean nothing for this kind."""

    @abstractmethod
    def parse(
        self, listing: Listing, columns: TargetColumns, settings: DataSettings
    ) -> Mapping[Table, NDArray[Any]]:
        """Return the rows × columns of targets in each table. NaN is a missing value."""

    @abstractmethod
    def stratify(self, values: NDArray[Any]) -> Rows:
        """Return each sample's index into `strata`."""

    def check_values(self, values: NDArray[Any], name: str) -> None:
        """Refuse values from arrays or samples that this kind does not allow."""

    def column_names(self, width: int) -> list[str]:
        """Return names for the columns of targets that came without any."""
        return [str(at) for at in range(width)]

    def stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the values with the type that the cache keeps them in."""
        return values

    def read_columns(
        self, listing: Listing, columns: TargetColumns, main: Table, settings: DataSettings
    ) -> None:
        present = {table: own for table, own in columns.items() if own}
        listing.classes = next(iter(present.values()), ())
        if not present:
            return
        parsed, blocks = self.parse(listing, present, settings), []
        for table in columns:
            if table in parsed:
                blocks.append(parsed[table])
            else:
                rows = sum(len(chunk.places) for chunk in table.chunks([]))
                blocks.append(np.full((rows, len(listing.classes)), np.nan))
        listing.values = np.concatenate(blocks)

    def read_arrays(self, listing: Listing, parts: Sequence[Part]) -> None:
        arrays = [array for array in map(Part.targets, parts) if array.shape[0]]
        if not arrays:
            return
        blocks = [self._rows(array.whole(), f"`{array.name}` in {array.path}") for array in arrays]
        if len({block.shape[1] for block in blocks}) > 1:
            raise InputError(
                f"The arrays beside {arrays[0].path} differ in their number of targets.",
                code="data.bad-targets",
            )
        listing.values = np.concatenate(blocks)
        listing.classes = self.column_names(listing.values.shape[1])

    def read_samples(self, listing: Listing, targets: Sequence[Any]) -> None:
        if not targets:
            return
        if len({target.shape for target in targets}) > 1:
            raise InputError(
                "the targets differ in their shapes. Give them all one shape.",
                code="data.bad-targets",
            )
        listing.values = self._rows(np.stack(targets), "the target")
        listing.classes = self.column_names(listing.values.shape[1])

    def usable(self, listing: Listing, settings: SourceSettings) -> Rows:
        settings.refuse(self.unsuited_keys, "this task")
        require_samples(listing, settings)
        if listing.values is None:
            message = (
                f"{settings.name} has no {self.description}. Give a table, arrays or a function."
            )
            if listing.classes == ():  # a table in which no column of targets was found
                message += f" {listing.how_to_label}"
            raise InputError(message, code="data.no-targets")
        missing = np.isnan(listing.values).any(axis=1)
        if missing.all():
            raise InputError(
                f"No sample of {settings.name} has all of {listed(listing.classes or ())}.",
                code="data.no-targets",
            )
        if missing.any():
            count, example = int(missing.sum()), listing.ids[int(missing.argmax())]
            listing.notes.append(
                f"Left out for lack of a target: {counted(count, 'sample')} (such as {example})."
            )
        return np.flatnonzero(~missing)

    def encode(
        self,
        file: Path,
        listing: Listing,
        rows: Rows,
        sides: tuple[int, ...],
        settings: SourceSettings,
    ) -> Encoded:
        assert listing.values is not None
        values = listing.values[rows]
        np.save(file, self.stored(values))
        names = [printable(name) for name in listing.classes or ()]
        return Encoded(names, self.stratify(values), names)

    def _rows(self, values: NDArray[Any], name: str) -> NDArray[np.float64]:
        """Return one row of floats per sample. A value too large for float32 becomes NaN."""
        if values.dtype.kind not in "biuf" or sum(side > 1 for side in values.shape[1:]) > 1:
            raise InputError(
                f"{name} must hold a number or a row of numbers for each sample.",
                code="data.bad-targets",
            )
        rows = values.reshape(len(values), -1).astype(np.float64)
        self.check_values(rows, name)
        return np.where(np.abs(rows) < np.finfo(np.float32).max, rows, np.nan)
