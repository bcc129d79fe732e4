"""The time to an event, which may be censored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data import codings, labels
from fedpeel.data.request import Encoded, SourceSettings, TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables import cells, follow_up
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.numbers import Numbers
from fedpeel.tasks.targets.vectors import Vector
from fedpeel.text import counted, listed, natural_order

_OUTPUT = "log relative risk"
_MOST_KINDS_OF_EVENT = 10


class TimeToEvent(Vector):
    """Each sample has a time, and 1 if its event occurred then or 0 if it was censored.

    Until `usable` has interpreted them, a listing has the events as they are written in `labels`.
    """

    kind = "survival"
    timed = True
    has_probabilities = False
    output_noun = "output"
    description = "times and events"
    unsuited_keys = ("classes",)

    def read_columns(
        self, listing: Listing, columns: TargetColumns, main: Table, settings: DataSettings
    ) -> None:
        if any(len(own) not in (0, 2) or len(set(own)) < len(own) for own in columns.values()):
            raise InputError(
                "task=survival needs two columns: set data.label=[TIME,EVENT].",
                code="data.bad-setting",
            )
        listing.how_to_label = (
            "Name their columns with data.label=[TIME,EVENT]: there are "
            f"{listed(map(main.spelled, main.columns), 12)}."
        )
        listing.labels = [
            name for table, own in columns.items() for name in _event_names(table, own, settings)
        ]
        super().read_columns(listing, columns, main, settings)
        if listing.values is not None:
            codes = labels.numbered(listing.labels)[1]
            listing.values[:, 1] = np.where(codes < 0, np.nan, codes)

    def parse(
        self, listing: Listing, columns: TargetColumns, settings: DataSettings
    ) -> Mapping[Table, NDArray[Any]]:
        """Return each table's times, beside a column that `read_columns` fills."""
        first = {table: own[:1] for table, own in columns.items()}
        times = Numbers().parse(listing, first, settings)
        return {table: np.pad(own, ((0, 0), (0, 1))) for table, own in times.items()}

    def check_values(self, values: NDArray[Any], name: str) -> None:
        if values.shape[1] != 2:
            raise InputError(
                f"{name} must hold two numbers for each sample: the time, and then 1 for an event "
                "or 0 if it is censored.",
                code="data.bad-targets",
            )

    def column_names(self, width: int) -> list[str]:
        return ["time", "event"]

    def usable(self, listing: Listing, settings: SourceSettings) -> Rows:
        if settings.study and settings.study.label.classes:
            raise InputError(
                "task=survival has no classes. Let the schema have `label.column = [TIME, EVENT]` "
                "and no `label.classes`.",
                code="data.bad-schema",
            )
        if listing.values is not None:
            listing.values[:, 1] = _events(listing, listing.values[:, 1], settings)
        rows = super().usable(listing, settings)
        assert listing.values is not None
        times, events = listing.values[rows].T
        if len(negative := rows[times < 0]):
            value = listing.values[negative[0], 0]
            raise InputError(
                f"{settings.name} has {counted(len(negative), 'negative time')}, such as {value:g} "
                f"for {listing.ids[negative[0]]}. A time counts from the start of follow-up. "
                f"Correct it, or if it means unknown, set data.missing=[{value:g}].",
                code="data.bad-targets",
            )
        trained = np.array(listing.splits)[rows] == "train"
        if not settings.part and trained.any() and not events[trained].any():
            raise InputError(
                f"{settings.name} has no event to learn from: all its training samples are "
                "censored. Check data.label=[TIME,EVENT], and that 1 marks an event.",
                code="data.no-events",
            )
        if events.all():
            listing.notes.append("No sample is censored: each is read as having had its event.")
        return rows

    def encode(
        self,
        file: Path,
        listing: Listing,
        rows: Rows,
        sides: tuple[int, ...],
        settings: SourceSettings,
    ) -> Encoded:
        strata = super().encode(file, listing, rows, sides, settings).strata
        return Encoded([_OUTPUT], strata, self.column_names(2))

    def stored(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.column_stack([_kept_apart(values[:, 0]), values[:, 1].astype(np.float32)])

    def decode(
        self, stored: NDArray[Any], names: Sequence[str], classes: Sequence[str]
    ) -> NDArray[Any]:
        return stored.astype(np.float32)

    def strata(self, classes: Sequence[str]) -> list[str]:
        return ["censored", "event"]

    def stratify(self, values: NDArray[Any]) -> Rows:
        return values[:, 1].astype(np.int64)

    def sort_key(self, stored: NDArray[Any], rows: Rows) -> NDArray[Any]:
        return np.asarray(stored[rows, 1])

    def target_shape(self, outputs: int, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (2,)

    def describe_output(self, outputs: int) -> str:
        return f"one number, the {_OUTPUT}"

    def served(self, outputs: Tensor) -> Tensor:
        return outputs

    def predicted(self, outputs: Tensor, classes: Sequence[str]) -> list[Any]:
        return outputs[:, 0].tolist()


def _event_names(table: Table, columns: Sequence[str], settings: DataSettings) -> list[str | None]:
    """Return each row's event as it is written, or None where it is missing."""
    if not columns:
        return [None for chunk in table.chunks([]) for _ in chunk.places]
    column, names = columns[1], list[str | None]()
    for chunk in table.chunks([column]):
        names += Cells(table.names(chunk, column)).map(cells.label)
    if not settings.recode and follow_up.may_be_reversed(column, filter(None, set(names))):
        raise InputError(
            f"By its name, `{table.spelled(column)}` of {table.name} may mark the samples without "
            "an event. Say what its values mean, as in data.recode=[1:censored,0:event] or "
            "data.recode=[1:event,0:censored].",
            code="data.ambiguous",
        )
    return names


def _events(listing: Listing, numbers: NDArray[Any], settings: SourceSettings) -> list[float]:
    """Return 1 for each event, 0 for each censored sample, and NaN where that is unknown."""
    if not any(listing.labels):  # arrays and samples have only numbers
        listing.labels = [cells.label(number) for number in numbers.tolist()]
    columns = listing.classes
    codings.recode(listing, settings, settings.part)
    listing.classes = columns
    names = sorted(set(filter(None, listing.labels)), key=natural_order)
    meanings = {name: follow_up.event_in(name) for name in names if cells.label(name)}
    if unknown := [name for name, meaning in meanings.items() if meaning is None]:
        raise InputError(
            f"The events of {settings.name} are written as {listed(names, 6)}. "
            f"{_cure(names, unknown[0])}",
            code="data.bad-targets",
        )
    known: dict[str | None, Any] = dict(meanings.items())
    return [known.get(name, np.nan) for name in listing.labels]


def _cure(names: list[str], unknown: str) -> str:
    """Return what to do about events with these names, of which one has no known meaning."""
    if len(names) > _MOST_KINDS_OF_EVENT:
        return "Give the time first and the event second, as in data.label=[TIME,EVENT]."
    if set(names) <= {"1", "2"}:
        return "Either could be the event. If 2 is, as in R, set data.recode=[1:censored,2:event]."
    advice = (
        f"Say what `{unknown:.40}` means with data.recode=[{unknown:.40}:event], or with "
        "`censored` or `na` in place of `event`."
    )
    if len(names) > 2:
        advice += " Of competing risks, call one the event and the others censored."
    return advice


def _kept_apart(times: NDArray[Any]) -> NDArray[np.float32]:
    """Return times that are not negative in float32, with the same order and the same ties.

    Where two would round to one number, the later takes the next float.
    """
    distinct, places = np.unique(np.abs(times), return_inverse=True)
    bits, steps = distinct.astype(np.float32).view(np.int32), np.arange(len(distinct))
    rising = np.maximum.accumulate(bits - steps) + steps
    return np.asarray(rising.astype(np.int32).view(np.float32)[places])
