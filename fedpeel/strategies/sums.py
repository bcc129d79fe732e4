"""How a strategy's updates become the terms of a secure sum."""

import torch

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import Mean
from fedpeel.strategies.server import Update
from fedpeel.training.client import Client
from fedpeel.trees import Tree, copied


def terms(strategy: Strategy, client: Client, update: Tree) -> Tree:
    """Return the client's terms. Only `weights` and `rule` are weighted before they are added."""
    own = strategy.summand(client, {key: update[key] for key in update if key != "weight"})
    if "weights" in own:
        came = client.received.get("weights", {})
        own = own | _rule(strategy, client.round).terms(came, own["weights"])
    if "means" in own:
        own = own | {"means": own["means"].double() * own["counts"][:, None]}
    return copied(own, torch.device("cpu"))


def log_weight(strategy: Strategy, round: int, update: Update) -> float:
    """Return the logarithm of a client's weight in the sum, before normalisation."""
    return _rule(strategy, round).log_weight(update)


def with_class_means(total: Tree) -> Tree:
    """Return a total in which the `means`, which `terms` has multiplied, are means again."""
    if "means" not in total:
        return total
    return total | {"means": total["means"] / total["counts"].clamp(min=1)[:, None]}


def _rule(strategy: Strategy, round: int) -> Mean:
    assert isinstance(strategy.rule, Mean)
    return strategy.rule.in_round(round)
