"""Scoring a classifier on labelled data."""

import numpy as np
import torch

from fedpeel import data
from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.text import counted
from fedpeel.trained.saved import SavedRun
from fedpeel.trained.seen import seen_in
from fedpeel.training.batches import Batches, scoring_size


def batches_of(dataset: data.Dataset, rows: Rows, device: torch.device | None = None) -> Batches:
    return Batches.of(dataset, rows, scoring_size(dataset), device or torch.device("cpu"), False)


def rows_in(dataset: data.Dataset, split: str | None) -> tuple[str, Rows]:
    """Return a split's name and rows. The default is the test split, or all rows without one."""
    having = [name for at, name in enumerate(data.SPLITS) if (dataset.splits == at).any()]
    split = split or ("test" if "test" in having else "all")
    if split == "all":
        return split, np.arange(len(dataset.labels))
    if split not in having:
        raise InputError(
            f"The data has no {split} split. Leave out `split`.", code="predict.no-such-split"
        )
    return split, np.flatnonzero(dataset.splits == data.SPLITS.index(split))


def unseen_among(saved: SavedRun, dataset: data.Dataset, rows: Rows) -> tuple[Rows, list[str]]:
    """Return the rows that the run has not trained on, and the notes on the data."""
    seen = seen_in(saved, dataset, rows)
    if seen is None:
        note = "The run's own data is not at hand, so any of its training samples here are scored."
        return rows, [*dataset.notes, note]
    if seen.all():
        raise InputError(
            "The run has trained on all of these samples. Give other data, or say split=all.",
            code="predict.no-such-split",
        )
    note = f"Left out, since the run has trained on them: {counted(int(seen.sum()), 'sample')}."
    return rows[~seen], [*dataset.notes, note] if seen.any() else dataset.notes
