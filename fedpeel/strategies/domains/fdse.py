from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.domains import eraser
from fedpeel.strategies.rules import Mean
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Profile
from fedpeel.trees import Tree


class FDSE(Strategy):
    """Split each layer into a shared extractor and a personal eraser of skew (Wang et al., 2025).

    The loss gains λ times the gap between each block's output statistics and the global
    BatchNorm's, with the blocks weighed by softmax(β · depth). Layer by layer, the extractors move
    along the shortest convex mix of the clients' unit changes, by their mean length. A client's
    erasers become the mean of all under softmax(cos / τ), and their BatchNorm statistics stay with
    it.
    """

    lambda_: NonNegativeFloat = 0.01
    beta: float = 0.1
    temperature: PositiveFloat = 0.5
    """τ."""

    needs = frozenset({"labels"})
    refuses = frozenset({"private", "rule"})
    uploads = "the model, without its erasers' statistics"

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": eraser.split_layers(make(), make.example())}

    def kept_home(self, module: nn.Module) -> set[str]:
        return {name for name, _ in module.named_buffers() if eraser.is_erasers(name)}

    def send(self, server: Server, to: Profile) -> Tree:
        return {"weights": self.weights(server.modules) | server.state.get(str(to.index), {})}

    def train(self, client: Client) -> Tree:
        norms = eraser.following_norms(client.model)
        came = client.model.state_dict() | client.received["weights"]  # frozen ones do not come
        weights = (self.beta * torch.arange(len(norms))).softmax(0).tolist()
        gaps: dict[str, Tensor] = {}

        def measure(name: str, weight: float, norm: Any, inputs: tuple[Tensor]) -> None:
            values, share = inputs[0].transpose(0, 1).flatten(1).float(), norm.momentum or 0.1
            mean = (1 - share) * norm.running_mean + share * values.mean(1)
            variance = (1 - share) * norm.running_var + share * values.var(1)
            gap = (mean - came[f"{name}.running_mean"]).square().mean()
            gaps[name] = weight * (gap + (variance - came[f"{name}.running_var"]).mean().square())

        with ExitStack() as hooks:
            for (name, norm), weight in zip(norms.items(), weights, strict=True):
                hooks.enter_context(norm.register_forward_pre_hook(partial(measure, name, weight)))
            client.fit(loss=lambda step: self.loss(step) + self.lambda_ * sum(gaps.values()))
        return {"weights": self.weights(client.modules)}

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        current, received = self.weights(server.modules), list(updates)
        new = Mean().combine(server, current, received)
        for name in self.trained_zeros(server.modules):
            rows = torch.stack([update.payload["weights"][name].flatten() for update in received])
            if eraser.is_erasers(name):
                unit = functional.normalize(rows)
                mixed = (unit @ unit.T / self.temperature).softmax(1) @ rows
                for update, own in zip(received, mixed, strict=True):
                    erasers = server.state.setdefault(str(update.who.index), {})
                    erasers[name] = own.view_as(current[name])
            else:
                change = consensus(rows - current[name].flatten())
                new[name] = current[name] + change.view_as(current[name])
        self.load(server.modules, new)


def consensus(changes: Tensor) -> Tensor:
    """The shortest point in the hull of the rows' directions, times the rows' mean length."""
    from scipy.optimize import nnls

    unit = functional.normalize(changes, eps=1e-30)
    values, vectors = torch.linalg.eigh((unit @ unit.T).double())
    # The u ≥ 0 that minimises ‖Σ u_k d_k‖² + (Σ u_k − 1)² is a multiple of the wanted mix.
    system = torch.cat([(vectors * values.clamp(min=0).sqrt()).T, torch.ones(1, len(unit))])
    mix = torch.from_numpy(nnls(system.numpy(), [0] * len(unit) + [1])[0])
    return (mix / mix.sum()).to(unit.dtype) @ unit * changes.square().sum(1).sqrt().mean()
