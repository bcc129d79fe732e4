from collections.abc import Iterator, Sequence

import torch
from pydantic import NonNegativeFloat

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules import AnyRule, Mean
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree


class FedDyn(Strategy):
    """Regularise each client so that its optimum moves to the global one (Acar et al., 2021).

    Let g be the global model, and d_k the sum of client k's past moves w_k − g. The client adds α ·
    (w − g + d_k) to its gradient. The server takes the clients' mean and adds Σ d_k / N, where N
    counts all clients. Buffers are only averaged.

    The paper's local gradient is −α · d_k, and its h is −α · Σ d_k / N.
    """

    alpha: NonNegativeFloat = 0.01
    """α: the strength of the regulariser. At 0 the method is `fairavg`."""
    rule: AnyRule = Mean(weighting="uniform")

    portable_server = True
    aggregates_sums = True
    fits_once = True
    steady_step = True

    def why_not_summed(self) -> str:
        uniform = self.rule == Mean(weighting="uniform")
        return "" if uniform else "its drift follows from the sum only under its default rule"

    def start(self, server: Server) -> None:
        server.state["drift"] = self.trained_zeros(server.modules) if self.alpha else {}

    def join(self, server: Server, new: Sequence[Profile]) -> None:
        # The server's drift is the mean over all clients, and that of a new client is zero.
        for drift in server.state["drift"].values():
            drift *= 1 - len(new) / len(server.clients)

    def train(self, client: Client) -> Tree:
        if self.alpha and "drift" not in client.state:
            client.state["drift"] = self.trained_zeros(client.modules)
        update = super().train(client)
        for name, drift in client.state.get("drift", {}).items():
            drift += update["weights"][name] - client.received["weights"][name]
        return update

    def gradients(self, step: Step) -> None:
        drift, came = step.client.state.get("drift", {}), step.client.received["weights"]
        for name, parameter in step.model.named_parameters():
            if name in drift and parameter.grad is not None:
                parameter.grad.add_(
                    torch.sub(parameter, came[name]).add_(drift[name]), alpha=self.alpha
                )

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        current, drift = self.weights(server.modules), server.state["drift"]

        def move_drift(update: Update) -> None:
            weights = update.payload["weights"]
            divisor = len(server.clients) / max(1, len(update.summed))
            for name in drift:
                drift[name] += (weights[name] - current[name]) / divisor

        new = self.rule.combine(server, current, noting(updates, move_drift))
        corrected = {name: new[name] + drift[name] for name in drift.keys() & new}
        self.load(server.modules, new | corrected)
