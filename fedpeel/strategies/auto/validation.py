"""A client's held-out training samples, its losses on them, and how far to trust those."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.personalization.mixing import SCALES, TRUST, losses_by_scale
from fedpeel.tasks.survival import partial_likelihood
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client

FOLDS = 10
_FEWEST_HELD, _MOST_HELD, _MOST_SCORED = 2, 512, 2000
_FEW = 300
_HALF_TRUSTED = 100
"""Where sites seem alike, one with so many held-out samples trusts them as much as the others'."""


@dataclass(frozen=True)
class Holdout:
    """The parts of a client's training samples. A patient's samples are never parted."""

    ranks: Tensor
    """For each sample, its patient's place in a random order."""
    share: float
    fewest: float = _FEWEST_HELD
    """The fewest patients whose loss may be sent."""

    @classmethod
    def of(cls, client: Client, share: float) -> Self:
        """Return the client's parts. The order is drawn once, and kept in its state."""
        if "ranks" not in client.state:
            patients, place = client._units().unique(return_inverse=True)
            client.state["ranks"] = torch.randperm(len(patients))[place]
        return cls(client.state["ranks"].cpu(), share, max(_FEWEST_HELD, client._min_count))

    @property
    def held(self) -> Tensor:
        """Whether each sample is held out of training. With too few patients, none is."""
        patients = min(round(self.share * self._patients), self._patients_among(_MOST_HELD))
        return self.ranks < (patients if patients >= self.fewest else 0)

    @property
    def scored(self) -> Tensor:
        """Whether cross-validation scores each sample. It scores all that are `held`."""
        return self.ranks < self._patients_among(_MOST_SCORED)

    @property
    def folds(self) -> Tensor:
        return self.ranks % FOLDS

    def split(self, data: Batches) -> tuple[Batches, Batches]:
        """Return the samples that are held out, and the others."""
        held, rest = (
            rows.nonzero()[:, 0].to(data.labels.device) for rows in (self.held, ~self.held)
        )
        return replace(data, order=held), replace(data, order=rest)

    @property
    def _patients(self) -> int:
        return int(self.ranks.max()) + 1

    def _patients_among(self, samples: int) -> int:
        return max(FOLDS, math.ceil(samples * self._patients / len(self.ranks)))


def losses_by_fold(client: Client, holdout: Holdout, outputs: Tensor) -> Tensor:
    """Return the loss of these outputs for the held-out samples, summed within each fold.

    For classes and labels it is the Brier score, which one confident mistake cannot dominate.
    """
    held, kind = holdout.held, client._recipe.task.target
    labels, folds, outputs = client.data.labels.cpu()[held], holdout.folds[held], outputs.double()
    if kind == "survival":
        return _cox_by_fold(outputs, labels, client.data.domains.cpu()[held], folds)
    if kind == "class":
        truth = functional.one_hot(labels.long(), outputs.shape[1])
        by_scale = [((scale * outputs).softmax(1) - truth).square().sum(1) for scale in SCALES]
        losses = min(by_scale, key=lambda each: float(each.sum()))
        if outputs.shape[1] == 2:  # as the report's score, which is that of the event alone
            losses = losses / 2
    else:
        losses = ((outputs.sigmoid() if kind == "labels" else outputs) - labels).square().mean(1)
    return losses.new_zeros(FOLDS).index_add(0, folds, losses)


def _cox_by_fold(risks: Tensor, labels: Tensor, strata: Tensor, folds: Tensor) -> Tensor:
    """Return what each fold adds to the loss of the others, shifted to add up to the whole."""

    def loss(rows: Tensor) -> Tensor:
        times, events = labels[rows].T
        return partial_likelihood(risks[rows], times, events, strata[rows])

    whole = loss(folds >= 0)
    added = torch.stack([whole - loss(folds != fold) for fold in range(FOLDS)])
    return added + (whole - added.sum()) * folds.bincount(minlength=FOLDS) / len(folds)


def calibrating_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the factor that calibrates a classifier's logits. Few samples leave it near 1."""
    logs = logits.new_tensor(SCALES).log()
    shares = (-TRUST * losses_by_scale(logits, labels) - 2 * logs.square()).softmax(0)
    return (shares @ logs).exp()


def difference(losses: Tensor, rival: Tensor, holdout: Holdout) -> Tensor:
    """Return one site's terms of a `Verdict`, from two models' losses by fold."""
    sizes, changes = holdout.folds[holdout.held].bincount(minlength=FOLDS), losses - rival
    samples, folds = float(sizes.sum()), float((sizes > 0).sum())
    mean = float(changes.sum()) / samples
    variance = float((changes - mean * sizes).square().sum()) * folds / (folds - 1)
    terms = [1, samples, samples * mean, samples * mean**2, variance]
    return torch.tensor(terms, dtype=torch.float64)


NO_DIFFERENCE = torch.zeros(5, dtype=torch.float64)


class Verdict(NamedTuple):
    """How a new model's held-out loss differs from that of the models that the sites have kept."""

    mean: float = 0.0
    """The difference for a sample, over all sites. Below 0, the new model is better."""
    error: float = 0.0
    """Its standard error."""
    margin: float = 0.0
    """The lead that the new model needs: one standard error, and more among few samples."""
    half_trusted: float = _HALF_TRUSTED
    """The number of samples at which a site's own difference counts as much as `mean`."""
    deviation: float = 0.0
    """The standard deviation of one sample's difference."""

    @classmethod
    def of(cls, total: Tensor) -> Self:
        """Return the verdict from the sum of the sites' `difference`, by random effects."""
        sites, samples, change, squares, variances = total.tolist()
        if samples < 0.5 or variances <= 0:
            return cls()
        mean, variance = change / samples, variances / samples
        # Few sites seem to differ by chance, so one standard deviation of that is taken off too.
        by_chance = sites - 1 + math.sqrt(2 * max(0, sites - 1))
        between = (squares - samples * mean**2 - by_chance * variance) / samples
        half_trusted = variance / max(between, variance / _HALF_TRUSTED)
        error = math.sqrt(variance / samples)
        margin = error * math.sqrt(1 + _FEW / samples)
        return cls(mean, error, margin, half_trusted, math.sqrt(variance))

    def favours_new(self, own: Tensor = NO_DIFFERENCE) -> bool:
        """Return whether a site with this `difference` should take the new model.

        Its own difference is raised by its standard error, and then shrunk towards that of all
        sites, the more so the fewer samples it has. The new model must still lead by `margin`.
        """
        _, samples, change, *_ = own.tolist()
        change += self.deviation * math.sqrt(samples)
        shrunk = (change + self.half_trusted * self.mean) / (samples + self.half_trusted)
        return bool(shrunk + self.margin < 0)
