"""Samples decoded once into a folder that every worker maps into memory."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.source import Rows, Share
from fedpeel.errors import InputError
from fedpeel.text import quantity

_COLUMNS = ("labels", "domains", "groups", "splits", "hashes")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedpeel"
    return Path(os.environ.get("FEDPEEL_CACHE") or default).absolute()


@dataclass(frozen=True, eq=False)
class Dataset:
    """All samples of a source. Each array has one entry a sample."""

    digest: str
    """Of the whole content, which it names in the cache."""
    inputs: NDArray[Any]
    pixels: bool
    """True: uint8 images, height × width × channels. False: the model's input as it is."""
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

    @property
    def input_shape(self) -> tuple[int, ...]:
        shape = self.inputs.shape[1:]
        return (shape[2], *shape[:2]) if self.pixels else shape

    @property
    def has_domains(self) -> bool:
        return self.domain_names != [""]

    def fitted_to(self, shares: Mapping[str, Share]) -> "Dataset":
        """With whatever its preparation learns from these clients' training rows."""
        return self

    def take(self, rows: Rows) -> NDArray[Any]:
        """The inputs of these rows, prepared."""
        return self.inputs[rows]


def open_cached(digest: str) -> Dataset | None:
    """The data set with this content, if the cache has it whole."""
    folder = cache_folder() / "data" / digest
    try:
        facts = json.loads((folder / "facts.json").read_text())
        inputs = np.load(folder / "inputs.npy", mmap_mode="r", allow_pickle=False)
        columns = np.load(folder / "columns.npy", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
    return Dataset(digest, inputs, **dict(zip(_COLUMNS, columns, strict=True)), **facts)


def store(samples: Iterable[NDArray[Any]], columns: dict[str, Rows], facts: dict[str, Any]) -> str:
    """Write a data set, of which only one sample is ever in memory, and return its digest."""
    root = cache_folder() / "data"
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=root))
    try:
        hashes = _write_inputs(draft / "inputs.npy", samples, facts["ids"])
        table = np.stack([(columns | {"hashes": hashes})[name] for name in _COLUMNS])
        np.save(draft / "columns.npy", table)
        (draft / "facts.json").write_text(json.dumps(facts))
        content = json.dumps({key: value for key, value in facts.items() if key != "notes"})
        digest = hashlib.sha256(table.tobytes() + content.encode()).hexdigest()[:32]
        if open_cached(digest) is None:
            shutil.rmtree(root / digest, ignore_errors=True)
            draft.chmod(root.stat().st_mode)
            draft.rename(root / digest)
        else:
            (draft / "facts.json").replace(root / digest / "facts.json")
        return digest
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_inputs(path: Path, samples: Iterable[NDArray[Any]], ids: list[str]) -> Rows:
    hashes = np.zeros(len(ids), np.int64)
    with path.open("wb") as file:
        for row, sample in enumerate(samples):
            if row == 0:
                first = sample
                _check_room(path.parent, first.nbytes * len(ids))
                header = {"descr": first.dtype.str, "shape": (len(ids), *first.shape)}
                np.lib.format.write_array_header_1_0(file, header | {"fortran_order": False})
            if (sample.shape, sample.dtype) != (first.shape, first.dtype):
                raise InputError(
                    f"Sample {ids[row]} is {sample.dtype} {sample.shape}, but {ids[0]} is "
                    f"{first.dtype} {first.shape}. Give all samples one shape and type."
                )
            data = sample.tobytes()
            file.write(data)
            digest = hashlib.sha256(f"{first.dtype}{first.shape}".encode() + data).digest()
            hashes[row] = int.from_bytes(digest[:8], "big", signed=True)
        file.flush()
        os.fsync(file.fileno())
    return hashes


def _check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The decoded data needs {quantity(needed, 'B')}, but {cache_folder()} has "
            f"{quantity(free, 'B')} free. Lower data.size or data.limit, or set FEDPEEL_CACHE."
        )
