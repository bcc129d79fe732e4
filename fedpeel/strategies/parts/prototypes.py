"""Class prototypes: the mean feature of each class."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.parts import classify, head_of
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tensors, Tree, same_shapes

UPLOADS = "each class's mean feature and count"
MEANS = Payload(keys=("means", "counts"))
"""The payload of a client that sends what `class_means` returns."""


@torch.no_grad()
def class_means(client: Client, of: Callable[[Step], Tensor] = attrgetter("features")) -> Tensors:
    """Return each class's mean of `of(step)` as `means`, and its number of samples as `counts`.

    They are taken on the training data, in eval mode. A class that the client lacks gets zeros.
    """
    client.model.eval()
    classes = torch.arange(client.data.num_classes, device=client.data.labels.device)
    sums: Tensor | int = 0
    for batch in client.data:
        values = of(client.step(batch))
        sums = sums + (batch.labels == classes[:, None]).to(values.dtype) @ values
    counts = client.data.labels.bincount(minlength=client.data.num_classes)
    return {"means": sums / counts.clamp(min=1)[:, None], "counts": counts}


def check_means(update: Update, like: Tensor) -> None:
    """Raise unless the update has `means` shaped as `like`, and a count for each of its rows."""
    found = {key: update.payload[key] for key in update.payload.keys() & {"means", "counts"}}
    same_shapes({"means": like, "counts": like[:, 0]}, found)


class SharesMeans(Strategy):
    """The base of methods in which clients get `prototypes` and answer with class means.

    No weights travel, so the clients may have different architectures.
    """

    shared = None
    needs = frozenset({"labels", "classes", "one-feature-size"})
    uploads = UPLOADS
    payload = MEANS

    def train(self, client: Client) -> Tree:
        client.fit()
        return class_means(client)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        check_means(update, sent["prototypes"])


class AveragesWithMeans(Strategy):
    """The base of methods that exchange `prototypes` and class means beside FedAvg's weights."""

    needs = frozenset({"labels", "classes"})
    payload = MEANS
    aggregates_sums = True

    def pull(self, model: nn.Module) -> float:
        """Return the weight of the prototype loss. At 0, neither prototypes nor means travel."""
        raise NotImplementedError

    def start(self, server: Server) -> None:
        if self.pull(server.modules["model"]):
            weight = head_of(server.modules["model"]).weight
            server.state["prototypes"] = torch.zeros_like(weight)
            server.state["known"] = torch.zeros(len(weight), dtype=torch.bool)

    def send(self, server: Server, to: Profile) -> Tree:
        keys = [key for key in ("prototypes", "known") if key in server.state]
        return super().send(server, to) | {key: server.state[key] for key in keys}

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        if "prototypes" in sent:
            check_means(update, sent["prototypes"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        if "prototypes" not in server.state:
            super().aggregate(server, updates)
            return
        pooled = PooledMeans(server.state["prototypes"])
        super().aggregate(server, noting(updates, pooled.add))
        pooled.update(server.state)


def gaps(step: Step) -> Tensor:
    """Return each sample's features minus its class's prototype, or 0 if the class has none yet."""
    received, labels = step.client.received, step.batch.labels
    targets, known = received["prototypes"][labels], received["known"][labels, None]
    return torch.where(known, step.features - targets, 0)


def present_means(update: Update) -> tuple[Tensor, Tensor]:
    """Return the means of the classes that the client has, and the indices of those classes."""
    classes = update.payload["counts"].nonzero()[:, 0]
    return update.payload["means"][classes], classes


class PooledMeans:
    """Each class's mean over the samples of all the updates that were added."""

    def __init__(self, like: Tensor, updates: Iterable[Update] = ()) -> None:
        self._sums, self.counts = torch.zeros_like(like), torch.zeros(len(like))
        for update in updates:
            self.add(update)

    def add(self, update: Update) -> None:
        self._sums += update.payload["means"] * update.payload["counts"][:, None]
        self.counts += update.payload["counts"]

    def or_else(self, old: Tensor) -> Tensor:
        """Return the pooled means, with the rows of `old` for classes that no client sent."""
        return torch.where(self.counts[:, None] > 0, self._sums / self.counts[:, None], old)

    def update(self, state: Tree) -> None:
        """Write the pooled means to `state["prototypes"]`, and mark their classes as `known`."""
        state["prototypes"] = self.or_else(state["prototypes"])
        state["known"] |= self.counts > 0


def distances(points: Tensor, centres: Tensor) -> Tensor:
    """Return the Euclidean distance from each point to each centre."""
    squares = points.square().sum(1, keepdim=True) - 2 * points @ centres.T
    return (squares + centres.square().sum(1)).clamp(min=1e-12).sqrt()


def nearest_gaps(centres: Tensor) -> Tensor:
    """Return each centre's distance from its nearest neighbour, or 0 if there is only one."""
    if len(centres) < 2:
        return torch.zeros(1)
    return torch.cdist(centres, centres).fill_diagonal_(torch.inf).min(1).values


def margin_loss(points: Tensor, labels: Tensor, centres: Tensor, margin: Tensor) -> Tensor:
    """Return the cross-entropy of the negated distances from the points to the centres.

    `margin` is added to each point's distance from the centre of its own class.
    """
    own = labels[:, None] == torch.arange(len(centres), device=labels.device)
    return functional.cross_entropy(-distances(points, centres) - margin * own, labels)


def cosine_loss(points: Tensor, labels: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy of the cosines between points and centres, over `temperature`."""
    cosines = functional.normalize(points) @ functional.normalize(centres).T
    return functional.cross_entropy(cosines / temperature, labels)


def calibration_loss(head: nn.Linear, centres: Tensor) -> Tensor:
    """Return the head's cross-entropy on the centres, where row c is a sample of class c."""
    labels = torch.arange(len(centres), device=centres.device)
    return functional.cross_entropy(classify(head, centres), labels)
