"""Writes the notes on cells that are missing, unknown or spelled in several ways."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from fedpeel.data.preparation import Preparation
from fedpeel.data.tables import cells
from fedpeel.data.tables.records import Categories
from fedpeel.data.tables.survey import Survey
from fedpeel.errors import InputError
from fedpeel.text import listed

Name = TypeVar("Name", str, str | None)
_USUAL_AT_LEAST = 3
_MOST_FRACTION = 2
"""The largest plain number that may be a share. A share of a norm can be over 100%."""


def unified(names: Sequence[Name], kind: str) -> tuple[list[Name], list[str]]:
    """Return the names with the commonest spelling of each, and notes on changes and rare names."""
    counts = Counter(name for name in names if name)
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        commonest.setdefault(cells.loosely(name), name)
    usual = {name: commonest[cells.loosely(name)] for name in counts}
    changed = listed(f"`{name}` as `{own}`" for name, own in usual.items() if name != own)
    notes = [f"Read as one {kind}: {changed}."] if changed else []
    totals = Counter(usual[name] for name in counts.elements())
    single = [name for name, count in totals.items() if count == 1]
    if single and 2 * len(single) < len(totals) and max(totals.values()) >= _USUAL_AT_LEAST:
        notes.append(f"Only one row has the {kind} {listed(single)}. Is that a typing error?")
    return [usual[name] if name else name for name in names], notes


def cell_notes(layout: Preparation, surveys: Collection[Mapping[str, Survey]]) -> list[str]:
    """Return notes on missing and censored values. `surveys` has one entry per table."""
    counts = {
        column.name: sum(own[column.name].missing for own in surveys) for column in layout.columns
    }
    gaps = listed((f"{count:,} in {name}" for name, count in counts.items() if count), 20)
    notes = []
    if gaps:
        notes.append(
            f"Missing values: {gaps}. A missing number becomes the training rows' mean, and a "
            "missing category matches no category."
        )
    numeric = [column.name for column in layout.columns if column.kind == "number"]
    censored = listed(
        f"{sum(own[name].censored for own in surveys):,} in {name} (such as `{example[1]}`)"
        for name in numeric
        if (example := next(filter(None, (own[name].beyond for own in surveys)), None))
    )
    if censored:
        notes.append(
            f"Censored values count as their limit: {censored}. For codes, set data.categorical."
        )
    return notes


def percent_doubts(
    columns: Sequence[str], surveys: Collection[Mapping[str, Survey]]
) -> list[InputError]:
    """Return a doubt for each column that mixes percentages such as 45% with fractions."""
    doubts = []
    for name in columns:
        found = [own[name] for own in surveys if name in own]
        percentage = next((each.percentage for each in found if each.percentage), None)
        fraction = next((each.fraction for each in found if each.fraction), None)
        if percentage and fraction and max(each.largest_plain for each in found) <= _MOST_FRACTION:
            message = (
                f"`{name}` has `{percentage[1]}` beside `{fraction[1]}`. If 45% is 0.45 there, set "
                "data.percent=fraction. If it is 45, set data.percent=number."
            )
            doubts.append(InputError(message, code="data.ambiguous"))
    return doubts


def unknown_note(preparation: Preparation, categories: Categories) -> list[str]:
    """Return a note on the categories that the model did not see in training."""
    unknown = listed(
        f"{column.name} ({listed(new, 3)})"
        for column in preparation.columns
        if (new := sorted({*categories.get(column.name, ())} - column.positions.keys()))
    )
    if not unknown:
        return []
    return [f"Categories that training did not see count as none: {unknown}."]
