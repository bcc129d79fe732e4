from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.errors import InputError
from fedpeel.models import Models, select
from fedpeel.models.parts import head_of, ties
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import averages, prototypes
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.tasks.features import features_of
from fedpeel.training.client import Client, Profile
from fedpeel.trees import Tree

_SHRINKAGE = 1e-4
"""How far a covariance moves towards a multiple of the identity before it is inverted."""
_PRIOR_FLOOR = 1e-4
"""What is added to each class's share, so that a class that the client lacks has a finite bias."""


class Gaussians(NamedTuple):
    """A Gaussian for each class, all with one covariance. Both are in float64, on the CPU."""

    means: Tensor
    covariance: Tensor

    @classmethod
    def received_by(cls, client: Client) -> Self:
        return cls(*(client.received[key].cpu().double() for key in cls._fields))

    def towards(self, other: "Gaussians", share: float) -> "Gaussians":
        """Return the blend that has this share of `other`."""
        means = self.means.lerp(other.means, share)
        return Gaussians(means, self.covariance.lerp(other.covariance, share))

    def discriminant(self, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the linear layer that is their Bayes classifier."""
        shrunk = (1 - _SHRINKAGE) * self.covariance
        shrunk.diagonal().add_(_SHRINKAGE * self.covariance.diagonal().mean())
        # `solve` would raise after a divergence, which has a clearer message of its own.
        weight = torch.linalg.solve_ex(shrunk, self.means.T).result.T
        return weight, priors.log() - (self.means * weight).sum(1) / 2


class PFedFDA(Strategy):
    """Classify by a blend of local and global Gaussians of the features (McLaughlin and Su, 2024).

    The head is never trained. It has w_c = Σ⁻¹μ_c and b_c = −½ μ_cᵀw_c + log π_c, where π is the
    client's class shares. A client trains the extractor under the head of the global μ and Σ, which
    start as uniform draws and the identity. It then estimates its own, and predicts with
    β · local + (1 − β) · global. β in [0, 1] minimises the cross-entropy in two-fold
    cross-validation. The server averages the extractors and the blends, weighted by samples.

    The post model repeats the estimate and the blend with the averaged extractor. There, as in the
    authors' code, a class with fewer than three samples takes the global mean. On a frozen
    extractor nothing is trained, and only the Gaussians travel.

    We depart from the authors' code in four ways. The features are taken after training and in eval
    mode, whereas it gathers them during training. One β serves both μ and Σ, as with its
    `--single_beta`, and Brent's method finds it in place of L-BFGS. The folds take each class's
    samples in turn, and not at random. We do not add its 1e-4 to every entry of Σ.
    """

    ridge: PositiveFloat = 1.0
    """What is added to the diagonal of a client's Σ. The authors' code adds 1. Lower it for
    features whose variance is far below 1, or the class shares will outweigh them."""

    needs = frozenset({"labels", "classes", "trainable-head"})
    uploads = "the extractor, each class's blended mean feature, and the blended covariance"
    payload = Payload(keys=("means", "counts", "covariance"))
    aggregates_sums = True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        model = make()
        head = head_of(model)
        if select(model, ("head",)) & {name for names in ties(model) for name in names}:
            raise InputError(
                f"{self.name} overwrites the head, which is tied to another layer. Untie them, or "
                "choose another strategy.",
                code="strategy.cannot-tie",
            )
        if "bias" not in head.state_dict():
            head.bias = nn.Parameter(torch.zeros(head.out_features))
        return {"model": model}

    def kept_home(self, module: nn.Module) -> set[str]:
        return super().kept_home(module) | select(module, ("head",))

    def start(self, server: Server) -> None:
        classes, size = head_of(server.modules["model"]).weight.shape
        server.state |= {"means": torch.rand(classes, size), "covariance": torch.eye(size)}

    def send(self, server: Server, to: Profile) -> Tree:
        return super().send(server, to) | {key: server.state[key] for key in Gaussians._fields}

    def receive(self, client: Client) -> None:
        super().receive(client)
        _set_head(client, Gaussians.received_by(client))

    def personalise(self, client: Client) -> None:
        _set_head(client, self._blend(client, fewest=3))

    def train(self, client: Client) -> Tree:
        head = set(head_of(client.model).parameters())
        if any(each.requires_grad and each not in head for each in client.model.parameters()):
            client.fit(only=("extractor",))
        blend = self._blend(client, fewest=1)
        _set_head(client, blend)
        # Each row weighs as much as the whole client. For a class that the client lacks, the blend
        # is the global mean, which the server fills in.
        held = _counts(client) > 0
        return {
            "weights": self.weights(client.modules),
            "means": torch.where(held[:, None], blend.means, 0).float(),
            "counts": torch.where(held, client.who.samples, 0),
            "covariance": blend.covariance.float(),
        }

    def summand(self, client: Client, update: Tree) -> Tree:
        return averages.weighted(client, update, "covariance")

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        prototypes.check_means(update, sent["means"])
        averages.check_shape(update, "covariance", sent["covariance"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        old = server.state["means"]
        pooled, covariance = prototypes.PooledMeans(old), averages.Average("covariance")
        super().aggregate(server, noting(noting(updates, pooled.add), covariance.add))
        holders_share = pooled.counts[:, None] / covariance.samples
        server.state["means"] = old.lerp(pooled.or_else(old), holders_share)
        server.state["covariance"] = covariance.value()

    def _blend(self, client: Client, fewest: int) -> Gaussians:
        """Return the client's blend. A class with under `fewest` samples keeps the global mean."""
        features, labels = features_of(client.model, client.data)
        features, shared = features.double(), Gaussians.received_by(client)
        own = self._estimate(features, labels, shared, fewest)
        return shared.towards(own, self._beta(features, labels, shared, _priors(client)))

    def _estimate(
        self, features: Tensor, labels: Tensor, shared: Gaussians, fewest: int = 1
    ) -> Gaussians:
        """Return the Gaussians of these samples, with `shared`'s means for too small classes."""
        counts = labels.bincount(minlength=len(shared.means))[:, None]
        means = torch.zeros_like(shared.means).index_add_(0, labels, features) / counts.clamp(min=1)
        centred = features - means[labels]
        covariance = centred.T @ centred / max(1, len(labels) - 1)
        covariance.diagonal().add_(self.ridge)
        return Gaussians(torch.where(counts >= fewest, means, shared.means), covariance)

    def _beta(self, features: Tensor, labels: Tensor, shared: Gaussians, priors: Tensor) -> float:
        """Return the β with the least held-out loss, or 0 if no class has two samples."""
        from scipy.optimize import minimize_scalar

        by_class = labels.argsort(stable=True)
        usable = by_class[labels.bincount()[labels[by_class]] >= 2]
        if not len(usable):
            return 0.0
        halves = [(features[rows], labels[rows]) for rows in (usable[0::2], usable[1::2])]
        fitted = [self._estimate(*half, shared) for half in halves]

        def held_out_loss(beta: float) -> float:
            total = 0.0
            for own, (inputs, targets) in zip(fitted, reversed(halves), strict=True):
                head = shared.towards(own, beta).discriminant(priors)
                total += float(functional.cross_entropy(functional.linear(inputs, *head), targets))
            return total

        options = {"xatol": 1e-3}
        return float(minimize_scalar(held_out_loss, bounds=(0, 1), options=options).x)


def _counts(client: Client) -> Tensor:
    return client.data.labels.cpu().bincount(minlength=client.data.num_classes)


def _priors(client: Client) -> Tensor:
    counts = _counts(client).double()
    return functional.normalize(counts / counts.sum() + _PRIOR_FLOOR, p=1, dim=0)


@torch.no_grad()
def _set_head(client: Client, gaussians: Gaussians) -> None:
    head = head_of(client.model)
    weight, bias = gaussians.discriminant(_priors(client))
    head.weight.copy_(weight.float())
    head.bias.copy_(bias.float())
