"""Computing what a model's frozen first layers give for a client's samples, and keeping it."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.permissions import private_folder
from fedpeel.runs.files import draft_in, write_whole
from fedpeel.text import quantity
from fedpeel.training.batches import Batches, Column, OnDisk
from fedpeel.training.frozen.prefix import Prefix

MOST_HELD_BYTES = 2**30


class FrozenOutputs:
    """One worker's view of the outputs, by client and split. Up to 1 GiB stays in memory.

    The rest lies in files. So does everything where other processes serve the same clients, so
    that only one of them computes it.
    """

    def __init__(self, folder: Path, device: torch.device, note: Callable[[str], None]) -> None:
        self._folder, self._device, self._note = folder, device, note
        self.alone = False
        """Whether this process serves every request of the run."""
        self._held: dict[str, list[Column] | None] = {}
        self._facts: dict[str, Any] = {}
        self._room = MOST_HELD_BYTES

    def columns(
        self, name: str, split: str, prefix: Prefix, model: nn.Module, data: Callable[[], Batches]
    ) -> list[Column] | None:
        """Return the prefix's outputs, or None if they cannot be kept. `model` is in eval mode."""
        key = _key(name, split, prefix)
        if key not in self._held:
            files = [self._folder / f"{key}-{at}.npy" for at in range(len(prefix.kept))]
            if all(file.exists() for file in files):
                self._held[key] = [self._opened(file) for file in files]
            else:
                self._held[key] = self._computed(files, prefix, model, data())
        return self._held[key]

    def remembered(self, name: str, prefix: Prefix, compute: Callable[[], Any]) -> Any:
        """Return what `compute` once gave for this client. JSON must be able to hold it."""
        key = _key(name, "layers", prefix)
        if key not in self._facts:
            file = self._folder / f"{key}.json"
            self._facts[key] = json.loads(file.read_bytes()) if file.exists() else compute()
            if not (self.alone or file.exists()):
                private_folder(self._folder)
                write_whole(file, json.dumps(self._facts[key]).encode())
        return self._facts[key]

    def _computed(
        self, files: list[Path], prefix: Prefix, model: nn.Module, data: Batches
    ) -> list[Column] | None:
        size = data.samples * prefix.bytes
        shapes = [(data.samples, *cut.shape) for cut in prefix.kept]
        if self.alone and size <= self._room:
            held = [
                torch.empty(shape, dtype=cut.dtype, device=self._device)
                for shape, cut in zip(shapes, prefix.kept, strict=True)
            ]
            self._room -= size
            return [*held] if _fill(held, prefix, model, data) else None
        if size > shutil.disk_usage(private_folder(self._folder)).free / 2:
            self._note(
                "The disk has too little room for the frozen layers' outputs, "
                f"{quantity(prefix.bytes, 'B')} a sample, so some are computed in every pass. "
                "Make room where the run folder lies, or set reuse-frozen=false."
            )
            return None
        with ExitStack() as stack:
            drafts = [stack.enter_context(draft_in(self._folder)) for _ in files]
            dtypes = [str(cut.dtype).removeprefix("torch.") for cut in prefix.kept]
            arrays = [
                np.lib.format.open_memmap(draft, "w+", dtype, shape)
                for draft, dtype, shape in zip(drafts, dtypes, shapes, strict=True)
            ]
            if not _fill(list(map(torch.from_numpy, arrays)), prefix, model, data):
                return None
            for array, draft, file in zip(arrays, drafts, files, strict=True):
                array.flush()
                draft.replace(file)
        return [self._opened(file) for file in files]

    def _opened(self, file: Path) -> Column:
        size = file.stat().st_size
        if size <= self._room:
            self._room -= size
            return torch.from_numpy(np.load(file)).to(self._device)
        # Mapped anew for each batch, since a process can have only so many files open.
        return OnDisk(lambda rows: np.array(np.load(file, mmap_mode="r")[rows]), self._device)


def _fill(columns: list[Tensor], prefix: Prefix, model: nn.Module, data: Batches) -> bool:
    """Write the outputs into the columns. Their last bits can depend on the batches."""
    parts = zip(*(column.split(data.sizes()) for column in columns), strict=True)
    for batch, targets in zip(data, parts, strict=True):
        if (values := prefix.record(model, batch.inputs)) is None:
            return False
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
    return True


def _key(name: str, split: str, prefix: Prefix) -> str:
    return hashlib.sha256(ascii((name, split, prefix.kept)).encode()).hexdigest()[:32]
