"""The stages of differential privacy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedpeel.accounting import Mechanism
from fedpeel.errors import RefusedError
from fedpeel.training.client import Client, Profile
from fedpeel.training.noise import add_noise
from fedpeel.trees import Tensors, Tree
from fedpeel.updates.pipeline import Receiver, Sender, Stage
from fedpeel.updates.update import Update


class SampleNoise(Stage):
    """DP-SGD: makes the client's one `fit` clip each sample's gradient and add noise."""

    def prepare(self, client: Client, hook: str, mechanism: Mechanism | None, key: bytes) -> None:
        if hook != "train" or mechanism is None:
            raise RefusedError(
                "Under DP-SGD it trains only with the noise that it is told.",
                code="privacy.no-noise-given",
            )
        client._mechanism, client._secret = mechanism, key


@dataclass(frozen=True)
class Clip(Stage):
    """Limits the norm of a client's change of the weights, and sends nothing else."""

    norm: float

    def send(self, update: Tree, sender: Sender) -> Tree:
        start = sender.client.received["weights"]
        return {"weights": clipped(update["weights"], start, self.norm)}


@dataclass(frozen=True)
class ClientNoise(Stage):
    """DP-FedAvg (McMahan et al., 2018): the server adds noise to the sum of the clipped changes.

    The new weights are g + (Σ changes + noise) / expected clients, so an absent client counts as
    no change. A codec can add to a change's norm, so the server clips what it gets once more.
    """

    norm: float

    def combine(self, updates: Iterable[Update], receiver: Receiver) -> Iterable[Update]:
        current, total, clients = receiver.current(), Tensors(), list[Profile]()
        for update in updates:
            members = update.summed or (update.who,)
            for name, tensor in clipped(update.payload["weights"], current, self.norm).items():
                if current[name].is_floating_point():
                    total[name] = total.get(name, 0) + len(members) * (tensor - current[name])
            clients += members
        noise = max(mechanism.noise for mechanism in receiver.charged.values())
        add_noise(list(total.values()), noise * self.norm)
        mean = {name: current[name] + change / receiver.expected for name, change in total.items()}
        return [Update.of_all(clients, {"weights": mean}, current, {})]


def clipped(weights: Tensors, start: Tensors, norm: float) -> Tensors:
    """Return the weights, moved at most `norm` away from `start`. Counters keep their start."""
    changes = {
        name: each - start[name].to(each.device)
        for name, each in weights.items()
        if each.is_floating_point()
    }
    size = math.hypot(*(float(each.cpu().double().norm()) for each in changes.values()))
    kept = {name: start[name].to(each.device).clone() for name, each in weights.items()}
    for name, change in changes.items():
        kept[name] += change * (norm / max(size, norm))
    return kept
