"""Who takes part in a round. It follows from the seed and the round alone."""

from collections.abc import Sequence

from fedpeel.experiment import Experiment
from fedpeel.randomness import stream
from fedpeel.training.client import Profile


def sample(experiment: Experiment, clients: Sequence[Profile], round: int) -> list[Profile]:
    count = experiment.clients_a_round(len(clients))
    chosen = stream(experiment.seed, round, "sampling").permutation(len(clients))[:count]
    return largest_first([clients[index] for index in chosen])


def largest_first(clients: Sequence[Profile]) -> list[Profile]:
    """The one order of dispatch and of summation. Starting with the longest work ends soonest."""
    return sorted(clients, key=lambda who: (-who.samples, who.index))


def drops_out(experiment: Experiment, who: Profile, round: int) -> bool:
    chance = experiment.client_dropout
    return chance > 0 and stream(experiment.seed, round, who.name, "dropout").random() < chance
