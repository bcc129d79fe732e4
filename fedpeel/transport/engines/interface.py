"""What the engines have to know of the client and of a run. They import neither."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp

from fedpeel.transport.messages import Message, TrainRequest


class EngineApp(ClientApp):
    """A ClientApp with the two further callbacks that fedpeel's own engines use.

    Args:
        begin: Starts a request's training on a GPU ahead of its turn, and returns whether it could.
        preload: Takes the run's stored files, on a worker that does not have the run folder.
    """

    def __init__(
        self,
        begin: Callable[[Message[TrainRequest]], bool],
        preload: Callable[[Mapping[str, bytes]], None],
    ) -> None:
        super().__init__()
        self.begin, self.preload = begin, preload


@dataclass(frozen=True)
class Workload:
    """The workers that a run needs, and what they need of the run."""

    inline: bool
    workers: int
    threads: int
    streams: int
    device: str
    timeout: float
    folder: Path
    dataset: str
    """The digest of the cached data."""
    frozen: str
    """The name of the stored frozen weights."""
    code: list[str]
    """The paths of the user's source files."""
    live_objects: dict[str, Any]
    """The classes and functions that were given in Python, by reference."""
    copies_updates: bool
    """Whether the server may change or keep an update, and so needs a copy of its own."""
