"""Keeps a patient's samples, and the copies of a sample, on one side of every split."""

from collections.abc import Mapping

import numpy as np

from fedpeel.data.dataset import Dataset
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Rows, Share
from fedpeel.text import counted

_PAIRS = (("train", "validation"), ("train", "test"), ("train", "unseen"), ("validation", "test"))


def units_of(dataset: Dataset, settings: DataSettings) -> Rows:
    """Return a number for each sample. Those with one number are dealt and counted as one."""
    return dataset.units if settings.prevents_leaks else dataset.groups


def without_leaks(units: Rows, shares: Mapping[str, Share]) -> dict[str, Share]:
    """Return the shares without the rows whose unit is also in a later split, at any client.

    Only splits that come with the data can overlap. Their test samples all stay, so that scores
    remain comparable with those of others.
    """
    kept = {name: dict(share) for name, share in shares.items()}
    later = np.zeros(units.max() + 1, bool)
    for split in ("unseen", "test", "validation", "train"):
        having = [share for share in kept.values() if split in share]
        if split in ("validation", "train"):
            for share in having:
                share[split] = share[split][~later[units[share[split]]]]
        for share in having:
            later[units[share[split]]] = True
    return kept


def notes_on(dataset: Dataset, settings: DataSettings, shares: Mapping[str, Share]) -> list[str]:
    """Return a note on the samples that were left out for a leak, or on each leak that is left."""
    units = dataset.units
    if len(np.unique(units)) == len(units):
        return []
    rows = {
        split: np.concatenate([share[split] for share in shares.values()])
        for split in next(iter(shares.values()))
    }
    notes = []
    for early, late in _PAIRS:
        leaked = np.sort(rows[late][np.isin(units[rows[late]], units[rows[early]])])
        if len(leaked):
            twin = rows[early][units[rows[early]] == units[leaked[0]]][0]
            notes.append(
                f"Scores may be too high: {counted(len(leaked), f'{late} sample')} with a copy, or "
                f"of the same patient, in {early} (such as {dataset.ids[leaked[0]]} and "
                f"{dataset.ids[twin]})."
            )
    held_out = np.concatenate([rows[split] for split in rows if split != "train"])
    unused = np.isin(units, units[held_out]) & (dataset.labels >= 0)
    unused[np.concatenate(list(rows.values()))] = False
    is_capped = settings.test_samples or settings.train_samples
    if settings.prevents_leaks and unused.any() and not is_capped:
        notes.append(
            f"Left out, because a copy or the same patient is held out: "
            f"{counted(int(unused.sum()), 'sample')} (such as {dataset.ids[unused.argmax()]})."
        )
    return notes
