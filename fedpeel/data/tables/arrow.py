"""Reads Parquet files and other Arrow data, with Hugging Face's names for numbered classes."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedpeel.data.tables import cells
from fedpeel.data.tables.columns import Cells
from fedpeel.data.tables.table import CHUNK_ROWS, MANY_ROWS, Chunk, Table
from fedpeel.errors import InputError


def parquet_table(path: Path) -> Table:
    def batches(names: list[str], rows: int) -> Iterator[Any]:
        # Without a buffer, a whole row group is read at once, and that may be the whole file.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(rows, columns=names)

    try:
        return arrow_table(str(path), pq.read_schema(path), batches)
    except (pa.ArrowException, OSError):
        raise InputError(
            f"{path} is not a whole Parquet file. Copy it again.", code="data.damaged-file"
        ) from None


def arrow_table(
    name: str, schema: Any, batches: Callable[[list[str], int], Iterable[Any]]
) -> Table:
    """Return a table over Arrow batches. `batches` takes column names and a batch size."""

    def read(columns: dict[str, int]) -> Iterator[Chunk]:
        names, start = {key: schema.names[at] for key, at in columns.items()}, 1
        wanted = list(names.values()) or schema.names[:1]
        kinds = [schema.field(own).type for own in wanted]
        large = any(pa.types.is_nested(kind) or "binary" in str(kind) for kind in kinds)
        try:
            for batch in batches(wanted, CHUNK_ROWS if large else MANY_ROWS):
                places = range(start, start + batch.num_rows)
                yield Chunk(places, {key: Cells(batch[own]) for key, own in names.items()})
                start = places.stop
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{name} is damaged ({error}). Copy it again.", code="data.damaged-file"
            ) from None

    return Table(name, schema.names, read, "row", class_names=_class_names(schema))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the class names that Hugging Face's metadata gives for integer columns."""
    names = {}
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column in schema:
            if pa.types.is_integer(column.type) and "names" in features.get(column.name, ()):
                names[cells.key(column.name)] = [*map(cells.name, features[column.name]["names"])]
    return names
