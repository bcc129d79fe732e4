"""A decoded data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import statistics
from fedpeel.data.labels import matched
from fedpeel.data.preparation import InputField, Preparation, Target, Window
from fedpeel.data.request import TargetReader
from fedpeel.data.source import UNLABELLED, Rows, Share
from fedpeel.data.tables.records import Categories, Encoder
from fedpeel.data.targets import Targets, reader_of


@dataclass(frozen=True, eq=False)
class Dataset:
    """All samples of a source. Each array has one entry a sample."""

    digest: str
    """Of the whole content, which it names in the cache."""
    inputs: NDArray[Any]
    """As the cache holds them. `take` gives them prepared."""
    pixels: bool
    """True: `take` gives uint8 images, height × width × channels. False: the model's input."""
    labels: Rows
    """Indices into `strata`, or `UNLABELLED`."""
    domains: Rows
    groups: Rows
    splits: Rows
    """Indices into `SPLITS`."""
    hashes: Rows
    ids: list[str]
    classes: list[str]
    """The names of the model's outputs."""
    domain_names: list[str]
    """Data without domains has one, named ""."""
    notes: list[str]
    layout: Preparation | None = None
    """A table's columns, with nothing fitted."""
    categories: Categories = field(default_factory=dict)
    fitted: Preparation | None = None
    fields: tuple[InputField, ...] = ()
    targets: Targets | None = None
    """What the model is to predict, unless that is `labels`."""
    window: Window | None = None
    """Of scans."""
    guesses: Sequence[str] = ()

    @property
    def target_reader(self) -> TargetReader:
        """The reader of this data set's kind of target."""
        return reader_of(self.targets.kind if self.targets else "class")

    @property
    def strata(self) -> list[str]:
        """The classes, or what stands for them where the task has none."""
        return self.target_reader.strata(self.classes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Until a table is fitted, only its number of dimensions is right."""
        if table := self.fitted or self.layout:
            return table.shape
        shape = self.inputs.shape[1:]
        return (shape[2], *shape[:2]) if self.pixels else shape

    @property
    def has_domains(self) -> bool:
        return self.domain_names != [""]

    @property
    def preparation(self) -> Preparation:
        if self.fitted is None and self.layout and self.layout.columns:
            raise RuntimeError(
                "A table has no inputs until `fitted_to` has seen its training rows."
            )
        return self.fitted or self.unfitted

    @property
    def unfitted(self) -> Preparation:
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
        )

    def summary(self, rows: Rows) -> statistics.Summary:
        """All that `statistics.merge` needs to know of a client with these training rows."""
        summary = statistics.Summary()
        if self.layout:
            summary |= statistics.summarise(self.layout, self.inputs, self.categories, rows)
        if self.targets and self.target_reader.continuous:
            summary |= statistics.summarise_targets(self.targets.values[np.sort(rows)])
        return summary

    def fitted_to(self, shares: Mapping[str, Share]) -> "Dataset":
        """With whatever its preparation learns from these clients' training rows, if unfitted."""
        if self.fitted or not (self.layout or self.targets):
            return self
        summaries = {name: self.summary(share["train"]) for name, share in shares.items()}
        return replace(self, fitted=statistics.merge(self.unfitted, summaries))

    def take(self, rows: Rows) -> NDArray[Any]:
        """The inputs of these rows, prepared. Only they are read from the disk."""
        return self._encoder(self.inputs[rows]) if self.layout else self.inputs[rows]

    def targets_of(self, rows: Rows) -> NDArray[Any]:
        """What the model is to give for these rows. Numbers are standardised."""
        if self.targets is None:
            return self.labels[rows]
        values, target = self.targets.take(rows, self.classes), self.preparation.target
        assert target is not None
        if self.target_reader.continuous:
            return np.asarray((values - target.means) / target.scales, np.float32)
        return values

    def numbered_like(self, classes: Sequence[str], source: str) -> "Dataset":
        """With a run's classes, which have to include its own."""
        reader, labels = self.target_reader, self.labels.copy()
        reader.check_outputs(self.classes, classes, source)
        if (known := labels != UNLABELLED).any():
            labels[known] = matched(labels[known], self.strata, reader.strata(classes), source)
        return replace(self, labels=labels, classes=list(classes))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.preparation, self.categories)
