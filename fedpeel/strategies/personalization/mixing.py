"""One model from the aggregate and what a client has of its own, mixed as validation says."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedpeel.analysis.attribution import replaced
from fedpeel.models.parts import head_of
from fedpeel.strategies.adaptations import Recalibrate
from fedpeel.training import averaging
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client


class Mix(NamedTuple):
    weights: float = 0.5
    """The share of the way from the aggregate to the mean of the client's pre models."""
    statistics: float = 1.0
    """The same from the aggregate's BatchNorm statistics to those of the client's samples."""
    prior: float = 1.0
    """The factor on the client's log class shares. An overconfident model needs more than 1."""


_NETWORKS = ((0, 0), (0, 1), (0.5, 0.5), (0.5, 1), (1, 1))
_PRIORS = (1, 1.5)
_SCALES = (0.5, 0.7, 1, 1.4, 2, 3)
_TRUST = 0.3  # below 1, since the choice is to hold for later models too


@torch.no_grad()
def apply(client: Client, mix: Mix, log_shares: Tensor | None) -> None:
    """To the client's model, which is the aggregate."""
    add_to_bias(client, log_shares, 1)  # as the pre models have it
    averaging.move_towards(client, mix.weights)
    if mix.statistics:
        buffers = [each for each in client.model.buffers() if each.is_floating_point()]
        received = [each.clone() for each in buffers]
        Recalibrate().apply(client)
        for own, aggregate in zip(buffers, received, strict=True):
            if not own.equal(aggregate):
                own.lerp_(aggregate, 1 - mix.statistics)
    add_to_bias(client, log_shares, mix.prior - 1)


@torch.no_grad()
def add_to_bias(client: Client, log_shares: Tensor | None, times: float) -> None:
    if log_shares is not None:
        head_of(client.model).bias.add_(times * log_shares)


@torch.no_grad()
def choose(client: Client, validation: Batches, log_shares: Tensor | None) -> Mix:
    """The mean of a few mixes, each weighed by a power of its likelihood of the samples.

    On so few samples that does better than taking the best. The model is left as it was.
    """
    model, own, losses = client.model, client.model.state_dict(), {}
    labels = torch.cat([batch.labels for batch in validation])
    for weights, statistics in _NETWORKS:
        with replaced(own, own):
            apply(client, Mix(weights, statistics), log_shares)
            logits = torch.cat([model.eval()(batch.inputs) for batch in validation])
        for prior in _PRIORS[: 1 if log_shares is None else None]:
            shifted = logits if log_shares is None else logits + (prior - 1) * log_shares
            losses[Mix(weights, statistics, prior)] = _calibrated_loss(shifted, labels)
    shares = (-_TRUST * torch.stack(list(losses.values()))).softmax(0).cpu()
    return Mix(*(shares @ torch.tensor(list(losses))).tolist())


def _calibrated_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """At its best temperature, so that a model does not win or lose by its confidence alone."""
    losses = [
        torch.nn.functional.cross_entropy(scale * logits, labels, reduction="sum")
        for scale in _SCALES
    ]
    return torch.stack(losses).min()
