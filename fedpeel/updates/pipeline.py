"""The stages that an update passes between a client's training and the server's rule.

The client applies them in the order clip, noise, compress, mask. The server applies their other
halves in the reverse order.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from fedpeel.accounting import Mechanism
from fedpeel.randomness import Key
from fedpeel.training.client import Client
from fedpeel.trees import Tensors, Tree
from fedpeel.updates.update import Update


@dataclass
class Sender:
    """What the stages' client halves work with."""

    client: Client
    seed: Key
    """The key of this client's random streams in this round."""
    terms: Callable[[Tree], Tree]
    """Turns an update into terms that all clients' can be added to."""
    saved: Tree
    """Each stage's state under its name. It is saved with the client's state."""
    secrets: Tree = field(default_factory=dict)
    """What stays with the client until later exchanges of this round ask for it."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """The dtypes that the server cannot tell from what travels."""


@dataclass(frozen=True)
class Receiver:
    """What the stages' server halves work with in one round."""

    current: Callable[[], Tensors]
    """Gives the shared weights that the round began with."""
    expected: int
    """The number of clients that are sampled for a round."""
    charged: Mapping[str, Mechanism]
    """Under differential privacy, what each client has been charged for this round."""
    secure_sum: Callable[[list[Update]], Update]
    """Runs the exchanges of a secure aggregation with the clients that have sent their keys."""


class Stage:
    """One step of the pipeline. Each half does nothing by default."""

    def prepare(self, client: Client, hook: str, mechanism: Mechanism | None, key: bytes) -> None:
        """At the client, before a hook runs. `key` is secret, and new for each request."""

    def send(self, update: Tree, sender: Sender) -> Tree:
        """At the client: return what goes on in place of the update."""
        return update

    def receive(self, payload: Tree, sent: Tree, left_out: list[str]) -> Tree:
        """At the server: undo `send` for one client. Raising an error rejects that client."""
        return payload

    def combine(self, updates: Iterable[Update], receiver: Receiver) -> Iterable[Update]:
        """At the server: return what the strategy gets in place of the round's updates."""
        return updates

    def hides_updates(self) -> bool:
        """Return whether the server learns only the sum of the updates."""
        return False


@dataclass(frozen=True)
class Pipeline(Stage):
    """Several stages as one."""

    stages: tuple[Stage, ...] = ()

    def prepare(self, client: Client, hook: str, mechanism: Mechanism | None, key: bytes) -> None:
        for stage in self.stages:
            stage.prepare(client, hook, mechanism, key)

    def send(self, update: Tree, sender: Sender) -> Tree:
        for stage in self.stages:
            update = stage.send(update, sender)
        return update

    def receive(self, payload: Tree, sent: Tree, left_out: list[str]) -> Tree:
        for stage in reversed(self.stages):
            payload = stage.receive(payload, sent, left_out)
        return payload

    def combine(self, updates: Iterable[Update], receiver: Receiver) -> Iterable[Update]:
        for stage in reversed(self.stages):
            updates = stage.combine(updates, receiver)
        return updates

    def hides_updates(self) -> bool:
        return any(stage.hides_updates() for stage in self.stages)
