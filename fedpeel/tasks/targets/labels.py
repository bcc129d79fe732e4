"""Several labels per sample, each of which applies or does not."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data.labels import MAX_CLASSES, matched
from fedpeel.data.request import TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables import cells
from fedpeel.data.tables.remarks import unified
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.vectors import Vector
from fedpeel.text import natural_order

_FLAGS = dict.fromkeys(("1", "true", "yes", "y"), 1.0) | dict.fromkeys(("0", "false", "no", "n"), 0)
_NO_LABEL = "(none)"


class SeveralLabels(Vector):
    """Each sample has a 0 or 1 for each label. Its stratum is the rarest label that applies.

    A table has one column per label, or one column of lists such as `cough|fever`.
    """

    kind = "labels"
    output_noun = "label"
    description = "lists of labels"

    def read_columns(
        self, listing: Listing, columns: TargetColumns, main: Table, settings: DataSettings
    ) -> None:
        if len(next(filter(None, columns.values()), ())) == 1:
            _add_lists(listing, columns)
        else:
            super().read_columns(listing, columns, main, settings)
            if listing.values is not None:
                self.check_values(listing.values, main.name)

    def parse(
        self, listing: Listing, columns: TargetColumns, settings: DataSettings
    ) -> Mapping[Table, NDArray[Any]]:
        return {
            table: np.column_stack([_flags(table, column) for column in dict.fromkeys(own)])
            for table, own in columns.items()
        }

    def check_values(self, values: NDArray[Any], name: str) -> None:
        if values.shape[1] > MAX_CLASSES:
            raise InputError(
                f"{name} has {values.shape[1]:,} labels, and the limit is {MAX_CLASSES:,}. Leave "
                "out the rarest.",
                code="data.class-count",
            )
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            raise InputError(
                f"{name} must hold a 0 or 1 for each label. For one class per sample, leave out "
                "`task`.",
                code="data.bad-targets",
            )

    def stored(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(np.uint8)

    def strata(self, classes: Sequence[str]) -> list[str]:
        return [*classes, _NO_LABEL]

    def stratify(self, values: NDArray[Any]) -> Rows:
        counts = np.where(values > 0, values.sum(0), np.inf)
        return np.asarray(np.where(values.any(1), counts.argmin(1), values.shape[1]), np.int64)

    def decode(
        self, stored: NDArray[Any], names: Sequence[str], classes: Sequence[str]
    ) -> NDArray[Any]:
        wider = np.zeros((len(stored), len(classes)), np.float32)
        wider[:, matched(np.arange(len(names)), names, classes, "The data")] = stored
        return wider

    def describe_output(self, outputs: int) -> str:
        return f"one score for each of the {outputs} labels"

    def served(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def predicted(self, outputs: Tensor, classes: Sequence[str]) -> list[Any]:
        return [list(compress(classes, applies)) for applies in (outputs > 0).tolist()]


def _flags(table: Table, column: str) -> list[float]:
    flags: list[float] = []
    for chunk in table.chunks([column]):
        for place, name in zip(chunk.places, chunk.cells[column].map(cells.label), strict=True):
            if name is not None and name.lower() not in _FLAGS:
                raise InputError(
                    f"{table.at(place)}: `{table.spelled(column)}` is a label, so it must be 0 or "
                    f"1, not `{name:.40}`. Correct it, or leave the cell empty.",
                    code="data.bad-targets",
                )
            flags.append(np.nan if name is None else _FLAGS[name.lower()])
    return flags


def _add_lists(listing: Listing, columns: TargetColumns) -> None:
    """Add the targets from a column of lists to the listing.

    An empty cell means that no label applies. A cell such as `n/a` means that they are unknown.
    """
    rows: list[list[str] | None] = []
    for table, own in columns.items():
        for chunk in table.chunks(own):
            rows += chunk.cells[own[0]].map(_names_in) if own else [None] * len(chunk.places)
    known = np.array([row is not None for row in rows])
    lists = _split_at_spaces([row for row in rows if row is not None])
    names, notes = unified([name for row in lists for name in row], "label")
    where = next(
        f"`{table.spelled(own[0])}` of {table.name}" for table, own in columns.items() if own
    )
    classes, widths = sorted(set(names), key=natural_order), set(map(len, lists))
    if not 1 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{where} has {len(classes):,} different labels. Check data.label.",
            code="data.class-count",
        )
    if set(classes) <= {"0", "1"} and len(widths) == 1:  # a list of flags, or a single one
        values = np.array(names, float).reshape(len(lists), -1)
        classes = [str(at) for at in range(values.shape[1])]
    elif max(widths) == 1 and (joined := [at for at in classes if "," in at or ";" in at]):
        raise InputError(
            f"{where} has `{joined[0]:.40}`. Put `|` between the labels of a row.",
            code="data.bad-targets",
        )
    else:
        values = np.zeros((len(lists), len(classes)))
        index = {name: at for at, name in enumerate(classes)}
        owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        values[owners, [index[name] for name in names]] = 1
    listing.values = np.full((len(rows), len(classes)), np.nan, np.float32)
    listing.values[known], listing.classes = values, classes
    listing.notes += notes


def _split_at_spaces(lists: list[list[str]]) -> list[list[str]]:
    """Split cells such as `haze road`, if there are more kinds of cell than words in them."""
    kinds = {row[0] for row in lists if row}
    words = {word for kind in kinds for word in kind.split()}
    has_separator = any(len(row) > 1 for row in lists) or any({",", ";"} & {*at} for at in kinds)
    if has_separator or len(words) >= len(kinds):
        return lists
    return [row[0].split() if row else [] for row in lists]


def _names_in(cell: Any) -> list[str] | None:
    """Return the labels that a cell lists, or None if they are unknown."""
    if not cells.is_nested(cell) and cells.written(cell) and cells.label(cell) is None:
        return None
    parts = list(cell) if cells.is_nested(cell) else cells.written(cell).split("|")
    return list(filter(None, map(cells.name, parts)))
