"""Points out columns that could have had a role, and of inputs that give the label away."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.request import SourceSettings
from fedpeel.data.source import Listing
from fedpeel.data.tables import cells, features, follow_up, pictures
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.roles import Roles, split_in, words_of
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.randomness import stream
from fedpeel.text import listed

Sample = dict[str, list[Any]]
"""The cells of some rows, by column."""

_WORDS = {
    "label": {"label", "labels", "class", "target", "outcome", "diagnosis", "sentiment", "dx"},
    "sites": {"domain", "site", "hospital", "clinic", "center", "centre", "institution", "client"}
    | {"facility", "silo"},
    "split": {"split", "fold", "subset", "partition", "train", "holdout"},
}
_VAGUE_LABELS = {"outcome", "diagnosis", "sentiment", "dx"}
"""Names of which none is more likely than another to be the label's."""
_MOST_UNUSED_NUMBERS = 3
_KEYS = {"label": "data.label", "sites": "data.domain", "split": "data.split"}
_MOST_ROWS, _MOST_CELLS = 2_000, 500_000
_MOST_TARGETS = 20
_FEWEST_IN_A_BLOCK = 10
_FEWEST_ERRORS = 10
_ERRORS_LEFT = {True: 0.02, False: 0.002}
"""The share of a constant guess's errors that a telling input leaves, for classes or not."""


def add_doubts(
    listing: Listing, roles: Mapping[Table, Roles], main: Table, settings: SourceSettings
) -> None:
    """Add to the listing which columns were guessed, and notes on what may be wrong."""
    own = roles[main]
    settled = set(map(cells.key, settings.categorical or ()))
    free = [name for name in own.rest if name not in settled]
    rows, sample = _sample(roles, len(listing.ids), free)
    values = {name: list(map(cells.category, column)) for name, column in sample.items()}
    inputs = (
        {column.name: column.kind for column in listing.layout.columns} if listing.layout else {}
    )
    columns = {"label": own.label, "sites": own.domain, "split": own.split}
    given = {
        "label": settings.label or settings.study,
        "sites": settings.domain,
        "split": settings.split,
    }
    decided = {"sites": bool(listing.domains), "split": len(set(listing.splits)) > 1}
    if settings.target.timed:
        del columns["label"]
        _add_for_follow_up(listing, own, inputs, main, settings)
    elif not (settings.features or settings.study):
        _point_to_survival(listing, own, inputs, values, main)
    for role, column in columns.items():
        if given[role]:
            continue
        others = [name for name in values if _could_be(role, name, values[name], main, settings)]
        rivals = others
        if role == "sites" and not decided[role]:
            rivals = others + _in_blocks(values, others)
        guess = f"{role}: `{main.spelled(column)}`" if column else f"{role}: none"
        if rivals and (column or not decided.get(role)):
            listing.guesses.append(f"{guess} (or {_quoted(main, rivals)})")
        elif column:
            listing.guesses.append(guess)
        # A rival that is not an input does no harm, unless nothing has its role.
        filled = column or decided.get(role)
        if doubted := [name for name in others if name in inputs or not filled]:
            note = _note(role, column, doubted, inputs, main)
            if role == "label" and {column, *doubted} <= _VAGUE_LABELS:
                listing.doubts.append(InputError(note, code="data.ambiguous"))
            else:
                listing.notes.append(note)
    if main.headerless and not settings.labels and own.label:
        listing.notes.append(
            f"{main.name} has no header, so its last column is taken as the label. "
            f"Confirm or change that with data.label={own.label}."
        )
    if own.image and not settings.image:
        listing.guesses.append(f"image: `{main.spelled(own.image)}`")
    if listing.layout:
        if listing.layout.text and not settings.text:
            listing.guesses.append(f"text: {_quoted(main, listing.layout.text, 8)}")
            listing.doubts += _displaced_numbers(main, listing.layout.text, sample, inputs)
        listing.notes += _unread_images_note(main, sample, inputs)
    used = {name: sample[name] for name in sample if name in inputs}
    telling = _telling(used, inputs, listing, rows)
    if not telling:
        return
    message = (
        f"An input alone predicts the label: {_quoted(main, telling)}. If it would not be known at "
        "the time of a prediction, name it in data.drop. If it would, list the inputs in "
        "data.features."
    )
    # A measurement may well decide the label. Another label, or the same in other words, may not.
    classes = len(set(filter(None, (listing.labels[row] for row in rows))))
    if any(
        _WORDS["label"].intersection(words_of(name)) or len({*values[name]} - {None}) == classes
        for name in telling
    ):
        listing.doubts.append(InputError(message, code="data.ambiguous"))
    else:
        listing.notes.append(message)


