"""Updates as terms of one sum, and that sum as one update which stands for them all."""

import math
from collections.abc import Sequence

import torch

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import Mean
from fedpeel.strategies.server import Update
from fedpeel.training.client import Client, Profile
from fedpeel.trees import Tensors, Tree, copied, leaves, nested


def terms(strategy: Strategy, client: Client, update: Tree) -> Tree:
    """`weights` and `rule` have yet to be weighted. All else is added up as it is."""
    own = strategy.summand(client, {key: update[key] for key in update if key != "weight"})
    if "weights" in own:
        came = client.received.get("weights", {})
        own = own | _rule(strategy, client.round).terms(came, own["weights"])
    if "means" in own:
        own = own | {"means": own["means"].double() * own["counts"][:, None]}
    return copied(own, torch.device("cpu"))


def weights_of(strategy: Strategy, round: int, updates: Sequence[Update]) -> list[float]:
    """They sum to 1, and follow from what travels in the clear."""
    logs = [_rule(strategy, round).log_weight(update) for update in updates]
    largest = max(logs)
    weights = [math.exp(each - largest) for each in logs]
    total = math.fsum(weights)
    return [each / total for each in weights]


def as_update(total: Tree, clients: Sequence[Profile], current: Tensors) -> Update:
    """`total` has weighted means under `weights` and `rule`, and plain sums elsewhere."""
    if "means" in total:
        total = total | {"means": total["means"] / total["counts"].clamp(min=1)[:, None]}
    wide = {f"weights/{at}" for at, each in current.items() if each.element_size() > 4}
    payload = nested((at, each if at in wide else each.float()) for at, each in leaves(total))
    everybody = Profile(-1, "all", sum(who.samples for who in clients), "")
    return Update(everybody, None, payload, tuple(clients))


def _rule(strategy: Strategy, round: int) -> Mean:
    assert isinstance(strategy.rule, Mean)
    return strategy.rule.in_round(round)
