from collections.abc import Hashable
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from fedpeel.errors import InputError
from fedpeel.models import Layers, Models, select
from fedpeel.strategies.base import Strategy
from fedpeel.training.client import Client
from fedpeel.trees import Tensors, Tree

_WINDOW = 10  # the number of epochs whose losses decide whether W has settled


class FedALA(Strategy):
    """Learn, weight by weight, how much of the aggregate to take (Zhang et al., 2023).

    The blended layers start a round at w + (g − w) ⊙ W, where w is the client's last weights and g
    is the aggregate. W starts at 1 and stays in [0, 1]. It is trained on a random sample of the
    training data: until it settles the first time, and for one epoch in each later round.

    The model is in eval mode while W is trained, so BatchNorm keeps the received statistics.
    """

    layers: Layers = ("head",)
    """The parts of the model that are blended."""
    eta: NonNegativeFloat = 1.0
    """The learning rate of W."""
    sample: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The share of the training data that W is learned on."""
    threshold: PositiveFloat = 0.1
    """W has settled once the standard deviation of the last ten epochs' losses is below this."""
    max_epochs: PositiveInt = 50
    """The largest number of epochs to wait for W to settle."""

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        modules = super().build(make, variant)
        if not self._blended(nn.ModuleDict(modules)):
            raise InputError(
                "All layers in strategy.layers are private or frozen. Name a layer that is shared "
                "and trained.",
                code="strategy.needs-trainable-layers",
            )
        return modules

    def train(self, client: Client) -> Tree:
        update = super().train(client)
        client.state["previous"] = self._blended(client.modules)
        return update

    def receive(self, client: Client) -> None:
        super().receive(client)
        if "previous" not in client.state:
            return
        parameters = self._blended(client.modules)
        own, came = client.state["previous"], client.received["weights"]
        epochs = 1 if "blend" in client.state else self.max_epochs
        ones = {name: torch.ones_like(parameter) for name, parameter in parameters.items()}
        blend = client.state.setdefault("blend", ones)

        def apply() -> None:
            self.load(client.modules, {n: own[n].lerp(came[n], blend[n]) for n in parameters})

        client.model.eval()
        sample = client.data.shuffled(self.sample)
        losses = []
        apply()
        for _ in range(epochs):
            total = torch.zeros((), device=sample.labels.device)
            for batch in sample:
                loss = client.step(batch).task_loss
                gradients = torch.autograd.grad(
                    loss, [*parameters.values()], materialize_grads=True
                )
                for name, gradient in zip(parameters, gradients, strict=True):
                    blend[name].sub_(self.eta * gradient * (came[name] - own[name])).clamp_(0, 1)
                apply()
                total += loss.detach()
            losses.append(float(total) / len(sample))
            if len(losses) >= _WINDOW and np.std(losses[-_WINDOW:]) < self.threshold:
                break

    def _blended(self, modules: nn.ModuleDict) -> Tensors:
        """Return the parameters in `layers` that are both shared and trained."""
        chosen = select(modules["model"], self.layers) & self.weights(modules).keys()
        return {
            name: parameter
            for name, parameter in modules["model"].named_parameters()
            if name in chosen and parameter.requires_grad
        }
