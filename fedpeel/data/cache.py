"""The cache: samples are decoded once into a folder that every worker maps into memory."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data import targets
from fedpeel.data.dataset import Dataset
from fedpeel.data.preparation import InputField, Preparation
from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.permissions import private_folder
from fedpeel.text import quantity

_COLUMNS = ("labels", "domains", "groups", "splits", "hashes")
_intact: set[tuple[Path, int]] = set()
"""The input files that this process has verified, each with its time of last change."""


def cache_folder() -> Path:
    """Return the cache's folder: `FEDPEEL_CACHE`, or `fedpeel` in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedpeel"
    return Path(os.environ.get("FEDPEEL_CACHE") or default).absolute()


def own_folder(name: str) -> Path:
    """Create and return a folder in the cache that only this user can read."""
    return private_folder(cache_folder() / name)


def remove(digest: str) -> None:
    """Delete a data set from the cache, if it is there."""
    if re.fullmatch("[0-9a-f]{32}", digest):
        shutil.rmtree(cache_folder() / "data" / digest, ignore_errors=True)


def open_cached(digest: str) -> Dataset | None:
    """Return the data set with this digest, or None. Unlike `checked`, it verifies no sample."""
    folder = cache_folder() / "data" / digest
    try:
        facts = json.loads((folder / "facts.json").read_text())
        inputs = np.load(folder / "inputs.npy", mmap_mode="r", allow_pickle=False)
        columns = np.load(folder / "columns.npy", allow_pickle=False)
        if _digest(columns, facts) != digest:
            return None
        if own := facts.get("targets"):
            values = np.load(folder / targets.FILE, mmap_mode="r", allow_pickle=False)
            facts["targets"] = targets.Targets(own["kind"], values, own["names"], own["sha256"])
    except Exception:  # NumPy parses a damaged header as Python
        return None
    if "layout" in facts:
        facts["layout"] = Preparation.model_validate(facts["layout"])
    if isinstance(facts.get("window"), list):
        facts["window"] = tuple(facts["window"])
    facts["fields"] = tuple(map(InputField.model_validate, facts.get("fields", ())))
    return Dataset(digest, inputs, **dict(zip(_COLUMNS, columns, strict=True)), **facts)


def checked(digest: str) -> Dataset | None:
    """Return the data set with this digest if every sample matches its hash, or else None."""
    if (dataset := open_cached(digest)) is None:
        return None
    path = cache_folder() / "data" / digest / "inputs.npy"
    if dataset.targets and targets.digest(path.parent) != dataset.targets.sha256:
        return None
    if (stamp := (path, path.stat().st_ctime_ns)) not in _intact:
        found = b"".join(map(_hash_of, np.asarray(dataset.inputs)))
        if found != dataset.hashes.astype(">i8").tobytes():
            return None
        _intact.add(stamp)
    return dataset


@contextmanager
def draft() -> Iterator[Path]:
    """Yield a folder for `write_inputs`, which is removed unless `store` keeps it."""
    folder = Path(tempfile.mkdtemp(prefix=".draft-", dir=own_folder("data")))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_inputs(folder: Path, samples: Iterable[tuple[str, NDArray[Any]]], most: int) -> Rows:
    """Write at most `most` named samples, one at a time, and return their hashes."""
    hashes, count = bytearray(), 0
    with (folder / "inputs.npy").open("wb") as file:
        for name, sample in samples:
            if count == 0:
                first_name, first = name, sample
                _check_room(folder, first.nbytes * most)
                _write_header(file, first, most)
            if (sample.shape, sample.dtype) != (first.shape, first.dtype):
                raise InputError(
                    f"Sample {name} is {sample.dtype} {sample.shape}, but {first_name} is "
                    f"{first.dtype} {first.shape}. Give all samples one shape and type.",
                    code="data.inconsistent",
                )
            file.write(sample.tobytes())
            hashes += _hash_of(sample)
            count += 1
        if count:
            _write_header(file, first, count)  # NumPy pads it to one length for any count
        file.flush()
        os.fsync(file.fileno())
    return np.frombuffer(hashes, ">i8").astype(np.int64)


def store(folder: Path, columns: dict[str, Rows], facts: dict[str, Any]) -> str:
    """Complete a draft, move it into the cache, and return its digest."""
    root = folder.parent
    table = np.stack([columns[name] for name in _COLUMNS])
    np.save(folder / "columns.npy", table)
    (folder / "facts.json").write_text(json.dumps(facts))
    digest = _digest(table, facts)
    if checked(digest) is None:
        shutil.rmtree(root / digest, ignore_errors=True)
        folder.chmod(root.stat().st_mode)
        folder.rename(root / digest)
    else:
        (folder / "facts.json").replace(root / digest / "facts.json")
    return digest


def _digest(columns: Rows, facts: dict[str, Any]) -> str:
    """Return the digest of a data set. Stored runs resume by it, so it must never change."""
    content = json.dumps({key: value for key, value in facts.items() if key != "notes"})
    return hashlib.sha256(columns.tobytes() + content.encode()).hexdigest()[:32]


def _hash_of(sample: NDArray[Any]) -> bytes:
    return hashlib.sha256(_kind(sample.dtype, sample.shape) + sample.tobytes()).digest()[:8]


@cache
def _kind(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{dtype}{shape}".encode()


def _write_header(file: IO[bytes], sample: NDArray[Any], count: int) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(sample.dtype), "shape": (count, *sample.shape)}
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"fortran_order": False})


def _check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The decoded data needs {quantity(needed, 'B')}, but {cache_folder()} has "
            f"{quantity(free, 'B')} free. Lower data.size or data.limit, or set FEDPEEL_CACHE.",
            code="data.cache-unusable",
        )


def files_of(digest: str) -> dict[str, bytes]:
    """Return the files of a cached data set, for `adopt` on another machine."""
    return {file.name: file.read_bytes() for file in (cache_folder() / "data" / digest).iterdir()}


def adopt(digest: str, files: Mapping[str, bytes]) -> None:
    """Put a data set that `files_of` gave into this machine's cache."""
    with draft() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        if checked(digest) is None:
            shutil.rmtree(folder.with_name(digest), ignore_errors=True)
        with suppress(OSError):  # another worker on this machine stored it first
            folder.rename(folder.with_name(digest))
