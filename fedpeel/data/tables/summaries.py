"""Tells rows of sums and means from samples, by their values as well as by their first word."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat

from fedpeel.data.tables import cells

Row = tuple[int, list[str]]
"""A row's place in the file, and its cells."""

_SUM = r"(sub-?)?totals?|sum|summe|gesamt\w*|totale|totaal"
_TOTAL = re.compile(rf"(\S+ ){{0,3}}({_SUM})(( \S+){{1,3}}|:)?", re.I)
_STATISTIC = re.compile(
    rf"((grand |overall )?({_SUM}|average|avg|mean)|mittelwert|moyenne|media|median|mode|count"
    r"|n|min(imum)?|max(imum)?|sd|std|std?\.? ?dev|standard deviation|variance|[257][05]%)[.:]?",
    re.I,
)
_LONGEST_WORD = 60
_FIRST_ROWS = 50
_LAST_ROWS = 12
_ENOUGH_FOR_A_SUM = 10


@dataclass
class _Column:
    """What one column holds in the samples so far."""

    blanks: int = 0
    numbers: int = 0
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    total: float = 0.0
    subtotal: float = 0.0
    """The sum since the last summary row."""
    statistics: set[str] = field(default_factory=set)
    """Its values that could also name a statistic, such as `n` for no."""

    def add(self, cell: str) -> None:
        if len(cell) <= _LONGEST_WORD and _STATISTIC.fullmatch(cell.strip()):
            self.statistics.add(cell.strip())
        if not cell.strip():
            self.blanks += 1
        if (value := _value(cell)) is not None:
            self.numbers += 1
            self.low, self.high = min(self.low, value), max(self.high, value)
            self.whole = self.whole and value.is_integer()
            self.total += value
            self.subtotal += value


class _Above:
    """The samples above a row. They are read a second time, and only if a row is in doubt."""

    def __init__(self, rows: Iterator[Row], passed: list[int]) -> None:
        self._rows, self._passed, self._next = rows, passed, next(rows, None)
        self._columns = [_Column() for _ in self._next[1]] if self._next else []

    def beside(self, place: int, row: list[str]) -> list[tuple[_Column, str]]:
        """Return each cell of a row, paired with what its column holds above `place`."""
        while self._next and self._next[0] < place:
            for column, cell in zip(self._columns, chain(self._next[1], repeat("")), strict=False):
                if self._passed[-1:] == [self._next[0]]:
                    column.subtotal = 0
                else:
                    column.add(cell)
            self._next = next(self._rows, None)
        return list(zip(self._columns, chain(row, repeat("")), strict=False))


def without_summaries(rows: Callable[[], Iterator[Row]], passed: list[int]) -> Iterator[Row]:
    """Yield the rows that are samples, and add the places of summary rows to `passed`."""
    above, first = _Above(rows(), passed), [row for _, row in islice(rows(), _FIRST_ROWS)]

    def samples(some: Iterator[Row]) -> Iterator[Row]:
        for place, row in some:
            if _says(_TOTAL, row) and _has_the_sums(above.beside(place, row)):
                passed.append(place)
            else:
                yield place, row

    def all_but_the_last() -> Iterator[Row]:
        for each in rows():
            last.append(each)
            if len(last) > _LAST_ROWS:
                yield last.popleft()

    last: deque[Row] = deque()
    yield from samples(all_but_the_last())
    below: list[Row] = []
    while last and _says(_STATISTIC, last[-1][1]):
        below.insert(0, last.pop())
    wordless = last.pop() if last and not below and _is_large(last[-1][1], first[:-1]) else None
    yield from samples(iter(last))
    if wordless and _has_the_sums(above.beside(*wordless)):
        passed.append(wordless[0])
    elif wordless:
        yield wordless
    # A minimum looks like a sample, so it goes with a total or a mean beside it.
    pairs = [above.beside(below[0][0], row) for _, row in below]
    words = [_first_word(row) for _, row in below]
    # A word that other rows begin with too is a value, unless it is that of the subtotals.
    is_value = [
        not _says(_TOTAL, row)
        and (words.count(word) > 1 or any(word in at.statistics for at, _ in own))
        for (_, row), word, own in zip(below, words, pairs, strict=True)
    ]
    odd = [_is_odd(own) and not value for own, value in zip(pairs, is_value, strict=True)]
    start = odd.index(True) if any(odd) else len(below)
    while start and any(odd) and not (is_value[start - 1] or _says(_TOTAL, below[start - 1][1])):
        start -= 1
    yield from below[:start]
    passed += [place for place, _ in below[start:]]


def _says(pattern: re.Pattern[str], row: list[str]) -> bool:
    """Return whether the first filled cell of a row matches the pattern."""
    word = _first_word(row)
    return len(row) > 1 and len(word) <= _LONGEST_WORD and bool(pattern.fullmatch(word))


def _first_word(row: list[str]) -> str:
    return (row[0] or next(filter(None, row), "")).strip()


def _is_large(row: list[str], first: list[list[str]]) -> bool:
    """Return whether all numbers of a row exceed those of the first rows.

    Such a row may be a sum that is labelled in another language, or not at all.
    """
    own = {at: abs(value) for at, value in enumerate(map(_value, row)) if value is not None}
    others = (
        abs(_value(cell) or 0) >= own[at]
        for each in first
        for at, cell in enumerate(each)
        if at in own
    )
    return len(own) > 1 and len(first) >= _ENOUGH_FOR_A_SUM and not any(others)


def _numbers(pairs: list[tuple[_Column, str]]) -> list[tuple[_Column, float]]:
    return [
        (own, value) for own, cell in pairs if own.numbers and (value := _value(cell)) is not None
    ]


def _has_the_sums(pairs: list[tuple[_Column, str]]) -> bool:
    """Return whether a row's numbers are the totals or subtotals of their columns."""
    numbers = _numbers(pairs)
    return any(not own.low <= value <= own.high for own, value in numbers) and all(
        any(
            math.isclose(value, each, rel_tol=1e-3, abs_tol=1e-6)
            for each in (own.total, own.subtotal)
        )
        for own, value in numbers
    )


def _is_odd(pairs: list[tuple[_Column, str]]) -> bool:
    """Return whether a row has gaps where no sample has one, or numbers unlike the samples'."""
    full, numbers = [(own, cell.strip()) for own, cell in pairs if not own.blanks], _numbers(pairs)
    gaps = [own for own, cell in full if not cell]
    beyond = sum(not own.low <= value <= own.high for own, value in numbers)
    return (
        any(not own.numbers for own in gaps)
        or 2 * len(gaps) >= len(full) > 0
        or 2 * beyond > len(numbers)
        or any(own.whole and not value.is_integer() for own, value in numbers)
    )


def _value(cell: str) -> float | None:
    if cell.isascii() and cell.replace(".", "", 1).isdigit() and len(cell) < _LONGEST_WORD // 2:
        return float(cell)
    point, comma = cells.readings(cell) or (None, None)
    return comma if point is None else point
