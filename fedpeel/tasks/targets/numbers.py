"""One or more quantities per sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data.request import TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows
from fedpeel.data.tables import missing
from fedpeel.data.tables.remarks import percent_doubts
from fedpeel.data.tables.survey import DECIMALS, Survey, decimal_marks, survey
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.vectors import Vector
from fedpeel.text import listed

_BINS = 5


class Numbers(Vector):
    """Each sample has quantities to predict. The strata are the quintiles of the first one."""

    kind = "numbers"
    continuous = True
    has_probabilities = False
    output_noun = "target"
    description = "numbers to predict"

    def parse(
        self, listing: Listing, columns: TargetColumns, settings: DataSettings
    ) -> Mapping[Table, NDArray[Any]]:
        surveys = {table: survey(table, own) for table, own in columns.items()}
        if not settings.percent:
            listing.doubts += percent_doubts(next(iter(columns.values())), surveys.values())
        parsed = {table: _numbers(table, own, settings) for table, own in surveys.items()}
        for at, column in enumerate(next(iter(surveys.values()))):
            found = {column: [list(own.values())[at] for own in surveys.values()]}
            codes = missing.codes_in(found, settings.missing)
            listing.guesses += missing.guesses(codes, settings.missing)
            for values in parsed.values():
                values[np.isin(values[:, at], [code for _, code in codes]), at] = np.nan
        return parsed

    def column_names(self, width: int) -> list[str]:
        return ["target"] if width == 1 else super().column_names(width)

    def strata(self, classes: Sequence[str]) -> list[str]:
        return [f"quintile {number}" for number in range(1, _BINS + 1)]

    def stratify(self, values: NDArray[Any]) -> Rows:
        edges = np.quantile(values[:, 0], np.arange(1, _BINS) / _BINS)
        return np.searchsorted(edges, values[:, 0]).astype(np.int64)

    def sort_key(self, stored: NDArray[Any], rows: Rows) -> NDArray[Any]:
        return np.asarray(stored[rows, 0])

    def check_outputs(self, own: Sequence[str], classes: Sequence[str], source: str) -> None:
        """Accept columns of any name, if there are as many as the model predicts."""
        if len(own) != len(classes):
            raise InputError(
                f"The model predicts {listed(classes)}, but {source} has {listed(own)}. "
                "Name the columns with data.label.",
                code="data.bad-targets",
            )

    def describe_output(self, outputs: int) -> str:
        return f"one number for each of the {outputs} targets"

    def served(self, outputs: Tensor) -> Tensor:
        return outputs

    def predicted(self, outputs: Tensor, classes: Sequence[str]) -> list[Any]:
        return outputs.squeeze(1).tolist()


def _numbers(
    table: Table, surveys: Mapping[str, Survey], settings: DataSettings
) -> NDArray[np.float64]:
    """Return the surveyed columns. A censored value such as `<5` is refused as a target."""
    for column, found in surveys.items():
        if wrong := found.no_number or found.beyond:
            place, cell = wrong
            raise InputError(
                f"{table.at(place)}: `{cell:.40}` is not a number, and "
                f"`{table.spelled(column)}` is to be predicted. Correct it, leave the cell empty, "
                "or name another column with data.label.",
                code="data.bad-targets",
            )
    marks = decimal_marks(table, surveys, list(surveys), settings.decimal)
    fractions = settings.percent == "fraction"
    chunks = (
        [own.numbers(DECIMALS.index(marks[at]), fractions) for at, own in chunk.cells.items()]
        for chunk in table.chunks(surveys)
    )
    return np.concatenate([np.column_stack(each) for each in chunks])