def _add_for_follow_up(
    listing: Listing, roles: Roles, inputs: Collection[str], table: Table, settings: SourceSettings
) -> None:
    """Add which columns were taken as time and event, and a note on inputs with such names."""
    if not settings.labels:
        pairs = zip(("time", "event"), roles.labels, strict=False)
        listing.guesses += [f"{role}: `{table.spelled(column)}`" for role, column in pairs]
    others = follow_up.times_among(inputs) + follow_up.events_among(inputs)
    if others and not (settings.features or settings.study):
        listing.notes.append(
            f"Inputs that are named like an outcome: {_quoted(table, others)}. Name in data.drop "
            "any that is not known at the start of follow-up."
        )


def _point_to_survival(
    listing: Listing,
    roles: Roles,
    inputs: Mapping[str, str],
    values: Mapping[str, list[str | None]],
    table: Table,
) -> None:
    """Suggest task=survival for a time and an event, and doubt predicting one from the other."""

    def has_two_values(column: str) -> bool:
        if column in values:
            return len(set(filter(None, values[column]))) == 2
        return listing.values is not None or len(set(filter(None, listing.labels))) == 2

    columns = [*roles.labels, *values]
    times = [at for at in follow_up.times_among(columns) if inputs.get(at) != "category"]
    events = list(filter(has_two_values, follow_up.events_among(columns)))
    if not (times and events):
        return
    pair = times[0], events[0]
    time, event = map(table.spelled, pair)
    advice = f"`{time}` and `{event}` look like a time to an event. For that, set task=survival."
    if not roles.labels:
        listing.how_to_label = f"{advice} If not: {listing.how_to_label}"
    elif set(pair) <= set(roles.labels):
        listing.notes.append(advice)
    elif set(pair) & set(roles.labels) and (leaked := [at for at in pair if at in inputs]):
        message = (
            f"{advice} Leave out data.label then. `{table.spelled(leaked[0])}` is known only when "
            "follow-up ends, so to keep this task, name it in data.drop. If it is known before, "
            "list the inputs in data.features."
        )
        listing.doubts.append(InputError(message, code="data.ambiguous"))


def _displaced_numbers(
    table: Table, text: Sequence[str], sample: Sample, inputs: Collection[str]
) -> list[InputError]:
    """Return a doubt if a text was chosen by its column's name, over many measurements."""
    unused = [name for name in sample if name not in {*inputs, *features.identifiers(table)}]
    numbers = [name for name in unused if np.isfinite(_numbers(sample[name])).mean() > 0.5]
    if len(numbers) <= _MOST_UNUSED_NUMBERS or text[0] in sample:
        return []
    message = (
        f"{table.name} has both a text, `{table.spelled(text[0])}`, and measurements such as "
        f"{_quoted(table, numbers, 3)}. To learn from the text, set data.text={text[0]}. For the "
        f"measurements, set data.drop={text[0]}. For both, add data.features=[…] to data.text."
    )
    return [InputError(message, code="data.ambiguous")]


def _quoted(table: Table, columns: Iterable[str], most: int = 4) -> str:
    return listed((f"`{table.spelled(name)}`" for name in columns), most)


def _unread_images_note(table: Table, sample: Sample, inputs: Collection[str]) -> list[str]:
    """Return a note on the first unused column that names image files."""
    for name, column in sample.items():
        if name not in inputs and pictures.names_a_file(table, column[0]):
            return [
                f"`{table.spelled(name)}` names image files, which are not read. To learn from "
                f"them, set data.image={name}."
            ]
    return []


def _note(
    role: str, column: str | None, others: list[str], inputs: Collection[str], table: Table
) -> str:
    names = _quoted(table, others)
    taken = f"`{table.spelled(column)}` is" if column else "No column is"
    fate = "is an input" if any(name in inputs for name in others) else "is not used"
    return (
        f"{taken} taken as the {role}. {names} could be meant, and {fate}. "
        f"Say which with {_KEYS[role]}, or leave it out with data.drop."
    )


