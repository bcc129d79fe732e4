"""A decoded data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from fedpeel.data import statistics
from fedpeel.data.preparation import Preparation
from fedpeel.data.source import Rows, Share
from fedpeel.data.tables.records import Categories, Encoder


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
    """Indices into `classes`, or `UNLABELLED`."""
    domains: Rows
    groups: Rows
    splits: Rows
    """Indices into `SPLITS`."""
    hashes: Rows
    ids: list[str]
    classes: list[str]
    domain_names: list[str]
    """Data without domains has one, named ""."""
    notes: list[str]
    layout: Preparation | None = None
    """A table's columns, with nothing fitted."""
    categories: Categories = field(default_factory=dict)
    fitted: Preparation | None = None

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
        if known := self.fitted or self.layout:
            return known
        if self.pixels:
            return Preparation(kind="image", shape=self.input_shape)
        return Preparation(kind="array", shape=self.input_shape, dtype=self.inputs.dtype.name)

    def summary(self, rows: Rows) -> statistics.Summary:
        """All that `statistics.merge` needs to know of a client with these training rows."""
        if self.layout is None:
            return {}
        return statistics.summarise(self.layout, self.inputs, self.categories, rows)

    def fitted_to(self, shares: Mapping[str, Share]) -> "Dataset":
        """With whatever its preparation learns from these clients' training rows, if unfitted."""
        if self.layout is None or self.fitted:
            return self
        summaries = {name: self.summary(share["train"]) for name, share in shares.items()}
        return replace(self, fitted=statistics.merge(self.layout, summaries))

    def take(self, rows: Rows) -> NDArray[Any]:
        """The inputs of these rows, prepared. Only they are read from the disk."""
        return self._encoder(self.inputs[rows]) if self.layout else self.inputs[rows]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.preparation, self.categories)
