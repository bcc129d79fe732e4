"""What a user is told of the cells that gave a model nothing."""

from collections.abc import Collection, Mapping

from fedpeel.data.preparation import Preparation
from fedpeel.data.tables.records import Categories
from fedpeel.data.tables.survey import Survey
from fedpeel.text import listed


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