def _sample(
    tables: Collection[Table], count: int, columns: Sequence[str]
) -> tuple[NDArray[Any], Sample]:
    """Return random rows of the tables in order, and their cells in the columns that all have."""
    columns = [name for name in columns if all(name in table.columns for table in tables)]
    most = max(100, min(_MOST_ROWS, _MOST_CELLS // max(1, len(columns))))
    rows = np.sort(stream(0, "doubts").permutation(count)[:most])
    sample: Sample = {name: [] for name in columns}
    start = 0
    for chunk in (chunk for table in tables for chunk in table.chunks(columns) if columns):
        own = rows[(rows >= start) & (rows < start + len(chunk.places))] - start
        for name, column in chunk.cells.items():
            found = column.distinct(column.codes[own])
            sample[name] += [None if cells.is_nested(cell) else cell for cell in found]
        start += len(chunk.places)
    return rows, sample


def _could_be(
    role: str, name: str, values: list[str | None], table: Table, settings: SourceSettings
) -> bool:
    """Return whether a column's name and values suggest this role."""
    distinct = set(filter(None, values))
    few = 2 <= len(distinct) <= max(2, len(values) // 3)
    named = bool(_WORDS[role].intersection(words_of(table.spelled(name))))
    if role == "label":
        return (named or name in ("y", "category")) and (few or settings.target.continuous)
    if role == "split" and few:
        held = {split_in(word) for value in distinct for word in re.findall("[a-z]+", value)}
        return ("train" in held and len(held - {None}) > 1) or (named and len(distinct) <= 10)
    return named and few


def _in_blocks(values: Mapping[str, list[str | None]], known: Collection[str]) -> list[str]:
    """Return the columns whose values come in unbroken blocks, as sites' names often do.

    A table of several sites is usually made by stacking their tables.
    """
    found = []
    for name, own in values.items():
        blocks = 1 + sum(one != other for one, other in pairwise(own))
        if 2 <= blocks == len(set(own)) <= len(own) // _FEWEST_IN_A_BLOCK and name not in known:
            found.append(name)
    return found


def _telling(
    sample: Sample, kinds: Mapping[str, str], listing: Listing, rows: NDArray[Any]
) -> list[str]:
    """Return the columns that by themselves predict the targets of one half from the other."""
    targets: Iterable[NDArray[Any]] = [_codes([listing.labels[row] for row in rows])]
    classes = listing.values is None or bool(
        np.isin(np.nan_to_num(listing.values[rows]), (0, 1)).all()
    )
    if listing.values is not None:
        targets = listing.values[rows].T[:_MOST_TARGETS]
    inputs = {
        name: _codes(list(map(cells.category, own))) if kinds[name] == "category" else _numbers(own)
        for name, own in sample.items()
    }
    found = []
    for target in targets:
        known = stream(0, "halves").permutation(np.flatnonzero(~np.isnan(target)))
        ranks = np.unique(target[known], return_inverse=True)[1]
        if len(known) < 2 * _FEWEST_ERRORS:
            continue
        constant = len(ranks) - np.bincount(ranks).max() if classes else len(ranks) * ranks.var()
        found += [
            name
            for name, values in inputs.items()
            if constant >= _FEWEST_ERRORS
            and _errors(values[known], ranks, classes) <= _ERRORS_LEFT[classes] * constant
        ]
    return list(dict.fromkeys(found))


def _errors(values: NDArray[Any], targets: NDArray[Any], classes: bool) -> float:
    """Return the errors of predicting each row by its nearest neighbour in the other half.

    Being missing counts as a value. For a quantity, the errors are squared differences of ranks.
    """
    values, errors = np.nan_to_num(values, nan=-2 * cells.TOO_LARGE), 0.0
    for half in (0, 1):
        seen, first = np.unique(values[half::2], return_index=True)
        nearest = np.searchsorted((seen[1:] + seen[:-1]) / 2, values[1 - half :: 2])
        gaps = targets[half::2][first[nearest]] - targets[1 - half :: 2]
        errors += np.count_nonzero(gaps) if classes else np.square(gaps).sum()
    return errors


def _codes(names: Sequence[str | None]) -> NDArray[np.float64]:
    index = {name: at for at, name in enumerate(sorted(set(filter(None, names))))}
    return np.array([index[name] if name else np.nan for name in names], float)


def _numbers(column: list[Any]) -> NDArray[np.float64]:
    own = Cells(column)
    point, comma = own.readings[1][own.codes].T
    return np.asarray(comma if np.isnan(point).sum() > np.isnan(comma).sum() else point)
