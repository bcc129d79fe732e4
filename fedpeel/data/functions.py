"""A user's function that returns torch data sets. Their tensors are used as they are."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.data.cache import cache_folder
from fedpeel.data.labels import by_number
from fedpeel.data.settings import TABLE_KEYS, DataSettings
from fedpeel.data.source import UNLABELLED, Listing, Rows, Source, split_named
from fedpeel.errors import InputError, describe
from fedpeel.randomness import seeded
from fedpeel.settings import code


def from_function(settings: DataSettings) -> Source:
    keys = ("size", "channels", "label", "domain", "group", *TABLE_KEYS)
    settings.refuse(keys, "a function, whose samples stay as they are")
    return Source(lambda: _listing(settings.name), stamp=None)


class _Spool:
    """Samples wait on the disk, since a data set may be large and readable only once."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self._kinds: dict[Any, Any] = {}
        self._entries: list[tuple[int, Any]] = []

    def add(self, sample: NDArray[np.generic]) -> None:
        kind = (sample.dtype, sample.shape, sample.nbytes)
        self._entries.append((self.file.tell(), self._kinds.setdefault(kind, kind)))
        self.file.write(sample.tobytes())

    def read(self, rows: Rows) -> Iterator[NDArray[np.generic]]:
        with self.file:
            for row in rows:
                start, (dtype, shape, size) = self._entries[row]
                self.file.seek(start)
                yield np.frombuffer(self.file.read(size), dtype).reshape(shape)


def _listing(reference: str) -> Listing:
    function = code.load(reference)
    ids, splits, labels, domains = [], [], [], []
    inputs = _Spool()
    try:
        with seeded("data"):
            result = function()
            parts = result if isinstance(result, Mapping) else {"train": result}
            for key, part in parts.items():
                if (split := split_named(str(key))) is None:
                    raise InputError(f"its dict has the key `{key}`: use train, val and test.")
                for row, sample in enumerate(_samples(part)):
                    if isinstance(sample, torch.Tensor | np.ndarray):
                        sample = (sample,)
                    if not isinstance(sample, tuple | list) or len(sample) not in (1, 2, 3):
                        raise InputError("a sample must be x, (x, label) or (x, label, domain).")
                    ids.append(f"{split}:{row}")
                    splits.append(split)
                    inputs.add(_array(sample[0], ids[-1]))
                    labels.append(_label(sample[1]) if len(sample) > 1 else None)
                    domains += [_name(domain) for domain in sample[2:]]
        if len(domains) not in (0, len(ids)):
            raise InputError("some samples have a domain and some have none.")
    except Exception as error:
        inputs.file.close()
        raise InputError(f"data={reference}: {describe(error)}") from None
    return Listing(
        ids,
        labels,
        splits,
        read=inputs.read,
        domains=domains or None,
        classes=by_number(labels),
        how_to_label="Let each sample be (x, label).",
        pixels=False,
    )


def _samples(part: Any) -> Iterator[Any]:
    if isinstance(part, torch.utils.data.IterableDataset) or not hasattr(part, "__getitem__"):
        if not isinstance(part, Iterable):
            raise InputError(f"it returned a {type(part).__name__}, not a Dataset.")
        return iter(part)
    return (part[row] for row in range(len(part)))


def _array(value: Any, name: str) -> NDArray[np.generic]:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"x is a {type(value).__name__}: make it a tensor.")
    tensor = torch.as_tensor(value).detach().cpu()
    if not tensor.isfinite().all():
        raise InputError(f"sample {name} holds NaN or infinity. Fill or remove it.")
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy())


def _name(value: Any) -> str:
    plain = value.item() if hasattr(value, "item") else value
    if isinstance(plain, float) and not plain.is_integer():
        raise InputError(f"{plain} is not a class or domain: use whole numbers or names.")
    return plain if isinstance(plain, str) else str(int(plain))


def _label(value: Any) -> str | None:
    name = None if value is None else _name(value)
    return None if name == str(UNLABELLED) else name
