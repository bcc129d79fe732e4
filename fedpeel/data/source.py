"""What every kind of data source provides."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fedpeel.data.preparation import InputField, Preparation, Window
from fedpeel.errors import InputError

Rows = NDArray[np.int64]
SPLITS = ("train", "validation", "test", "unseen")
Share = dict[str, Rows]
"""A client's rows of the data set, by split."""
MAX_CLIENTS = 100_000
UNLABELLED = -1
"""The label of a sample that has none."""

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}


@dataclass
class Listing:
    """A source's samples before any is decoded. Each sequence has one entry per sample."""

    ids: Sequence[str]
    labels: Sequence[str | None]
    """Each sample's class, or None if it has no label."""
    splits: Sequence[str]
    read: Callable[[Rows], Iterator[Image | bytes | Path | tuple[Path, ...] | NDArray[np.generic]]]
    """Yields the inputs of the given rows, which are in rising order. Arrays are not decoded."""
    domains: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    """The names of the outputs, if the source has an order of its own for them."""
    named_as_classes: bool = False
    """Whether the labels' column has a name that rules out a quantity, such as `class`."""
    notes: list[str] = field(default_factory=list)
    doubts: list[InputError] = field(default_factory=list)
    """The ways in which the data is ambiguous. Each refuses a new run, and names its key."""
    guesses: list[str] = field(default_factory=list)
    """What was taken as the label, the sites and so on, where no setting decided it."""
    how_to_label: str = ""
    """What to tell a user whose samples have no labels."""
    pixels: bool = True
    """Whether the samples are images to decode, or arrays."""
    scans: bool = False
    """Whether the samples are medical scans to decode. This overrules `pixels`."""
    layout: Preparation | None = None
    """A table's columns. The samples are then records."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """What the codes in the records stand for. It is complete once all have been read."""
    linked: list[Path] = field(default_factory=list)
    """Further files that were read, such as a table's images, which the stamp does not cover."""
    fields: tuple[InputField, ...] = ()
    """The tensors that each sample holds."""
    values: NDArray[np.floating] | None = None
    """The targets, if they are one number for each of `classes`. NaN is a missing value."""
    masks: Callable[[Rows], Iterator[Path | NDArray[np.generic]]] | None = None
    """Yields the masks of the given rows, as `read` does the inputs, if the targets are masks."""


@dataclass(frozen=True)
class Source:
    """Data that has been found, but not yet read."""

    listing: Callable[[], Listing]
    stamp: object
    """A value that changes whenever the content may have. None: the source is always read."""
    size: int = 32
    """The default side of its images."""
    channels: int = 3
    window: Window = "thousandths"


def split_named(word: str) -> str | None:
    """Return the split that a word such as `val` stands for, or None."""
    return next((split for split, names in _SPLIT_NAMES.items() if word.lower() in names), None)


def ids_by_split(splits: Sequence[str]) -> list[str]:
    """Return an id such as `train:0` for each sample, from its split and its place in it."""
    numbers = {split: count() for split in set(splits)}
    return [f"{split}:{next(numbers[split])}" for split in splits]


def stamp_of(files: Iterable[Path]) -> list[tuple[str | int, ...]]:
    """Return each file's path, size and times, which show whether it has changed."""
    return [(str(file), *_state(file)) for file in files]


def _state(file: Path) -> tuple[int, ...]:
    try:
        stat = file.stat()
    except OSError:  # reported when the file is read
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def groups_from_names(names: Sequence[str], pattern: str, hint: str = "") -> list[str]:
    """Return what the pattern, or its first parentheses, matches in each file's name."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"data.group={pattern} is not a regular expression: {error}.", code="data.bad-setting"
        ) from None
    groups = []
    for name in names:
        match = expression.search(name.replace("\\", "/").rpartition("/")[2])
        if match is None:
            raise InputError(
                f"data.group={pattern} matches nothing in the file name `{name}`. "
                f"For names like p017_left.png, write data.group='^p[0-9]+'. {hint}".strip(),
                code="data.bad-setting",
            )
        groups.append(match[1 if expression.groups else 0] or "")
    return groups
