"""Turning names into numbers, and deciding what becomes of samples without a label."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedpeel.data import codings
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import UNLABELLED, Listing, Rows
from fedpeel.errors import InputError
from fedpeel.text import counted, listed, natural_order, suggest

MAX_CLASSES = 5_000
_MOST_DIGITS = 10
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)([.,][0-9]+)?")


def numbered(
    names: Sequence[str | None], order: Sequence[str] | None = None
) -> tuple[list[str], Rows]:
    known = list(dict.fromkeys(order or ()))
    others = {name for name in set(names) if name is not None} - set(known)
    distinct = known + sorted(others, key=natural_order)
    index = {None: UNLABELLED} | {name: number for number, name in enumerate(distinct)}
    return distinct, np.array([index[name] for name in names], dtype=np.int64)


def by_number(labels: Sequence[str | None]) -> list[str] | None:
    """A label that is a small number stays the index of its class, as the model may expect."""
    names = set(filter(None, labels))
    if not names or not all(name.isdecimal() and name == str(int(name)) for name in names):
        return None
    count = max(map(int, names)) + 1
    return [str(index) for index in range(count)] if count <= 2 * len(names) + 10 else None


def matched(labels: Rows, names: Sequence[str], classes: Sequence[str], source: str) -> Rows:
    """Labels that index `names`, as indices into a run's `classes`."""
    spellings = Counter(name.casefold() for name in classes)
    loosely = {n.casefold(): at for at, n in enumerate(classes) if spellings[n.casefold()] == 1}
    exactly = {name: at for at, name in enumerate(classes)}
    indices = np.array([exactly.get(name, loosely.get(name.casefold(), -1)) for name in names])
    if unknown := [names[label] for label in np.unique(labels) if indices[label] < 0]:
        raise InputError(
            f"{source} has classes that the model does not know: {listed(unknown)}. It knows "
            f"{listed(classes, 20) or 'none'}. Rename them, or choose the others with data.classes."
        )
    return np.asarray(indices[labels])


def labelled(
    listing: Listing, settings: DataSettings, unlabelled: bool, part: bool
) -> tuple[list[str], Rows, Rows]:
    """The classes, every sample's label, and the rows that can be used. Adds to the notes.

    Data that is a `part` of a larger whole may have a single class.
    """
    name = settings.name
    codings.recode(listing, settings, part)
    classes, labels = numbered(listing.labels, listing.classes)
    if not len(labels):
        raise InputError(f"{name} has no samples.")
    unwanted = np.zeros(len(labels), bool)
    if settings.classes and settings.classes != ("all",):
        for wanted in settings.classes:
            if wanted not in classes:
                advice = suggest(wanted, classes)
                raise InputError(f"data.classes: {name} has no class `{wanted}`. {advice}")
        classes = [each for each in classes if each in settings.classes]
        labels = numbered(listing.labels, classes)[1]
        unwanted = labels >= len(classes)
    if unlabelled and len(classes) == 1:
        listing.notes.append(
            f"The only label is `{classes[0]}`, so all samples count as unlabelled."
        )
        labels[:] = UNLABELLED
    missing = labels == UNLABELLED
    if missing.all():
        classes = []
        if not unlabelled:
            other_way = " Or learn without them: task=simclr." * (not part and not listing.layout)
            raise InputError(f"{name} has no labels. {listing.how_to_label}{other_way}")
    elif not 2 - part <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{name} has {len(labels):,} samples of {len(classes):,} different labels "
            f"({listed(classes, 3)}), but classifying takes 2 to {MAX_CLASSES:,}. "
            "Check its layout, or data.label."
        )
    if not (settings.classes or unlabelled) and _is_quantity(classes, labels, bool(listing.layout)):
        listing.notes.append(
            f"The labels are {len(classes):,} numbers from {classes[0]} to {classes[-1]}, and each "
            "is taken as a class. For a quantity, set task=regression. If they are classes, "
            "data.classes=all says so."
        )
    if not settings.classes and not any("data.folders" in note for note in listing.notes):
        listing.notes += codings.notes_on(codings.by_site(listing))
    if joined := [name for name in classes if "|" in name and not settings.classes]:
        listing.notes.append(
            f"`{joined[0]:.40}` is taken as one class. For several labels, set task=multilabel."
        )
    unusable = missing & (np.array(listing.splits) != "train") if unlabelled else missing
    if (unusable | unwanted).all():
        raise InputError(f"{name} leaves nothing to train on: it needs a train split.")
    if unusable.any():
        what = counted(int(unusable.sum()), "held-out sample" if unlabelled else "sample")
        example = listing.ids[int(unusable.argmax())]
        listing.notes.append(f"Left out for want of a label: {what} (such as {example}).")
    return classes, labels, np.flatnonzero(~unusable & ~unwanted)


def _is_quantity(classes: Sequence[str], labels: Rows, in_table: bool) -> bool:
    """Many classes that are numbers, but for arrays that have about as much of each of 0, 1, ..."""
    if len(classes) <= _MOST_DIGITS or not all(map(_NUMBER.fullmatch, classes)):
        return False
    counts = np.bincount(labels[labels != UNLABELLED], minlength=len(classes))[1:]
    return in_table or classes[1] not in ("1", "2") or counts.max() > 3 * counts.min()


def united(lists: Sequence[Sequence[str]]) -> list[str]:
    """One list of classes for several. `Cat` and `cat` are one, unless a list has both."""
    if all(own == lists[0] for own in lists):
        return list(lists[0])
    apart = {name for own in lists for name, n in Counter(map(str.casefold, own)).items() if n > 1}
    first: dict[str, str] = {}
    for name in (name for own in lists for name in own):
        first.setdefault(name if name.casefold() in apart else name.casefold(), name)
    return sorted(first.values(), key=natural_order)
