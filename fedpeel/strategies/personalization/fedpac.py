from collections.abc import Iterator

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from fedpeel.models import select
from fedpeel.models.parts import head_of
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.tasks.features import features_of
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tensors, Tree, same_shapes


class FedPAC(prototypes.AveragesWithMeans):
    """Align features with prototypes, and mix the heads of similar clients (Xu et al., 2023).

    A client first trains its head. It then trains the extractor, with λ · mean((feature −
    prototype)²) added to the loss.

    The client's next head is Σ α_j head_j over the round's clients, for the α on the simplex that
    minimises Σ α_j² V_j + ‖Σ α_j (h − h_j)‖². Each row of h is a class's share times its mean
    feature, and V is the variance of that estimate.

    Two choices are ours: features are taken in eval mode, and a client that has not trained yet
    gets the mean head.
    """

    lambda_: NonNegativeFloat = 1.0
    """λ: the pull of features towards the global prototypes."""
    head_epochs: NonNegativeInt = 1
    """The number of epochs for the head. The extractor trains for `epochs`."""
    head_lr: NonNegativeFloat = 0.1
    """The learning rate of the head."""

    needs = frozenset({"labels", "classes", "trainable-head", "trainable-extractor"})
    refuses = frozenset({"private"})
    uploads = f"the model, {prototypes.UPLOADS} before and after training, and their variance"
    payload = Payload(keys=("means", "counts", "before"))

    def pull(self, model: nn.Module) -> float:
        return self.lambda_

    def send(self, server: Server, to: Profile) -> Tree:
        head = server.state.get("heads", {}).get(str(to.index))
        sent = super().send(server, to)
        if head:
            sent["head"] = head
        return sent

    def receive(self, client: Client) -> None:
        self.load(client.modules, client.received["weights"] | client.received.get("head", {}))

    def train(self, client: Client) -> Tree:
        features, labels = features_of(client.model, client.data)
        h = features.new_zeros(client.data.num_classes, features.shape[1])
        h.index_add_(0, labels, features / len(labels))
        variance = (features.square().sum(1).mean() - h.square().sum()) / len(labels)
        client.fit(only=("head",), epochs=self.head_epochs, lr=self.head_lr, loss=_task_loss)
        client.fit(only=("extractor",))
        update = {"weights": self.weights(client.modules), "before": {"h": h, "variance": variance}}
        return update | prototypes.class_means(client) if self.lambda_ else update

    def loss(self, step: Step) -> Tensor:
        if not self.lambda_:
            return super().loss(step)
        return super().loss(step) + self.lambda_ * prototypes.gaps(step).square().mean()

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        like = head_of(server.modules["model"]).weight
        same_shapes({"h": like, "variance": like[0, 0]}, update.payload.get("before", {}))

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        names = select(server.modules["model"], ("head",)) & self.weights(server.modules).keys()
        heads: dict[str, Tensors] = {}
        before: list[Tensors] = []

        def note(update: Update) -> None:
            heads[str(update.who.index)] = {at: update.payload["weights"][at] for at in names}
            before.append(update.payload["before"])

        super().aggregate(server, noting(updates, note))
        h, variances = (torch.stack([each[at] for each in before]) for at in ("h", "variance"))
        stacked = {at: torch.stack([head[at] for head in heads.values()]).double() for at in names}
        for client, shares in zip(heads, head_shares(h, variances), strict=True):
            mixed = {at: torch.tensordot(shares, stacked[at], 1).float() for at in names}
            server.state.setdefault("heads", {})[client] = mixed


def head_shares(h: Tensor, variances: Tensor) -> Tensor:
    """Return each client's α, as a row.

    Minimising αᵀQα on the simplex is the same as minimising αᵀQα − 2 Σα over α ≥ 0 and scaling the
    result to sum to 1. Non-negative least squares solves the latter.
    """
    from scipy.optimize import nnls

    flat = h.flatten(1).double()
    gram = (flat @ flat.T).numpy()
    noise = np.diag(variances.double().clamp(min=1e-9 * (1 + gram.max())).numpy())
    shares = []
    for own, row in enumerate(gram):
        root = np.linalg.cholesky(gram - row - row[:, None] + row[own] + noise)
        found = nnls(root.T, np.linalg.solve(root, np.ones(len(row))))[0]
        shares.append(found / found.sum())
    return torch.from_numpy(np.stack(shares))


def _task_loss(step: Step) -> Tensor:
    return step.task_loss
