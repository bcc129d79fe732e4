"""Reads torch data sets and DataFrames, given directly or by a function. Tensors are not scaled."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from fedpeel.config import code
from fedpeel.data import fields, images, masks
from fedpeel.data.cache import cache_folder
from fedpeel.data.labels import name_of
from fedpeel.data.preparation import InputField, Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.settings import TABLE_KEYS
from fedpeel.data.source import Listing, Rows, Source, split_named
from fedpeel.data.tables.samples import Part, listing_of
from fedpeel.data.tables.table import of_frame
from fedpeel.errors import InputError, code_of, describe
from fedpeel.randomness import seeded

_TARGET_KEYS = ("label", "labels", "y", "target", "mask")
_Place = tuple[str, str]
"""A client and a split. Either may be empty."""


def from_function(settings: SourceSettings, like: Preparation | None) -> Source:
    return Source(lambda: _listing(settings, like), stamp=None)


class _Spool(Sequence[Any]):
    """A list of arrays that is kept on disk, since a data set may be large and readable once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._kinds: dict[Any, Any] = {}
        self._entries: list[tuple[int, Any]] = []

    def append(self, sample: NDArray[np.generic]) -> None:
        kind = (sample.dtype, sample.shape, sample.nbytes)
        self._entries.append((self._file.tell(), self._kinds.setdefault(kind, kind)))
        self._file.write(sample.tobytes())

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, row: Any) -> Any:
        start, (dtype, shape, size) = self._entries[row]
        self._file.seek(start)
        return np.frombuffer(self._file.read(size), dtype).reshape(shape)


def _listing(settings: SourceSettings, like: Preparation | None) -> Listing:
    import pandas as pd  # slow to import, and most processes only open the cache

    given = code.load(settings.name)
    try:
        with seeded("data"):
            parts = dict(_parts(given() if callable(given) else given, ("", "")))
            frames = [isinstance(part, pd.DataFrame) for part in parts.values()]
            if not any(frames):
                return _Samples(settings).listing(parts)
        if not all(frames):
            raise InputError(
                "some of its parts are DataFrames and some are not.", code="data.inconsistent"
            )
    except Exception as error:
        raise InputError(
            f"data={settings.name}: {describe(error)}", code=code_of(error, "data.function-failed")
        ) from None
    tables = [
        Part(of_frame(" ".join(filter(None, ["the DataFrame", *at])), frame), at[1] or None, at[0])
        for at, frame in parts.items()
    ]
    return listing_of(tables, settings, like)


def _parts(given: Any, place: _Place) -> Iterator[tuple[_Place, Any]]:
    """Yield each data set in nested dicts with its client and split.

    The keys of one dict must be all splits or all clients.
    """
    if not isinstance(given, Mapping):
        yield place, given.dataset if isinstance(given, torch.utils.data.DataLoader) else given
        return
    splits = {key: split_named(str(key)) for key in given}
    for key, split in splits.items():
        if not split and (place[0] or any(splits.values())):
            raise InputError(
                f"its dict has the key `{key}`: use train, val and test.", code="data.layout"
            )
        yield from _parts(given[key], (place[0], split) if split else (str(key), place[1]))


class _Samples:
    """Collects the samples of torch data sets, reading each sample only once."""

    def __init__(self, settings: SourceSettings) -> None:
        self._settings, self._inputs = settings, _Spool()
        self._targets: _Spool | list[Any] = _Spool() if settings.target.per_pixel else []
        self._fields: tuple[InputField, ...] = ()
        self._pixels = False

    def listing(self, parts: Mapping[_Place, Any]) -> Listing:
        ids, splits, domains = [], [], []
        for (client, split), part in parts.items():
            for row, sample in enumerate(_samples(part)):
                x, target, domain = _split(sample)
                splits.append(split or "train")
                ids.append(f"{client}/{splits[-1]}:{row}".lstrip("/"))
                domains.append(client or ("" if domain is None else name_of(_plain(domain))))
                self._add(x, target, ids[-1])
        if any(domains) and not all(domains):
            raise InputError(
                "some samples have a domain and some have none.", code="data.inconsistent"
            )
        unused = ["label", "domain", "group", *TABLE_KEYS]
        if not self._pixels:
            unused = ["size", "channels", *unused]
        self._settings.refuse(unused, "the samples of a function or Dataset")
        listing = Listing(
            ids,
            [None] * len(ids),
            splits,
            read=self._read,
            domains=domains if any(domains) else None,
            how_to_label="Let each sample be (x, label).",
            pixels=self._pixels,
            fields=self._fields,
        )
        self._settings.target.read_samples(listing, self._targets)
        return listing

    def _add(self, x: Any, target: Any, name: str) -> None:
        if target is not None:
            target = _plain(target)
        elif not self._settings.target.is_class:
            raise InputError(
                f"sample {name} has no target. Let each be (x, target).", code="data.no-targets"
            )
        if not self._targets:
            self._pixels = isinstance(x, Image)
            if isinstance(x, Mapping):
                self._fields = fields.fields_of({at: _array(x[at], name) for at in x})
            elif isinstance(x, tuple | list) and all(map(_is_tensor, x)):
                self._fields = fields.fields_of([_array(part, name) for part in x])
        if self._pixels:
            x = np.asarray(images.as_8_bits(x))
        elif self._fields:
            x = fields.joined(self._fields, x, f"sample {name}")
        elif not _is_tensor(x):
            raise InputError(
                f"x is a {type(x).__name__}: make it a tensor.", code="data.bad-sample"
            )
        else:
            x = _array(x, name)
        if self._settings.target.per_pixel and not self._pixels:
            x = masks.channels_first(x, masks.sides_of(target.shape))
        self._inputs.append(x)
        self._targets.append(target)

    def _read(self, rows: Rows) -> Iterator[Any]:
        samples = (self._inputs[row] for row in rows)
        return (images.from_array(x, "an image") for x in samples) if self._pixels else samples


def _samples(part: Any) -> Iterator[Any]:
    if isinstance(part, torch.utils.data.IterableDataset) or not hasattr(part, "__getitem__"):
        if not isinstance(part, Iterable):
            raise InputError(
                f"it returned a {type(part).__name__}, not a Dataset.", code="data.bad-sample"
            )
        return iter(part)
    return (part[row] for row in range(len(part)))


def _split(sample: Any) -> tuple[Any, Any, Any]:
    """Return a sample's input, target and domain. The last two may be None."""
    if isinstance(sample, Mapping):
        x: Any = dict(sample)
        target = x.pop(next((key for key in _TARGET_KEYS if key in x), None), None)
        domain = x.pop("domain", None)
        return next(iter(x.values())) if len(x) == 1 else x, target, domain
    sample = (sample,) if _is_tensor(sample) else sample
    if not isinstance(sample, tuple | list) or len(sample) not in (1, 2, 3):
        raise InputError(
            "a sample must be x, (x, label) or (x, label, domain).", code="data.bad-sample"
        )
    x, target, domain = (*sample, None, None)[:3]
    return x, target, domain


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _plain(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    return np.asarray(value)


def _array(value: Any, name: str) -> NDArray[np.generic]:
    values = _plain(value)
    if values.dtype.kind not in "biufc":
        raise InputError(
            f"sample {name} has a {type(value).__name__}: make it a tensor.", code="data.bad-sample"
        )
    if not np.isfinite(values).all():
        raise InputError(
            f"sample {name} holds NaN or infinity. Fill or remove it.", code="data.bad-value"
        )
    return np.array(values, np.float32 if values.dtype.kind == "f" else None)
