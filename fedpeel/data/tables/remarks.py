"""What a user is told of the cells that are missing, unknown or spelled in several ways."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from fedpeel.data.preparation import Preparation
from fedpeel.data.tables import cells
from fedpeel.data.tables.records import Categories
from fedpeel.data.tables.survey import Survey
from fedpeel.text import listed

Name = TypeVar("Name", str, str | None)
_USUAL_AT_LEAST = 3


def unified(names: Sequence[Name], kind: str) -> tuple[list[Name], list[str]]:
    """With the commonest spelling of each name, and notes."""
    counts = Counter(name for name in names if name)
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        commonest.setdefault(cells.loosely(name), name)
    usual = {name: commonest[cells.loosely(name)] for name in counts}
    changed = listed(f"`{name}` as `{own}`" for name, own in usual.items() if name != own)
    notes = [f"Read as one {kind}: {changed}."] * bool(changed)
    totals = Counter(usual[name] for name in counts.elements())
    single = [name for name, count in totals.items() if count == 1]
    if single and 2 * len(single) < len(totals) and max(totals.values()) >= _USUAL_AT_LEAST:
        notes.append(f"Only one row has the {kind} {listed(single)}. Is that a slip?")
    return [usual[name] if name else name for name in names], notes


def missing_note(layout: Preparation, surveys: Collection[Mapping[str, Survey]]) -> list[str]:
    counts = {
        column.name: sum(own[column.name].missing for own in surveys) for column in layout.columns
    }
    gaps = listed((f"{count:,} in {name}" for name, count in counts.items() if count), 20)
    note = f"Missing values: {gaps}. A number becomes the training rows' mean, a category none."
    return [note] * bool(gaps)


def unknown_note(preparation: Preparation, categories: Categories) -> list[str]:
    unknown = listed(
        f"{column.name} ({listed(new, 3)})"
        for column in preparation.columns
        if (new := sorted({*categories.get(column.name, ())} - {*column.categories}))
    )
    return [f"Categories that training did not see count as none: {unknown}."] * bool(unknown)
