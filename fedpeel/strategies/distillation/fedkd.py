from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models, lowrank
from fedpeel.models.parts import head_of
from fedpeel.strategies.distillation.helper_model import HelperModelStrategy
from fedpeel.strategies.parts.penalties import distillation
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tensors, Tree, cast_like, moved


class FedKD(HelperModelStrategy):
    """Distil mutually with a helper model whose updates travel as truncated SVDs (Wu et al., 2022).

    The client's model and the helper each add (KL + mean((h − W h_helper)²)) / (CE + CE_helper) to
    their loss, where h is the features and W is a trained matrix. The divisor gets no gradient, and
    we keep it at 0.1 or more.

    As in the paper, a round's change is factorised, in both directions. HtFLlib factorises the
    weights instead. A client that missed the last round is sent the whole helper.
    """

    distil: NonNegativeFloat = 1.0
    """The weight of the KL term and of the feature term."""
    helper_lr: NonNegativeFloat = 0.01
    """The learning rate of the helper model."""
    energy: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of a change's squared singular values that the truncated SVD keeps."""

    uploads = "low-rank factors of a helper model's change"
    payload = Payload(keys=("change",))
    packs_weights = True
    aggregates_sums = True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        modules = super().build(make, variant)
        if variant is not None:
            helper_size = head_of(modules["helper"]).in_features
            own_size = head_of(modules["model"]).in_features
            modules["bridge"] = nn.Linear(helper_size, own_size, bias=False)
        return modules

    def send(self, server: Server, to: Profile) -> Tree:
        if str(to.index) in server.state.get("informed", {}):
            return {"change": server.state["change"]}
        return super().send(server, to)

    def receive(self, client: Client) -> None:
        came = client.received
        base = came.get("weights")
        if base is None:
            base = _plus({at: client.state["base"][at] for at in came["change"]}, came["change"])
        client.state["base"] = base
        self.load(client.modules, base)

    def train(self, client: Client) -> Tree:
        client.fit(["model", "helper", "bridge"], lr={"helper": self.helper_lr})
        return {"change": self._change(self.weights(client.modules), client.state["base"])}

    def summand(self, client: Client, update: Tree) -> Tree:
        return {
            "weights": _plus(moved(client.state["base"], torch.device("cpu")), update["change"])
        }

    def loss(self, step: Step) -> Tensor:
        helper = step.client.step(step.batch, "helper")
        task = step.task_loss + helper.task_loss
        hidden = functional.mse_loss(step.features, step.client.modules["bridge"](helper.features))
        mutual = distillation(step.output, helper.output) + distillation(helper.output, step.output)
        return task + self.distil * (mutual + hidden) / task.detach().clamp(min=0.1)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        _plus(self.weights(server.modules), update.payload["change"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        current = self.weights(server.modules)
        informed = {}  # the clients that have `current`, and so need only the next change

        def whole(update: Update) -> Update:
            for who in update.summed or [update.who]:
                informed[str(who.index)] = torch.tensor(True)
            if update.summed:
                return update
            return replace(update, payload={"weights": _plus(current, update.payload["change"])})

        new = self.rule.combine(server, current, map(whole, updates))
        server.state |= {"change": self._change(current | new, current), "informed": informed}
        self.load(server.modules, _plus(current, server.state["change"]))

    def _change(self, new: Tensors, old: Tensors) -> Tree:
        changes = {name: (cast_like(new[name], old[name]) - old[name]).cpu() for name in old}
        return {name: lowrank.compress(change, self.energy) for name, change in changes.items()}


def _plus(weights: Tensors, changes: Tree) -> Tensors:
    """Return the weights with the compressed changes added."""
    return {
        name: old + lowrank.expand(changes[name]).reshape(old.shape)
        for name, old in weights.items()
    }
