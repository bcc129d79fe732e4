"""Finds every way in which a table differs from a study's schema."""

from collections.abc import Iterator

import numpy as np

from fedpeel.data import codings
from fedpeel.data.preparation import Column, Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.schema import Schema, Variable
from fedpeel.data.source import Listing
from fedpeel.data.tables import cells, missing
from fedpeel.data.tables.conversions import Conversions
from fedpeel.data.tables.records import Recorder
from fedpeel.data.tables.roles import domain_column
from fedpeel.data.tables.survey import survey
from fedpeel.data.tables.table import Table
from fedpeel.text import counted, listed


def layout_of(columns: dict[str, Variable], settings: SourceSettings) -> Preparation:
    """Return the unfitted preparation of these columns. Nothing in it is guessed from the data."""
    unfitted = tuple(
        Column(name=name, kind="number" if variable.range else "category")
        for name, variable in columns.items()
    )
    numbers = {name: () for name, variable in columns.items() if variable.range}
    codes = missing.codes_in(numbers, settings.missing or ())
    layout = Preparation.of_table(unfitted, (), None, settings.decimal)
    return layout.model_copy(update={"percent": settings.percent, "missing": codes})


def mismatches(table: Table, site: str, schema: Schema, settings: SourceSettings) -> Iterator[str]:
    """Yield a sentence for each mismatch that is left after the settings' conversions."""
    labels, label = list(map(cells.key, schema.label.column)), schema.label
    wanted = dict(schema.columns)
    if label.range:
        ranged = labels[:1] if settings.target.timed else labels
        wanted |= dict.fromkeys(ranged, Variable(range=label.range, unit=label.unit))
    there = table.columns.keys() - map(cells.key, settings.drop or ())
    if absent := [name for name in dict.fromkeys([*labels, *wanted]) if name not in there]:
        spare = [table.spelled(at) for at in table.columns if at not in {*labels, *wanted}]
        yield (
            f"It lacks {listed((f'`{name}`' for name in absent), 100)}. Map its own names with "
            f"data.columns=[OLD:NEW]. Its other columns: {listed(spare, 30) or 'none'}."
        )
    surveys = survey(table, [name for name in wanted if name in there])
    usable = {}
    for name, found in surveys.items():
        if wanted[name].range and found.no_number:
            place, cell = found.no_number
            yield f"`{name}` must hold numbers, but {table.unit} {place} has `{cell:.40}`."
        else:
            usable[name] = wanted[name]
    sites = table.sites(domain_column(table, settings), site)  # a conversion may be for one only
    if usable:
        yield from _on_values(table, usable, sites, settings)
    if label.classes and labels and labels[0] in there and settings.target.is_class:
        names = [
            cells.label(name)
            for chunk in table.chunks(labels[:1])
            for name in table.names(chunk, labels[0])
        ]
        listing = Listing(
            ids=sites, labels=names, splits=(), read=lambda _: iter(()), domains=sites
        )
        codings.recode(listing, settings, part=True)
        yield from schema.on_classes(sorted(set(filter(None, listing.labels))))


def _on_values(
    table: Table, columns: dict[str, Variable], sites: list[str], settings: SourceSettings
) -> Iterator[str]:
    recorder = Recorder(layout_of(columns, settings))
    conversions = Conversions(recorder, settings, sites, part=True, lenient=True)
    blocks, first = [], 0
    for _, records in recorder.records(table, recorder.survey(table), ()):
        blocks.append(conversions.apply(records, first)["values"])
        first += len(records)
    for (name, variable), values in zip(columns.items(), np.concatenate(blocks).T, strict=True):
        values = values[~np.isnan(values)]
        if variable.range:
            low, high = variable.range
            if outside := int(((values < low) | (values > high)).sum()):
                yield (
                    f"`{name}` must be from {low:g} to {f'{high:g} {variable.unit}'.strip()}, but "
                    f"runs from {values.min():g} to {values.max():g}, with "
                    f"{counted(outside, 'value')} outside. Convert it with "
                    f"data.scale=[{name}:FACTOR], or name codes in data.missing."
                )
            continue
        held = [recorder.categories[name][int(code)] for code in np.unique(values)]
        known = variable.column(name).categories
        if unknown := [category for category in held if category not in known]:
            yield (
                f"`{name}` has {listed(unknown, 12)}, but the schema has {listed(known, 12)}. Map "
                f"them with data.rename=[{name}/OLD:NEW]."
            )
