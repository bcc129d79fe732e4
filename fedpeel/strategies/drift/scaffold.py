from collections.abc import Iterator, Sequence

import torch

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree, same_shapes


class Scaffold(Strategy):
    """Correct each client's drift with control variates (Karimireddy et al., 2020).

    In every step a client adds c − c_i to its gradient, where c is the server's control variate and
    c_i is its own. The server adds ΣΔc_i / N to c, where N counts all clients.

    The new c_i is the mean uncorrected gradient of the round. Under plain SGD this equals the
    paper's option II. Unlike that formula, it is still a gradient under momentum, AdamW or
    clipping. The server combines the weights by `rule`, whereas the paper weights all clients
    equally.
    """

    uploads = "the model, and the change of its control variate"
    payload = Payload(keys=("control",), state=("control",))
    portable_server = True
    aggregates_sums = True
    fits_once = True
    steady_step = True

    def start(self, server: Server) -> None:
        server.state["control"] = self.trained_zeros(server.modules)

    def join(self, server: Server, new: Sequence[Profile]) -> None:
        # The server's control is the mean over all clients, and that of a new client is zero.
        for control in server.state["control"].values():
            control *= 1 - len(new) / len(server.clients)

    def send(self, server: Server, to: Profile) -> Tree:
        return super().send(server, to) | {"control": server.state["control"]}

    def train(self, client: Client) -> Tree:
        old = client.state.get("control") or self.trained_zeros(client.modules)
        client.state = {
            "correction": {name: c - old[name] for name, c in client.received["control"].items()},
            "sum": self.trained_zeros(client.modules),
            # A tensor, so that steps replayed from a CUDA graph are counted too.
            "steps": torch.zeros((), device=client.data.labels.device),
        }
        update = super().train(client)
        new = {name: total / client.state["steps"] for name, total in client.state["sum"].items()}
        client.state = {"control": new}
        return update | {"control": {name: new[name] - old[name] for name in new}}

    def gradients(self, step: Step) -> None:
        state = step.client.state
        state["steps"] += 1
        for name, parameter in step.model.named_parameters():
            if name in state["sum"] and parameter.grad is not None:
                state["sum"][name] += parameter.grad
                parameter.grad += state["correction"][name]

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        same_shapes(sent["control"], update.payload["control"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        def move_control(update: Update) -> None:
            for name, change in update.payload["control"].items():
                server.state["control"][name] += change / len(server.clients)

        super().aggregate(server, noting(updates, move_control))
