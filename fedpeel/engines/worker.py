"""The Ray actor that runs the ClientApp."""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import ray
from flwr.app import Message

from fedpeel.data import cache
from fedpeel.federation import wire
from fedpeel.settings import code
from fedpeel.training import hardware


class Worker:
    def __init__(self, home: dict[str, str], folder: str | None) -> None:
        os.environ.update(home)  # Ray itself was started with a scratch home
        if folder:
            os.chdir(folder)
        self._copies = ExitStack()
        hardware.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all that torch has imported

    def equip(self, import_path: list[str], parcel: bytes, sources: dict[str, bytes]) -> None:
        """`sources` are the user's files, for a machine that may not have them."""
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._copies.close()
        if sources:
            folder = Path(self._copies.enter_context(tempfile.TemporaryDirectory()))
            copies = {file: folder.joinpath(*Path(file).parts[1:]) for file in sources}
            for file, copy in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(sources[file])
            self._copies.enter_context(code.substituted(copies))
        self._app, live_objects = ray.cloudpickle.loads(parcel)
        code.live_objects.update(live_objects)

    def has_data(self, digest: str) -> bool:
        return cache.open_cached(digest) is not None

    def take_data(self, digest: str, files: dict[str, bytes]) -> None:
        cache.adopt(digest, files)

    @ray.method(num_returns=2)
    def handle(self, message: Message) -> tuple[None, Message]:
        """The first result tells that it is done, while the reply stays in the object store."""
        return None, self._app(message, wire.local_context())
