"""Finds the numbers that stand for a missing value, such as −9999."""

import re
from collections.abc import Mapping, Sequence

from fedpeel.data.tables.survey import Survey
from fedpeel.text import listed

Codes = tuple[tuple[str, float], ...]
"""Each code with the name of its column."""
_FAR = 3
"""How many times the range of a column's other values a code lies away from them, at least."""
_FEWEST_REPEATS = 3


def codes_in(surveys: Mapping[str, Sequence[Survey]], given: Sequence[float] | None) -> Codes:
    """Return the codes of these numeric columns: those that are `given`, or those that stand out.

    A negative code that stands out in one column also counts in the others, where it is the only
    negative value.
    """
    if given is not None:
        return tuple((name, code) for name in surveys for code in given)
    ends = {name: _ends(found) for name, found in surveys.items()}
    codes = {(name, code) for name, own in ends.items() for code in _standing_out(own)}
    negative = {code for _, code in codes if code < 0}
    for name, own in ends.items():
        values = sorted(own)
        if len(values) > 1 and values[0] in negative and values[1] >= 0:
            codes.add((name, values[0]))
    return tuple(sorted(codes))


def guesses(codes: Codes, given: Sequence[float] | None) -> list[str]:
    if not codes or given is not None:
        return []
    return ["missing: " + listed(f"{code:g} in `{name}`" for name, code in codes)]


def _ends(surveys: Sequence[Survey]) -> dict[float, int]:
    """Return how often each of a column's lowest and highest values occurs in all its files."""
    counts: dict[float, int] = {}
    for survey in surveys:
        for value, count in survey.ends.items():
            counts[value] = counts.get(value, 0) + count
    return counts


def _standing_out(ends: Mapping[float, int]) -> list[float]:
    values = sorted(ends)
    if len(values) < 3:
        return []
    low, *_, high = values
    found = []
    is_repeated = low.is_integer() and low <= -9 and ends[low] >= _FEWEST_REPEATS
    is_far = values[1] - low > _FAR * (high - values[1])
    if (_is_nines(low) and low < -99) or (is_far and (is_repeated or (low < 0 and _is_nines(low)))):
        found.append(values.pop(0))
    if high >= 99 and _is_nines(high) and high - values[-2] > _FAR * (values[-2] - values[0]) > 0:
        found.append(high)
    return found


def _is_nines(value: float) -> bool:
    return bool(re.fullmatch(r"-?99+(\.9+)?", f"{value:.12g}"))
