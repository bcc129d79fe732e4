"""Differential privacy for whole clients, as in DP-FedAvg (McMahan et al., 2018)."""

from collections.abc import Iterable

from fedpeel.strategies import sums
from fedpeel.strategies.server import Update
from fedpeel.training.client import Profile
from fedpeel.training.noise import add_noise, clipped
from fedpeel.trees import Tensors


def noisy_mean(
    updates: Iterable[Update], current: Tensors, clip: float, noise: float, expected: int
) -> Update:
    """g + (Σ clipped changes + noise) / the `expected` clients, so an absent one counts as zero.

    Clients clip too. But a codec may add to the norm, so what has come is clipped again.
    """
    total, clients = Tensors(), list[Profile]()
    for update in updates:
        members = update.summed or (update.who,)
        weights = clipped(update.payload["weights"], current, clip)
        for name, tensor in weights.items():
            if current[name].is_floating_point():
                total[name] = total.get(name, 0) + len(members) * (tensor - current[name])
        clients += members
    add_noise(list(total.values()), noise * clip)
    mean = {name: current[name] + change / expected for name, change in total.items()}
    return sums.as_update({"weights": mean}, clients, current)
