"""Parquet in the Hugging Face layout: one file, or train and test, or shards of them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Rows, Source, groups_from_names, split_named, stamp_of
from fedpeel.errors import InputError
from fedpeel.text import listed, suggest

_USUAL_NAMES = {
    "image": ("image", "img", "picture", "photo"),
    "label": ("label", "labels", "fine_label", "class", "target", "category"),
    "domain": ("domain", "site"),
}


def parquet_files(root: Path, files: list[Path], settings: DataSettings) -> Source:
    return Source(lambda: _listing(root, files, settings), stamp_of(files))


class _Shard:
    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path = path
        try:
            self.schema = pq.read_schema(path)
            self.rows = pq.read_metadata(path).num_rows
        except (pa.ArrowException, OSError):
            raise InputError(f"{path} is not a whole Parquet file. Copy it again.") from None
        self.image = self._find("image", None)
        self.label = self._find("label", settings.label)
        self.domain = self._find("domain", settings.domain)
        if self.image is None:
            raise InputError(f"{path} has no `image` column, only {listed(self.schema.names)}.")

    def _find(self, role: str, given: str | None) -> str | None:
        by_name: dict[str, str] = {name.strip().lower(): name for name in self.schema.names}
        if given is None:
            return next((by_name[name] for name in _USUAL_NAMES[role] if name in by_name), None)
        if given.lower() not in by_name:
            advice = suggest(given, self.schema.names)
            raise InputError(f"data.{role}: {self.path} has no column `{given}`. {advice}")
        return given if given in self.schema.names else by_name[given.lower()]

    def names_in(self, column: str | None) -> list[str] | None:
        """What the numbers in a Hugging Face ClassLabel column stand for."""
        try:
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            names = [str(name) for name in features[column]["names"]]
        except (KeyError, TypeError, ValueError):
            return None
        return names if pa.types.is_integer(self.schema.field(column).type) else None

    def cells(self, column: str | None) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self.path) as file:
                for batch in file.iter_batches(512, columns=[column]):
                    yield from batch.column(0).to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.path} is damaged ({error}). Copy it again.") from None

    def labels(self) -> list[str | None]:
        texts = self.texts(self.label, needed=False) if self.label else [""] * self.rows
        return [text or None for text in texts]

    def texts(self, column: str | None, needed: bool = True) -> list[str]:
        names, texts = self.names_in(column), []
        for row, cell in enumerate(self.cells(column)):
            blank = cell is None or cell != cell or not str(cell).strip()
            if blank or (names and not 0 <= cell < len(names)):
                if needed:
                    raise InputError(f"{self.path}: row {row} has no `{column}`. Fill it.")
                texts.append("")
                continue
            if isinstance(cell, list | dict):
                raise InputError(f"{self.path}: `{column}` must hold one value a row, not several.")
            whole = isinstance(cell, float) and cell.is_integer()
            texts.append(names[cell] if names else str(int(cell) if whole else cell).strip())
        return texts

    def groups(self, group: str) -> list[str]:
        if group.lower() in (name.lower() for name in self.schema.names):
            return self.texts(self._find("group", group))
        paths = [
            cell["path"] if isinstance(cell, dict) else cell for cell in self.cells(self.image)
        ]
        names = [path if isinstance(path, str) else "" for path in paths]
        return groups_from_names(names, group, f"Or name a column: {listed(self.schema.names)}.")

    def images(self, rows: Rows) -> Iterator[bytes | Path]:
        wanted = set(rows.tolist())
        for row, cell in enumerate(self.cells(self.image) if wanted else ()):
            if row in wanted:
                image = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
                if not isinstance(image, bytes | str):
                    raise InputError(f"{self.path}: row {row} has no image file. Remove the row.")
                yield image if isinstance(image, bytes) else self.path.parent / image


def _listing(root: Path, files: list[Path], settings: DataSettings) -> Listing:
    shards = [_Shard(file, settings) for file in files]
    named = [_split_of(file.relative_to(root)) for file in files]
    for column, what in ((named, "a split in its name"), ([s.domain for s in shards], "domains")):
        if any(column) and not all(column):
            raise InputError(
                f"{files[column.index(None)]} lacks {what}, unlike the other Parquet files there. "
                "Make them alike, or move it away."
            )
    ids: list[str] = []
    splits: list[str] = []
    seen: Counter[str] = Counter()
    for shard, name in zip(shards, named, strict=True):
        split = (name if len(files) > 1 else None) or "train"
        ids += [f"{split}:{seen[split] + row}" for row in range(shard.rows)]
        splits += [split] * shard.rows
        seen[split] += shard.rows
    starts = np.cumsum([0] + [shard.rows for shard in shards])

    def read(rows: Rows) -> Iterator[bytes | Path]:
        for shard, start in zip(shards, starts, strict=False):
            yield from shard.images(rows[(rows >= start) & (rows < start + shard.rows)] - start)

    group, has_domains = settings.group, shards[0].domain is not None
    return Listing(
        ids=ids,
        splits=splits,
        labels=[text for shard in shards for text in shard.labels()],
        domains=[text for s in shards for text in s.texts(s.domain)] if has_domains else None,
        groups=[text for shard in shards for text in shard.groups(group)] if group else None,
        classes=shards[0].names_in(shards[0].label),
        read=read,
        how_to_label="Name their column with data.label.",
    )


def _split_of(path: Path) -> str | None:
    words = reversed(re.findall("[A-Za-z]+", str(path)))
    return next(filter(None, map(split_named, words)), None)
