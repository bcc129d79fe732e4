"""The rows of cohort.csv, from what the clients have said of themselves before round 1."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from fedpeel.data.preparation import Column
from fedpeel.data.statistics import ColumnSummary
from fedpeel.text import natural_order
from fedpeel.transport.population import ClientInfo, Population, spec_of

Row = dict[str, Any]


def cohort_rows(population: Population) -> Iterator[Row]:
    """Yield the rows of all clients together, and then each one's. Only a table has any."""
    if not population.preparation.columns:
        return
    yield from _rows(population, population.clients)
    for client in population.clients:
        yield from ({"client": client.name} | row for row in _rows(population, [client]))


def _rows(population: Population, clients: Sequence[ClientInfo]) -> Iterator[Row]:
    spec, columns = spec_of(population.preparation), population.preparation.columns
    has_outcomes = not (spec.continuous or spec.kind == "labels")  # their strata are no outcomes
    for split in clients[0].class_counts:
        counts: Counter[int] = Counter()
        for client in clients:
            counts.update(client.class_counts.get(split, {}))
        if counts.total():
            yield {"split": split, "kind": "all", "samples": counts.total()}
        for label in sorted(at for at in counts if at >= 0 and has_outcomes):
            level = population.strata[label]
            yield {"split": split, "kind": "outcome", "level": level, "samples": counts[label]}
    training = [client for client in clients if client.samples("train")]
    variables = [
        ("outcome", f"TARGET {at}", Column(name=name, kind="number"))
        for at, name in enumerate(population.classes if spec.continuous else ())
    ]
    variables += [("input", column.name, column) for column in columns]
    for kind, key, column in variables:
        if training and all(key in client.columns for client in training):
            place = {"split": "train", "kind": kind, "variable": column.name}
            yield from (place | row for row in _of(column, [at.columns[key] for at in training]))


def _of(column: Column, parts: Sequence[ColumnSummary]) -> Iterator[Row]:
    """Yield a column's row, and a row for each of its levels if every client has counted them."""
    total = reduce(ColumnSummary.joined, parts)
    row: Row = {"samples": total.count, "missing": total.missing}
    if column.kind == "number" and total.count:
        deviation = math.sqrt(total.squares / (total.count - 1)) if total.count > 1 else None
        row |= {"mean": total.mean, "sd": deviation}
    yield row
    if all(part.levels for part in parts if part.count):
        counts, aliases = Counter[str](), dict(column.aliases)
        for part in parts:
            for level, count in part.levels.items():
                counts[aliases.get(level, level)] += count
        for level in sorted(counts, key=natural_order):
            yield {"level": level, "samples": counts[level]}
