"""The Ray actor that runs the ClientApp."""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray

from fedpeel.config import code
from fedpeel.data import cache
from fedpeel.training import hardware
from fedpeel.transport.engines.inline import InlineGrid
from fedpeel.transport.engines.objects import Arrays, as_arrays, emptied, filled
from fedpeel.transport.flower import DirectMessage

Files = dict[str, bytes]


class Worker:
    def __init__(self, home: dict[str, str], folder: str | None) -> None:
        os.environ.update(home)  # Ray itself was started with a scratch home
        if folder:
            os.chdir(folder)
        self._copies = ExitStack()
        hardware.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all that torch has imported

    def configure(
        self, import_path: list[str], pickled: bytes, sources: Files, stored: Files
    ) -> None:
        """Prepare for a run. `sources` and `stored` are for a machine that lacks those files."""
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._copies.close()
        if sources:
            folder = Path(self._copies.enter_context(tempfile.TemporaryDirectory()))
            copies = {file: folder.joinpath(*Path(file).parts[1:]) for file in sources}
            for file, copy in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(sources[file])
            self._copies.enter_context(code.substituted(copies))
        self._app, live_objects = ray.cloudpickle.loads(pickled)
        self._app.preload(stored)
        code.live_objects.update(live_objects)

    def has_data(self, digest: str) -> bool:
        return cache.checked(digest) is not None

    def take_data(self, digest: str, files: Files) -> None:
        cache.adopt(digest, files)

    def handle(self, messages: list[DirectMessage], *payloads: Arrays) -> tuple[Any, ...]:
        """Return None and then each reply, so the caller can wait without fetching any reply."""
        whole = (filled(*each, [], copy=False) for each in zip(messages, payloads, strict=True))
        replies: list[Any] = InlineGrid(self._app).send_and_receive(whole)
        return None, *((reply, *map(as_arrays, emptied(reply))) for reply in replies)
