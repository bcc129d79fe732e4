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
UNLABELLED = -1
"""The label of a sample that has none."""

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}


@dataclass
class Listing:
    """A source's samples before any is decoded. Each sequence has one entry a sample."""

    ids: Sequence[str]
    labels: Sequence[str | None]
    """None: the sample has no label."""
    splits: Sequence[str]
    read: Callable[[Rows], Iterator[Image | bytes | Path | tuple[Path, ...] | NDArray[np.generic]]]
    """Yields the given rows, which are in rising order. An array is used as it is."""
    domains: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    """The class names, where the source has an order of its own."""
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    """What was taken for the label, the sites and so on, where no setting said."""
    how_to_label: str = ""
    """What to tell a user whose samples have no labels."""
    pixels: bool = True
    """Whether the samples are images to decode, or arrays."""
    scans: bool = False
    """Whether they are medical images to decode, whatever `pixels` says."""
    layout: Preparation | None = None
    """A table's columns. Its samples are records."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """What the codes in the records stand for. Complete once they are read."""
    linked: list[Path] = field(default_factory=list)
    """The files that were read beside those in the source's stamp."""
    fields: tuple[InputField, ...] = ()
    """The tensors that each sample holds."""
    values: NDArray[np.floating] | None = None
    """In place of labels: a number, or a 0 or 1, for each of `classes`. NaN is a missing one."""
    masks: Callable[[Rows], Iterator[Path | NDArray[np.generic]]] | None = None
    """In place of labels. It yields as `read` does."""


@dataclass(frozen=True)
class Source:
    listing: Callable[[], Listing]
    stamp: object
    """Changes when the content may have. None: the source has to be read to find out."""
    size: int = 32
    channels: int = 3
    window: Window = "thousandths"


def split_named(word: str) -> str | None:
    return next((split for split, names in _SPLIT_NAMES.items() if word.lower() in names), None)


def ids_by_split(splits: Sequence[str]) -> list[str]:
    """Return an id such as `train:0` for each sample, from its split and its place in it."""
    numbers = {split: count() for split in set(splits)}
    return [f"{split}:{next(numbers[split])}" for split in splits]


def stamp_of(files: Iterable[Path]) -> list[tuple[str | int, ...]]:
    return [(str(file), *_state(file)) for file in files]


def _state(file: Path) -> tuple[int, ...]:
    try:
        stat = file.stat()
    except OSError:  # whoever reads it will say so
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def groups_from_names(names: Sequence[str], pattern: str, hint: str = "") -> list[str]:
    """What the pattern matches in each file name, or what its first parentheses match."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"data.group={pattern} is not a regular expression: {error}.") from None
    groups = []
    for name in names:
        match = expression.search(name.replace("\\", "/").rpartition("/")[2])
        if match is None:
            raise InputError(
                f"data.group={pattern} matches nothing in the file name `{name}`. "
                f"For names like p017_left.png, write data.group='^p[0-9]+'. {hint}".strip()
            )
        groups.append(match[1 if expression.groups else 0] or "")
    return groups
