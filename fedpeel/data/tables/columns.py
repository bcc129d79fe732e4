"""Holds one column of a chunk of rows, so that each distinct value is interpreted only once."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedpeel.data.tables import cells

_PLAIN = r"^-?[0-9]{1,14}([.,][0-9]{1,14})?$"
_THOUSANDS = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SIMPLE = {pa.string(), pa.large_string(), pa.int32(), pa.int64(), pa.float32(), pa.float64()}


class Cells:
    """The cells of one column, as their distinct values and each row's index among those."""

    def __init__(self, column: Any) -> None:
        """Take an Arrow array or a list. Cells of mixed or nested types all count as distinct."""
        if isinstance(column, list) and {*map(type, column)} in ({str}, {int}, {float}):
            with suppress(UnicodeError, OverflowError):
                column = pa.array(column)
        self.codes: NDArray[Any] = np.arange(len(column))
        """Each row's index among the distinct values, which are in order of appearance."""
        if not isinstance(column, list) and column.type in _SIMPLE:
            encoded = pa.chunked_array(column).combine_chunks().dictionary_encode("encode")
            column, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        elif not isinstance(column, list):
            column = column.to_pylist()
        self._distinct = column

    def distinct(self, chosen: NDArray[Any]) -> list[Any]:
        """Return the distinct values at these indices."""
        if isinstance(self._distinct, list):
            return [self._distinct[at] for at in chosen]
        return list(self._distinct.take(chosen).to_pylist())

    def map(self, rule: Callable[[Any], Any]) -> list[Any]:
        """Return the rule's result for each row, calling it once per distinct value."""
        results = list(map(rule, self.distinct(np.arange(len(self._distinct)))))
        return [results[code] for code in self.codes.tolist()]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.distinct(self.codes))

    @property
    def readings(self) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """For each distinct value: whether it is present, and its two `cells.readings` or NaN.

        A censored value is read as its limit.
        """
        return self._read[:2]

    @property
    def censored(self) -> NDArray[np.bool_]:
        """Whether each distinct value is censored, such as `<5`."""
        return self._read[2]

    @property
    def percentages(self) -> NDArray[np.bool_]:
        """Whether each distinct value has a percent sign."""
        return self._read[3]

    def numbers(self, mark: int, fractions: bool) -> NDArray[np.float64]:
        """Return each row's number under the reading at `mark`. With `fractions`, 45% is 0.45."""
        values = self.readings[1][:, mark]
        return np.where(self.percentages & fractions, values / 100, values).take(self.codes)

    @cached_property
    def _read(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]:
        column, count = self._distinct, len(self._distinct)
        present, values = np.zeros(count, bool), np.full((count, 2), np.nan)
        if not isinstance(column, list) and column.type in (pa.string(), pa.large_string()):
            present, plain = _plain_readings(column)
            values[present] = plain
        elif not isinstance(column, list):
            numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
            present = np.abs(numbers) < cells.TOO_LARGE
            values[present] = numbers[present, None]
        others = np.flatnonzero(~present)
        censored, percentages = np.zeros((2, count), bool)
        for at, cell in zip(others, self.distinct(others), strict=True):
            found = cells.readings(cell)
            if found == (None, None) and (limit := cells.limit(cell)):
                found, censored[at] = cells.readings(limit), True
            present[at], values[at] = found is not None, found or np.nan
            percentages[at] = isinstance(cell, str) and ("%" in cell or "％" in cell)
        return present, values, censored, percentages


def _plain_readings(texts: Any) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return which texts are digits with at most one mark, and the readings of those.

    This is a vectorised shortcut that agrees with `cells.readings`.
    """
    import pyarrow.compute as pc  # slow to import, and most processes only open the cache

    plain = np.array(pc.match_substring_regex(texts, _PLAIN).fill_null(False))
    texts = texts.filter(plain)
    decimal = pc.cast(pc.replace_substring(texts, ",", "."), pa.float64()).to_numpy()
    thousands = np.array(pc.match_substring_regex(texts, _THOUSANDS))
    grouped = np.where(thousands, np.round(decimal * 1000), np.nan)
    others = [np.array(pc.match_substring(texts, mark)) for mark in ",."]
    return plain, np.stack([np.where(other, grouped, decimal) for other in others], 1)
