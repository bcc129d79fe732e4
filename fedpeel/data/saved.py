"""Writes and reads a partition as a JSON file, to share it with other programs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedpeel.config.files import read_text
from fedpeel.data.dataset import Dataset
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import SPLITS, UNLABELLED, Share, split_named
from fedpeel.errors import InputError, reason
from fedpeel.text import printable

_MAX_BYTES = 2_000_000_000
_LAYOUT = 'Write it as {"clients": {"NAME": {"train": ["train:0", ...], "test": [...]}, ...}}.'


def write_partition(path: Path, dataset: Dataset, shares: Mapping[str, Share]) -> None:
    """Write each client's sample ids by split. An existing file is not overwritten."""
    clients = {
        name: {
            split: [dataset.ids[row] for row in np.sort(rows)]
            for split, rows in share.items()
            if len(rows) or split == "test"
        }
        for name, share in shares.items()
    }
    content = json.dumps({"format": 1, "clients": clients}, indent=1)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        try:
            path.write_text(content)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(
            f"Could not write {path}: {reason(error)}. Choose another `out`.",
            code="partition.unwritable",
        ) from None


def read_partition(
    file: str, dataset: Dataset, settings: DataSettings, clients: int | None
) -> dict[str, Share]:
    """Return the clients' shares that a file lists."""
    if settings.holdout:
        raise InputError(
            f"{file} fixes the splits: leave out data.holdout.", code="data.bad-setting"
        )
    listed = _clients_in(Path(file))
    if clients not in (None, len(listed)):
        raise InputError(
            f"{file} has {len(listed)} clients: leave out clients={clients}.",
            code="partition.client-count",
        )
    unused = {name: row for row, name in enumerate(dataset.ids)}
    shares: dict[str, Share] = {}
    for client, splits in listed.items():
        share = shares[printable(client)] = {}
        for key, ids in splits.items():
            split = key if key in SPLITS else split_named(key)
            if split is None or not isinstance(ids, list):
                raise InputError(
                    f"{file}: `{key}` of {client} is not a split with a list of samples. {_LAYOUT}",
                    code="partition.bad-file",
                )
            rows = [unused.pop(name, None) if isinstance(name, str) else None for name in ids]
            if None in rows:
                name = ids[rows.index(None)]
                problem = "is listed twice" if name in dataset.ids else "is not in the data"
                raise InputError(
                    f"{file}: sample {name!r} {problem}. Samples are named like "
                    f"{dataset.ids[0]!r}. Use the data and data.limit that the file was made for.",
                    code="partition.bad-file",
                )
            share[split] = np.sort(np.array(rows, dtype=np.int64))
            blank = share[split][dataset.labels[share[split]] == UNLABELLED]
            if split != "train" and len(blank):
                raise InputError(
                    f"{file}: sample {dataset.ids[blank[0]]!r} has no label, so it cannot be "
                    f"scored in `{key}`. Move it to `train`.",
                    code="partition.bad-file",
                )
        for split in ("train", "unseen"):
            share.setdefault(split, np.zeros(0, np.int64))
    return shares


def _clients_in(path: Path) -> dict[str, dict[str, Any]]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a name occurs twice")
        return dict(pairs)

    text = read_text(path, _MAX_BYTES)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. {_LAYOUT}", code="partition.bad-file"
        ) from None
    clients = content.get("clients") if isinstance(content, dict) else None
    if not (isinstance(clients, dict) and clients) or any(
        not isinstance(splits, dict) for splits in clients.values()
    ):
        raise InputError(f"{path} is not a partition. {_LAYOUT}", code="partition.bad-file")
    if content.get("format", 1) not in (1, "1"):
        raise InputError(
            f"{path} has format {content['format']!r}: this fedpeel reads format 1.",
            code="partition.bad-file",
        )
    return clients
