"""Class prototypes: the mean feature of each class."""

from collections.abc import Callable, Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.parts import classify
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tensors, Tree, same_shapes

UPLOADS = "each class's mean feature and count"


@torch.no_grad()
def class_means(client: Client, of: Callable[[Step], Tensor] = attrgetter("features")) -> Tensors:
    """`means` and `counts` on the training data, in eval mode. An absent class has zeros."""
    client.model.eval()
    classes = torch.arange(client.data.num_classes, device=client.data.labels.device)
    sums: Tensor | int = 0
    for batch in client.data:
        values = of(client.step(batch))
        sums = sums + (batch.labels == classes[:, None]).to(values.dtype) @ values
    counts = client.data.labels.bincount(minlength=client.data.num_classes)
    return {"means": sums / counts.clamp(min=1)[:, None], "counts": counts}


def check_means(update: Update, like: Tensor) -> None:
    found = {key: update.payload[key] for key in update.payload.keys() - {"weights"}}
    same_shapes({"means": like, "counts": like[:, 0]}, found)


class SharesMeans(Strategy):
    """Clients of any architecture get the server's `prototypes`, and answer with class means."""

    shared = None
    needs = frozenset({"labels", "one-feature-size"})
    uploads = UPLOADS

    def train(self, client: Client) -> Tree:
        client.fit()
        return class_means(client)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        check_means(update, sent["prototypes"])


def present_means(update: Update) -> tuple[Tensor, Tensor]:
    """The means of the classes that the client has, and those classes."""
    classes = update.payload["counts"].nonzero()[:, 0]
    return update.payload["means"][classes], classes


class PooledMeans:
    """Each class's mean over the samples of all the updates that are added."""

    def __init__(self, like: Tensor, updates: Iterable[Update] = ()) -> None:
        self._sums, self.counts = torch.zeros_like(like), torch.zeros(len(like))
        for update in updates:
            self.add(update)

    def add(self, update: Update) -> None:
        self._sums += update.payload["means"] * update.payload["counts"][:, None]
        self.counts += update.payload["counts"]

    def or_else(self, old: Tensor) -> Tensor:
        """`old` stands for the classes that nobody sent."""
        return torch.where(self.counts[:, None] > 0, self._sums / self.counts[:, None], old)


def distances(points: Tensor, centres: Tensor) -> Tensor:
    squares = points.square().sum(1, keepdim=True) - 2 * points @ centres.T
    return (squares + centres.square().sum(1)).clamp(min=1e-12).sqrt()


def nearest_gaps(centres: Tensor) -> Tensor:
    """Each one's distance from its nearest neighbour. A lone one has 0."""
    if len(centres) < 2:
        return torch.zeros(1)
    return torch.cdist(centres, centres).fill_diagonal_(torch.inf).min(1).values


def margin_loss(points: Tensor, labels: Tensor, centres: Tensor, margin: Tensor) -> Tensor:
    """The cross-entropy of minus the distances, with `margin` added to that from the own centre."""
    own = labels[:, None] == torch.arange(len(centres), device=labels.device)
    return functional.cross_entropy(-distances(points, centres) - margin * own, labels)


def cosine_loss(points: Tensor, labels: Tensor, centres: Tensor, temperature: float) -> Tensor:
    cosines = functional.normalize(points) @ functional.normalize(centres).T
    return functional.cross_entropy(cosines / temperature, labels)


def calibration_loss(head: nn.Linear, centres: Tensor) -> Tensor:
    """The head's cross-entropy on one centre a class."""
    labels = torch.arange(len(centres), device=centres.device)
    return functional.cross_entropy(classify(head, centres), labels)
