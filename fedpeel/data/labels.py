"""Turning names into numbers, and deciding what becomes of samples without a label."""

from collections.abc import Sequence

import numpy as np

from fedpeel.data.source import UNLABELLED, Listing, Rows
from fedpeel.errors import InputError
from fedpeel.text import counted, listed, natural_order

MAX_CLASSES = 5_000


def numbered(
    names: Sequence[str | None], order: Sequence[str] | None = None
) -> tuple[list[str], Rows]:
    known = list(dict.fromkeys(order or ()))
    others = {name for name in set(names) if name is not None} - set(known)
    distinct = known + sorted(others, key=natural_order)
    index = {None: UNLABELLED} | {name: number for number, name in enumerate(distinct)}
    return distinct, np.array([index[name] for name in names], dtype=np.int64)


def labelled(listing: Listing, name: str, unlabelled: bool) -> tuple[list[str], Rows, Rows]:
    """The classes, every sample's label, and the rows that can be used. Adds to the notes."""
    classes, labels = numbered(listing.labels, listing.classes)
    if not len(labels):
        raise InputError(f"{name} has no samples.")
    if unlabelled and len(classes) == 1:
        listing.notes.append(
            f"The only label is `{classes[0]}`, so all samples count as unlabelled."
        )
        labels[:] = UNLABELLED
    missing = labels == UNLABELLED
    if missing.all():
        classes = []
        if not unlabelled:
            raise InputError(
                f"{name} has no labels. {listing.how_to_label} Or learn without them: task=simclr."
            )
    elif not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{name} has {len(labels):,} samples of {len(classes):,} different labels "
            f"({listed(classes, 3)}), but classifying takes 2 to {MAX_CLASSES:,}. "
            "Check its layout, or data.label."
        )
    unusable = missing & (np.array(listing.splits) != "train") if unlabelled else missing
    if unusable.all():
        raise InputError(f"{name} leaves nothing to train on: it needs a train split.")
    if unusable.any():
        what = counted(int(unusable.sum()), "held-out sample" if unlabelled else "sample")
        example = listing.ids[int(unusable.argmax())]
        listing.notes.append(f"Left out for want of a label: {what} (such as {example}).")
    return classes, labels, np.flatnonzero(~unusable)
