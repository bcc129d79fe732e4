"""One class per sample."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedpeel.data import codings, labels
from fedpeel.data.npz import Part
from fedpeel.data.request import Encoded, SourceSettings, TargetColumns
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import UNLABELLED, Listing, Rows
from fedpeel.data.tables import cells
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.remarks import unified
from fedpeel.data.tables.roles import words_of
from fedpeel.data.tables.table import Table
from fedpeel.errors import InputError
from fedpeel.tasks.targets.base import TargetSpec, require_samples
from fedpeel.text import counted, listed, suggest

_MOST_FRACTIONAL_LABELS = 20
_MOST_DIGITS = 10
_CLASS_WORDS = {"label", "labels", "class", "category"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)([.,][0-9]+)?")


class OneClass(TargetSpec):
    """Each sample has one class. Its index is both the target and the stratum."""

    kind = "class"
    is_class = True

    def read_columns(
        self, listing: Listing, columns: TargetColumns, main: Table, settings: DataSettings
    ) -> None:
        if len(columns[main]) > 1:
            raise InputError(
                "data.label names several columns: set task=multilabel, regression or survival.",
                code="data.bad-setting",
            )
        names: list[str | None] = []
        for table, own in columns.items():
            for chunk in table.chunks(own):
                if own:
                    names += Cells(table.names(chunk, own[0])).map(cells.label)
                else:
                    names += [None] * len(chunk.places)
        column = next(iter(columns[main]), "")
        _refuse_measurements(main, column, set(filter(None, names)))
        listing.classes = main.class_names.get(column)
        listing.named_as_classes = not _CLASS_WORDS.isdisjoint(words_of(column))
        if not listing.classes:
            names, notes = unified(names, "class")
            listing.notes[:0] = notes
        listing.labels = names

    def read_arrays(self, listing: Listing, parts: Sequence[Part]) -> None:
        names = [name or None for part in parts for name in part.names("label")]
        if "0" in names:  # beside 0, −1 marks a sample without a label, but −1 and 1 are classes
            names = [None if name == str(UNLABELLED) else name for name in names]
        listing.labels, listing.classes = names, labels.by_number(names)

    def read_samples(self, listing: Listing, targets: Sequence[Any]) -> None:
        names = [None if target is None else labels.name_of(target) for target in targets]
        listing.labels = [None if name == str(UNLABELLED) else name for name in names]
        listing.classes = labels.by_number(listing.labels)

    def usable(self, listing: Listing, settings: SourceSettings) -> Rows:
        """Return the rows that can be used, and set the listing's final `classes`."""
        codings.recode(listing, settings, settings.part)
        require_samples(listing, settings)
        if not settings.classes:
            codings.join_spellings(listing)
        classes = _chosen_classes(listing, settings)
        indices = labels.numbered(listing.labels, classes)[1]
        unwanted = indices >= len(classes)
        if settings.unlabelled and len(classes) == 1:
            listing.notes.append(
                f"The only label is `{classes[0]}`, so all samples count as unlabelled."
            )
            listing.labels = [None] * len(indices)
            indices[:] = UNLABELLED
        missing = indices == UNLABELLED
        listing.classes = classes = [] if missing.all() else classes
        _check_classes(listing, classes, settings)
        if not settings.classes:
            _add_doubts(listing, classes, indices, settings)
        unusable = missing
        if settings.unlabelled:
            unusable = missing & (np.array(listing.splits) != "train")
        if (unusable | unwanted).all():
            raise InputError(
                f"{settings.name} leaves nothing to train on: it needs a train split.",
                code="data.no-training-samples",
            )
        if unusable.any():
            noun = "held-out sample" if settings.unlabelled else "sample"
            count, example = int(unusable.sum()), listing.ids[int(unusable.argmax())]
            listing.notes.append(
                f"Left out for lack of a label: {counted(count, noun)} (such as {example})."
            )
        return np.flatnonzero(~unusable & ~unwanted)

    def encode(
        self,
        file: Path,
        listing: Listing,
        rows: Rows,
        sides: tuple[int, ...],
        settings: SourceSettings,
    ) -> Encoded:
        classes = list(listing.classes or ())
        return Encoded(classes, labels.numbered(listing.labels, classes)[1][rows])

    def check_outputs(self, own: Sequence[str], classes: Sequence[str], source: str) -> None:
        """Accept any list of classes. Only those that samples have must be known to the model."""

    def target_shape(self, outputs: int, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def describe_output(self, outputs: int) -> str:
        return f"one score for each of the {outputs} classes"

    def served(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def predicted(self, outputs: Tensor, classes: Sequence[str]) -> list[Any]:
        return [classes[index] for index in outputs.argmax(1).tolist()]


def _refuse_measurements(table: Table, column: str, names: set[str]) -> None:
    values = [max(filter(None, cells.readings(name) or ()), default=0.0) for name in names]
    if sum(not value.is_integer() for value in values) > _MOST_FRACTIONAL_LABELS:
        raise InputError(
            f"`{column}` of {table.name} holds measurements, not classes. Set task=regression, or "
            "name another column with data.label.",
            code="data.bad-targets",
        )


def _chosen_classes(listing: Listing, settings: SourceSettings) -> list[str]:
    """Return the classes of the data that `data.classes` keeps."""
    classes = labels.numbered(listing.labels, listing.classes)[0]
    if not settings.classes or settings.classes == ("all",):
        return classes
    for wanted in settings.classes:
        if wanted not in classes:
            advice = suggest(wanted, classes)
            raise InputError(
                f"data.classes: {settings.name} has no class `{wanted}`. {advice}",
                code="data.no-such-class",
            )
    return [name for name in classes if name in settings.classes]


def _check_classes(listing: Listing, classes: Sequence[str], settings: SourceSettings) -> None:
    """Refuse data with no labels where they are needed, or with too few or too many classes."""
    if not classes and not settings.unlabelled:
        message = f"{settings.name} has no labels. {listing.how_to_label}"
        if not settings.part and not listing.layout:
            message += " Or learn without them: task=simclr."
        raise InputError(message, code="data.no-targets")
    fewest = 1 if settings.part else 2
    if classes and not fewest <= len(classes) <= labels.MAX_CLASSES:
        raise InputError(
            f"{settings.name} has {len(listing.ids):,} samples of {len(classes):,} different "
            f"labels ({listed(classes, 3)}), but classifying takes 2 to {labels.MAX_CLASSES:,}. "
            "Check its layout, or data.label.",
            code="data.class-count",
        )


def _add_doubts(
    listing: Listing, classes: Sequence[str], indices: Rows, settings: SourceSettings
) -> None:
    """Doubt the labels for each sign that they were not meant to be read as these classes."""
    if not (settings.unlabelled or listing.named_as_classes) and _may_be_quantity(classes, indices):
        message = (
            f"The labels are {len(classes):,} numbers from {classes[0]} to {classes[-1]}. For a "
            "quantity, set task=regression. If they are classes, set data.classes=all."
        )
        # Arrays and folders hold class indices as a rule, also where some classes are rare.
        if listing.layout or classes[1] not in ("1", "2"):
            listing.doubts.append(InputError(message, code="data.ambiguous"))
        else:
            listing.notes.append(message)
    if joined := [name for name in classes if "|" in name]:
        message = (
            f"`{joined[0]:.40}` looks like several labels. If it is, set task=multilabel. If it is "
            "one class, set data.classes=all."
        )
        listing.doubts.append(InputError(message, code="data.ambiguous"))


def _may_be_quantity(classes: Sequence[str], indices: Rows) -> bool:
    """Return whether the classes are many numbers that do not count up evenly from 0 or 1."""
    if len(classes) <= _MOST_DIGITS or not all(map(_NUMBER.fullmatch, classes)):
        return False
    counts = np.bincount(indices[indices != UNLABELLED], minlength=len(classes))[1:]
    return bool(classes[1] not in ("1", "2") or counts.max() > 3 * counts.min())
