"""A decoded data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import duplicates, statistics
from fedpeel.data.labels import matched
from fedpeel.data.preparation import InputField, Preparation, Scaling, Target, Window
from fedpeel.data.request import TargetReader
from fedpeel.data.source import UNLABELLED, Rows, Share
from fedpeel.data.tables.records import Categories, Encoder
from fedpeel.data.tables.remarks import unknown_note
from fedpeel.data.targets import Targets, reader_of
from fedpeel.errors import InputError


@dataclass(frozen=True, eq=False)
class Dataset:
    """All decoded samples of a source. Each array has one entry per sample."""

    digest: str
    """The hash of the whole content, which is also the data set's name in the cache."""
    inputs: NDArray[Any]
    """The inputs as the cache holds them. `take` returns them prepared."""
    pixels: bool
    """Whether `take` returns uint8 images (height × width × channels) and not model inputs."""
    labels: Rows
    """Each sample's index into `strata`, or `UNLABELLED`."""
    domains: Rows
    """Each sample's index into `domain_names`."""
    groups: Rows
    """Each sample's patient. If no patients are known, each sample is a group by itself."""
    splits: Rows
    """Each sample's index into `SPLITS`."""
    hashes: Rows
    """The hash of each sample's input, which finds duplicates and damage."""
    ids: list[str]
    classes: list[str]
    """The names of the model's outputs."""
    domain_names: list[str]
    """The names of the domains. Data without domains has one whose name is empty."""
    notes: list[str]
    layout: Preparation | None = None
    """A table's columns, before any mean, scale or category is fitted."""
    categories: Categories = field(default_factory=dict)
    fitted: Preparation | None = None
    """The preparation, once it is fitted to the training rows."""
    fields: tuple[InputField, ...] = ()
    targets: Targets | None = None
    """What the model is to predict. None: it predicts `labels`."""
    window: Window | None = None
    """How the values of medical scans were scaled. None: the samples are not scans."""
    bits: int | None = None
    """How many bits of its 16-bit images are in use, if that is fewer than 16."""
    guesses: Sequence[str] = ()
    """What was taken as the label, the sites and so on, where no setting decided it."""
    doubts: Sequence[InputError] = ()
    """The ways in which the data is ambiguous."""

    @property
    def target_reader(self) -> TargetReader:
        """The reader of this data set's kind of target."""
        return reader_of(self.targets.kind if self.targets else "class")

    @property
    def strata(self) -> list[str]:
        """The classes, or the groups that act as classes if the task has none."""
        return self.target_reader.strata(self.classes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one model input. A table's width is final only once it is fitted."""
        if table := self.fitted or self.layout:
            return table.shape
        shape = self.inputs.shape[1:]
        return (shape[2], *shape[:2]) if self.pixels else shape

    @property
    def has_domains(self) -> bool:
        return self.domain_names != [""]

    @cached_property
    def has_groups(self) -> bool:
        return len(np.unique(self.groups)) < len(self.groups)

    @property
    def preparation(self) -> Preparation:
        """The fitted preparation. A table with columns has none before `fitted_to`."""
        if self.fitted is None and self.layout and self.layout.columns:
            raise RuntimeError(
                "A table has no inputs until `fitted_to` has seen its training rows."
            )
        return self.fitted or self.unfitted

    @property
    def unfitted(self) -> Preparation:
        """The preparation without anything that is learned from the training rows."""
        target = Target(kind=self.targets.kind) if self.targets else None
        if self.layout:
            return self.layout.with_target(target)
        kind, dtype = ("image", "float32") if self.pixels else ("array", self.inputs.dtype.name)
        return Preparation(
            kind=kind,
            shape=self.input_shape,
            dtype=dtype,
            fields=self.fields,
            target=target,
            window=self.window,
            bits=self.bits,
        )

    @cached_property
    def units(self) -> Rows:
        """Each sample's group, where groups that share a duplicate are joined."""
        return duplicates.joined(self.groups, self.hashes, self.is_distinctive)

    def is_distinctive(self, rows: Rows) -> NDArray[np.bool_]:
        """Return for each row whether another could equal it only by being a copy."""
        if self.pixels or self.window:  # only blank ones are equal by chance
            return np.array([np.ptp(self.inputs[row]) > 0 for row in rows], bool)
        return duplicates.distinctive(self.inputs, rows)

    def summary(self, rows: Rows) -> statistics.Summary:
        """Return what `statistics.merge` needs from a client with these training rows."""
        summary = statistics.Summary()
        if self.layout:
            summary |= statistics.summarise(self.layout, self.inputs, self.categories, rows)
        if self.targets and self.target_reader.continuous:
            summary |= statistics.summarise_targets(self.targets.values[np.sort(rows)])
        return summary

    def values_of(self, name: str, rows: Rows) -> NDArray[np.float64]:
        """Return what a column of `summary` has in these rows: numbers, codes, or NaN."""
        if name.startswith("TARGET ") and self.targets:
            return np.asarray(self.targets.values[rows, int(name.split()[1])], np.float64)
        names = [column.name for column in self.unfitted.columns]
        return np.asarray(self.inputs["values"][rows, names.index(name)])

    def fitted_to(self, shares: Mapping[str, Share], kept: Scaling | None = None) -> "Dataset":
        """Return the data set with its preparation fitted to these clients' training rows.

        A scaling that is `kept` from an earlier run takes the place of a new one, if it fits.
        """
        if self.fitted or not (self.layout or self.targets):
            return self
        if kept and self.unfitted.fits(kept):
            fitted = self.unfitted.scaled_by(kept)
            return replace(
                self, fitted=fitted, notes=self.notes + unknown_note(fitted, self.categories)
            )
        summaries = {name: self.summary(share["train"]) for name, share in shares.items()}
        return replace(self, fitted=statistics.merge(self.unfitted, summaries))

    def take(self, rows: Rows) -> NDArray[Any]:
        """Return the prepared inputs of these rows. No other rows are read from the disk."""
        return self._encoder(self.inputs[rows]) if self.layout else self.inputs[rows]

    def targets_of(self, rows: Rows) -> NDArray[Any]:
        """Return what the model should predict for these rows. Quantities are standardised."""
        if self.targets is None:
            return self.labels[rows]
        values, target = self.targets.take(rows, self.classes), self.preparation.target
        assert target is not None
        if self.target_reader.continuous:
            return np.asarray((values - target.means) / target.scales, np.float32)
        return values

    def numbered_like(self, classes: Sequence[str], source: str) -> "Dataset":
        """Return the data set numbered by a run's classes, which must include its own."""
        reader, labels = self.target_reader, self.labels.copy()
        reader.check_outputs(self.classes, classes, source)
        if (known := labels != UNLABELLED).any():
            labels[known] = matched(labels[known], self.strata, reader.strata(classes), source)
        return replace(self, labels=labels, classes=list(classes))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.preparation, self.categories)
