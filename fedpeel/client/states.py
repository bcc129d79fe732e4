"""Where a client's states lie between messages. Each engine has its own backend."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from fedpeel.runs.files import write_whole
from fedpeel.runs.folder import RunFolder
from fedpeel.transport.messages import Message, Reply, Request, TrainRequest
from fedpeel.trees import Tree, copied


class States:
    """The states of one request, in a run folder that the server and its workers share.

    A state is a tree, and its name is the hash of its content. The empty tree is named "".
    """

    def __init__(self, folder: RunFolder, request: Message[Request]) -> None:
        self._folder, self._request = folder, request
        folder.take_client_files(request.files)

    def get(self, name: str) -> Tree:
        """Return a state that the request names. It must not be changed."""
        folder = self._folder
        return (folder.scratch if folder.scratch.has(name) else folder.clients).load(name)

    def put(self, tree: Tree, lasting: bool = False) -> str:
        """Store a state and return its name. Only a `lasting` one can outlive the round."""
        return (self._folder.clients if lasting else self._folder.scratch).save(tree)

    def pin(self, names: Iterable[str]) -> None:
        """Keep these lasting states, and delete all others."""
        self._folder.clients.sweep(names)
        self._folder.scratch.sweep()

    def handed_over(self, reply: Message[Reply]) -> Message[Reply]:
        """Return the reply with those of its states that the server cannot find by their names."""
        return reply


class InlineStates(States):
    """In the server's process, states stay in memory until the round's commit writes them."""

    def __init__(self, folder: RunFolder, request: Message[Request]) -> None:
        super().__init__(folder, request)
        self._new: Tree = {}

    def get(self, name: str) -> Tree:
        return self._request.states.get(name) or super().get(name)

    def put(self, tree: Tree, lasting: bool = False) -> str:
        if not tree:
            return ""
        name = f"new-{len(self._new)}"  # the server renames it
        self._new[name] = copied(tree)
        return name

    def handed_over(self, reply: Message[Reply]) -> Message[Reply]:
        return replace(reply, states=self._new)


class ClusterStates(States):
    """On a worker without the run folder, states come with the request and leave with the reply."""

    def handed_over(self, reply: Message[Reply]) -> Message[Reply]:
        files = self._folder.client_files(reply.header.state_names())
        self.pin([self._request.header.setup.frozen])
        return replace(reply, files=files)


class SiteStates(States):
    """At a site, states never leave. The server knows only their names."""

    def __init__(self, folder: RunFolder, request: Message[Request]) -> None:
        self._folder, header = folder, request.header
        if isinstance(header, TrainRequest) and not header.continues:
            self._begin_round(header)
        super().__init__(folder, request)

    def _begin_round(self, request: TrainRequest) -> None:
        """Delete the states that no commit names, unless a later round has already begun."""
        mark, latest = self._folder.checkpoint / "round", 0
        with suppress(OSError, ValueError):
            latest = int(mark.read_text())
        if request.round > latest:
            write_whole(mark, str(request.round).encode())
            manifest = self._folder.manifest()
            exported = manifest.client_names() if manifest else ()
            self.pin([request.state, *request.committed, *exported])

    def handed_over(self, reply: Message[Reply]) -> Message[Reply]:
        self._folder.clients.sync()
        return reply


def states_for(folder: RunFolder, request: Message[Request]) -> States:
    setup = request.header.setup
    if setup.agreement:
        return SiteStates(folder, request)
    if setup.inline:
        return InlineStates(folder, request)
    return States(folder, request) if setup.folder else ClusterStates(folder, request)
