"""A running mean of the models that a client has trained, kept in the client's state."""

import torch
from torch import nn

from fedpeel.training.client import Client
from fedpeel.trees import Tensors

_KEY = "averaged models"
_POWER = 3


@torch.no_grad()
def add(client: Client) -> None:
    """Add the client's current model to the mean.

    The t-th model has the weight t(t + 1)(t + 2), as in Shamir and Zhang (2013). So the latest
    third of the models holds 80% of the weight, however long the run is.
    """
    own = _trained(client.model)
    kept = client.state.setdefault(_KEY, {"count": torch.tensor(0), "mean": {}})
    kept["count"] += 1
    share = (_POWER + 1) / (int(kept["count"]) + _POWER)
    kept["mean"] = {name: kept["mean"].get(name, now).lerp(now, share) for name, now in own.items()}


@torch.no_grad()
def move_towards(client: Client, share: float = 1.0) -> None:
    """Move the client's model this share of the way to the mean. Without a mean it stays put."""
    mean = client.state.get(_KEY, {}).get("mean", {})
    for name, parameter in _trained(client.model).items():
        parameter.lerp_(mean.get(name, parameter), share)


def forget(client: Client) -> None:
    client.state.pop(_KEY, None)


def count(client: Client) -> int:
    """Return how many models the mean holds."""
    return int(client.state.get(_KEY, {}).get("count", 0))


def _trained(model: nn.Module) -> Tensors:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
