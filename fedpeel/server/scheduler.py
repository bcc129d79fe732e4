"""Which clients' updates a round aggregates, and which model each has trained from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fedpeel.experiment import Experiment
from fedpeel.randomness import stream
from fedpeel.runs.manifest import Assignment, Snapshot
from fedpeel.training.client import Profile


class Turns(NamedTuple):
    due: list[Assignment]
    """The turns whose updates this round aggregates, in the order of summation."""
    queue: list[Assignment]
    """The turns that are still under way. They are committed with the round."""


class Scheduler(Protocol):
    def next_round(self, start: Snapshot, clients: Sequence[Profile]) -> Turns:
        """Return the turns of the round after `start`, from nothing but the arguments."""


@dataclass(frozen=True)
class Synchronous:
    """Every sampled client trains from the newest model, and the round waits for all of them.

    Its clock counts rounds.
    """

    experiment: Experiment

    def next_round(self, start: Snapshot, clients: Sequence[Profile]) -> Turns:
        round, version = start.round + 1, start.version
        sampled = sample(self.experiment, clients, round)
        return Turns(
            [Assignment(client=at.name, version=version, time=round) for at in sampled], []
        )


def sample(experiment: Experiment, clients: Sequence[Profile], round: int) -> list[Profile]:
    """Return the clients of a synchronous round. They follow from the seed and the round."""
    count = experiment.clients_a_round(len(clients))
    chosen = stream(experiment.seed, round, "sampling").permutation(len(clients))[:count]
    return largest_first([clients[index] for index in chosen])


def largest_first(clients: Sequence[Profile]) -> list[Profile]:
    """Return the order of dispatch and of summation. A round ends soonest in this order."""
    return sorted(clients, key=lambda who: (-who.samples, who.index))


def drops_out(experiment: Experiment, who: Profile, round: int) -> bool:
    chance = experiment.client_dropout
    return chance > 0 and stream(experiment.seed, round, who.name, "dropout").random() < chance
