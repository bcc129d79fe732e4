"""Opening a table by its file's suffix."""

from collections.abc import Collection
from pathlib import Path

from fedpeel.data.tables.delimited import delimited_table
from fedpeel.data.tables.jsonlines import json_table
from fedpeel.data.tables.table import Table
from fedpeel.settings.files import TextFile

PARQUET = (".parquet", ".pq")
_JSON = (".jsonl", ".ndjson", ".json")
CERTAIN = (*PARQUET, ".csv", ".tsv", ".jsonl", ".ndjson")
SUFFIXES = (*CERTAIN, ".json", ".txt", ".tab")
"""The further ones are tables only where a user names the file."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_table(path: Path, expected: Collection[str], encoding: str | None = None) -> Table:
    if suffix_of(path) in PARQUET:
        from fedpeel.data.tables.arrow import parquet_table

        table = parquet_table(path)
    else:
        file = TextFile(path, encoding)
        table = json_table(file) if suffix_of(path) in _JSON else delimited_table(file, expected)
        table.notes += file.notes
    table.folder = path.parent
    return table
