"""Mixes the aggregate with a client's own models, in proportions chosen on validation samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedpeel.analysis.attribution import replaced
from fedpeel.models.outputs import ending_of
from fedpeel.models.parts import head_of
from fedpeel.strategies.adaptations import Recalibrate
from fedpeel.strategies.server import Server
from fedpeel.training import averaging
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client


class Mix(NamedTuple):
    """How much of its own weights, statistics and class prior a client puts in its post model."""

    weights: float = 0.5
    """How far the weights move from the aggregate (0) to the mean of the pre models (1)."""
    statistics: float = 1.0
    """How far BatchNorm's statistics move from the aggregate's (0) to the client's own (1)."""
    prior: float = 1.0
    """The factor on the client's log class shares. An overconfident model needs more than 1."""


# The candidates that `choose` tries, as (weights, statistics), and as factors on the prior.
_NETWORKS = ((0, 0), (0, 1), (0.5, 0.5), (0.5, 1), (1, 1))
_PRIORS = (1, 1.5)
SCALES = (0.5, 0.7, 1, 1.4, 2, 3)  # inverse temperatures
TRUST = 0.3  # the power of the likelihood: below 1, since the mix must also suit later models


@torch.no_grad()
def apply(client: Client, mix: Mix, log_shares: Tensor | None) -> None:
    """Turn the client's model, which holds the aggregate, into the mixed model."""
    add_to_bias(client, log_shares, 1)  # the pre models include the prior too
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
def add_to_bias(holder: Client | Server, log_shares: Tensor | None, times: float) -> None:
    if log_shares is not None:
        model = holder.modules["model"]
        shift = log_shares.diff() if ending_of(model).one_logit else log_shares
        head_of(model).bias.add_(times * shift)


@torch.no_grad()
def choose(client: Client, validation: Batches, log_shares: Tensor | None) -> Mix:
    """Return a weighted mean of a few candidate mixes, and leave the model unchanged.

    A candidate's weight is a power of its likelihood on the validation samples. With so few
    samples, this does better than taking the best candidate.
    """
    model = client.model
    own = model.state_dict()
    priors = (1,) if log_shares is None else _PRIORS
    losses = {}
    for weights, statistics in _NETWORKS:
        with replaced(own, own):
            apply(client, Mix(weights, statistics), log_shares)
            if not client._recipe.task.target_spec.is_class:
                losses[Mix(weights, statistics)] = summed_loss(client, validation)
                continue
            logits = torch.cat([model.eval()(batch.inputs) for batch in validation])
        labels = torch.cat([batch.labels for batch in validation])
        for prior in priors:
            shifted = logits if log_shares is None else logits + (prior - 1) * log_shares
            losses[Mix(weights, statistics, prior)] = losses_by_scale(shifted, labels).min()
    shares = (-TRUST * torch.stack(list(losses.values()))).softmax(0).cpu()
    return Mix(*(shares @ torch.tensor(list(losses))).tolist())


@torch.no_grad()
def summed_loss(client: Client, samples: Batches) -> Tensor:
    """Return the task's loss of the client's model, summed over these samples."""
    client.model.eval()
    return torch.stack([len(at.labels) * client.step(at).task_loss for at in samples]).sum()


def losses_by_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy at each of `SCALES`. The least ignores calibration."""
    losses = [
        torch.nn.functional.cross_entropy(scale * logits, labels, reduction="sum")
        for scale in SCALES
    ]
    return torch.stack(losses)
