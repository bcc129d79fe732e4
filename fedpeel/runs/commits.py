"""Committing a round while the next one trains."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Self

from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.store import Store
from fedpeel.runs.tables import Row
from fedpeel.trees import Tree, size_in_bytes

MOST_HELD_BYTES = 2**30
"""The memory for the clients' states of one round. Further ones are written as they come."""


class Committer:
    """Holds a round's states in memory under provisional names, and writes them on a thread.

    Only a commit gives them the names of their content. At most one is under way, so a kill costs
    the round that is training and perhaps the one before it, which has not been reported yet.
    """

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self.committed = manifest
        """The manifest that is on the disk. A later commit may be under way."""
        self._folder = folder
        self._held: dict[str, tuple[Store, Tree]] = {}
        self._room = MOST_HELD_BYTES
        self._thread = futures.ThreadPoolExecutor(1, "fedpeel-commit")
        self._writing: futures.Future[tuple[Manifest, dict[str, str]]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the commit, even on a second Ctrl-C, since a roll-back may follow."""
        while self._writing and not self._writing.done():
            with suppress(KeyboardInterrupt):
                futures.wait([self._writing])
        self._thread.shutdown()

    def put(self, store: Store, tree: Tree) -> str:
        """Take a tree that nobody is going to change, and return its name.

        It is kept for as long as the manifest names it.
        """
        if store is not self._folder.server:
            self._room -= size_in_bytes(tree)
        if not tree or (self._room < 0 and store is not self._folder.server):
            return store.save(tree)
        name = f"held-{uuid.uuid4().hex}"
        self._held[name] = store, tree
        return name

    def release(self, name: str) -> None:
        """Drop a client's tree that nothing is going to read again, so no commit writes it."""
        if name in self._held:
            self._room += size_in_bytes(self._held.pop(name)[1])

    def held(self, names: Iterable[str]) -> dict[str, Tree]:
        """Return those of these trees that are in memory and not yet in a store."""
        return {name: self._held[name][1] for name in names if name in self._held}

    def get(self, store: Store, name: str) -> Tree:
        """Return the tree of this name. It must not be changed."""
        return self._held[name][1] if name in self._held else store.load(name)

    def submit(
        self, manifest: Manifest, rows: Mapping[str, Iterable[Row]], done: Callable[[], None]
    ) -> Manifest:
        """Begin a commit, and return the manifest to go on from. `done` runs once it counts."""
        manifest = self.settle(manifest)
        self._writing = self._thread.submit(self._write, manifest, dict(self._held), rows, done)
        return manifest

    def settle(self, manifest: Manifest) -> Manifest:
        """Wait for the commit under way, and return the manifest with the names that it made."""
        if self._writing:
            self.committed, names = self._writing.result()
            self._writing = None
            manifest = manifest.renamed(lambda name: names.get(name, name))
            manifest = manifest.model_copy(update={"tables": self.committed.tables})
        named = manifest.server_names() | manifest.client_names()
        self._held = {name: self._held[name] for name in self._held if name in named}
        self._room = MOST_HELD_BYTES
        self._folder.sweep(self.committed, manifest)
        return manifest

    def _write(
        self,
        manifest: Manifest,
        held: dict[str, tuple[Store, Tree]],
        rows: Mapping[str, Iterable[Row]],
        done: Callable[[], None],
    ) -> tuple[Manifest, dict[str, str]]:
        names = {name: store.save(tree) for name, (store, tree) in held.items()}
        manifest = self._folder.commit(manifest.renamed(lambda name: names.get(name, name)), rows)
        self._folder.publish(manifest, "running")
        done()
        return manifest, names
