from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models
from fedpeel.runs.attachments import Exhibit, Panel
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update
from fedpeel.strategies.submodels import fisher
from fedpeel.strategies.submodels.pruning import Pruner, without_mask
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tensors, Tree, same_shapes


class FedFIP(Strategy):
    """Share only the channels that Fisher information shows to matter across the clients' domains.

    A round has two exchanges. In the first, the clients report each channel's importance, and the
    server keeps the top share ρ of every layer. In the second, a client switches back on the pruned
    channels whose importance is above φ, and trains. Those channels stay private.

    A client adds λ · −log softmax_d cos(V, p_d) to its loss, where V is a domain's signature on the
    batch and p_d is the server's prototype of domain d. Only the order of these steps is the
    paper's. The equations are a reconstruction.

    examples/papers/fedfip.toml has the paper's set-up. The paper's ρ is probably 0.8 to 0.9.
    """

    keep: Annotated[float, Field(gt=0, le=1)] = 0.9
    """ρ: the share of each layer's channels that all clients have."""
    ranking: Literal["layer", "network"] = "layer"
    """Rank channels, and scale their importance to a mean of 1, per layer or over the network."""
    phi: NonNegativeFloat = 1.0
    """φ: the importance above which a client keeps a pruned channel."""
    mu: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """μ: the share of a domain's prototype that is kept from one round to the next."""
    lambda_: NonNegativeFloat = 0.01
    """λ: the weight of the contrastive term. Above 0, a step costs about twice the FLOPs."""
    signature: Literal["gates", "filters"] = "gates"
    """Make V from the squared gradients of gates, or of filters at one more pass per domain."""
    samples: PositiveInt = 64
    """The largest number of samples of each domain that a client estimates importance from."""

    needs = frozenset({"labels"})
    uploads = "each channel's importance, by domain too, and the shared channels"
    payload = Payload(keys=("importance", "domains"), state=("importance",))
    portable_server = True
    packs_weights = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": Pruner(make(), make.example()).model}

    def start(self, server: Server) -> None:
        channels = len(_pruner(server).mask)
        server.state["prototypes"] = torch.zeros(len(server.domains), channels)
        server.state["rounds"] = {}

    def join(self, server: Server, new: Sequence[Profile]) -> None:
        old = server.state["prototypes"]
        server.state["prototypes"] = functional.pad(old, (0, 0, 0, len(server.domains) - len(old)))

    def round(self, server: Server) -> None:
        pruner = _pruner(server)
        reports = list(server.ask(self.importance))
        importance = torch.stack([report.payload["importance"] for report in reports])
        samples = torch.tensor([float(report.who.samples) for report in reports])
        strongest = pruner.strongest if self.ranking == "layer" else pruner.strongest_of_all
        pruner.mask.copy_(strongest(samples @ importance.cpu(), self.keep))
        self._move_prototypes(server, reports)
        anybody_has = pruner.mask | (importance > self.phi).any(0)
        # For the report: 0 is a pruned channel, 1 a private one, and 2 a shared one.
        server.state["rounds"][str(server.round)] = pruner.mask.byte() + anybody_has
        extra = {"mask": pruner.mask, "prototypes": server.state["prototypes"]}
        self.aggregate(server, server.ask(self.train, extra))

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        expected = _pruner(server).packed(self._uploadable(server.modules), sent["mask"])
        same_shapes(expected, update.payload["weights"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        pruner, current = _pruner(server), self._uploadable(server.modules)
        shared = pruner.entries(current, pruner.mask)

        def scattered(update: Update) -> Update:
            whole = pruner.unpacked(update.payload["weights"], current, pruner.mask)
            return replace(update, payload={"weights": whole})

        new = self.rule.combine(server, current, map(scattered, updates))
        floating = [name for name in new if current[name].is_floating_point()]
        new |= {name: new[name].where(shared[name], current[name]) for name in floating}
        self.load(server.modules, new)

    def exhibits(self, server: Server) -> list[Exhibit]:
        pruner, rounds = _pruner(server), sorted(server.state["rounds"], key=int)
        if not rounds:
            return []
        roles = pruner.split(torch.stack([server.state["rounds"][each] for each in rounds]))
        panels = [
            Panel(values=values, title=group.filters[0], rows=rounds)
            for group, values in zip(pruner.groups, roles, strict=True)
        ]
        caption = (
            "Each column is a channel of the named layer. A shared channel is trained by all "
            "clients and averaged. A private channel is outside the global mask, but at least one "
            "client has switched it on and keeps it. Layers that a skip connection joins are "
            "shown under the name of the first."
        )
        return [
            Exhibit(
                title="Shared, private and pruned channels",
                caption=caption,
                panels=panels,
                across="channel",
                down="round",
                legend=["pruned", "private", "shared"],
            )
        ]

    def receive(self, client: Client) -> None:
        """Load the global model and its mask, then put back this client's private channels."""
        super().receive(client)
        if own := client.state.get("own"):
            pruner, weights = Pruner.of(client.model), self._uploadable(client.modules)
            shared, had = (pruner.entries(weights, mask) for mask in (pruner.mask, own["mask"]))
            for name, tensor in weights.items():
                tensor.copy_(own["weights"][name].where(had[name] & ~shared[name], tensor))
            pruner.mask.copy_(pruner.mask | own["private"])

    def importance(self, client: Client) -> Tree:
        """Return each channel's importance, and each domain's signature and sample count."""
        pruner = Pruner.of(client.model)
        # A masked channel would have no importance, and so could never be switched on again.
        pruner.mask.fill_(True)
        found = fisher.by_domain(client, self.samples)
        counts = {domain: (client.data.domains == domain).sum() for domain in found}
        weighted = torch.stack([counts[domain] * found[domain][0] for domain in found])
        client.state["importance"] = self._scaled(pruner, weighted.sum(0) / client.data.samples)
        domains = {
            str(domain): {
                "signature": self._scaled(pruner, gates if self.signature == "gates" else filters),
                "samples": counts[domain],
            }
            for domain, (filters, gates) in found.items()
        }
        return {"importance": client.state["importance"], "domains": domains}

    def train(self, client: Client) -> Tree:
        pruner, mask = Pruner.of(client.model), client.received["mask"]
        private = (client.state["importance"] > self.phi) & ~mask
        pruner.mask.copy_(mask | private)
        contrasts = self.lambda_ > 0 and len(client.received["prototypes"]) > 1
        with pruner.sensing() if contrasts and self.signature == "gates" else nullcontext():
            client.fit(loss=self._contrasted if contrasts else None)
        weights = self._uploadable(client.modules)
        own = {"weights": weights, "mask": pruner.mask, "private": private}
        client.state = {"own": own} if private.any() else {}
        return {"weights": pruner.packed(weights, mask)}

    def can_replay(self, index: int, steps: int) -> bool:
        # With `filters`, the operations of a step depend on which domains its batch has.
        return self.signature == "gates" or not self.lambda_

    def _scaled(self, pruner: Pruner, vector: Tensor) -> Tensor:
        if self.ranking == "layer":
            return pruner.normalised(vector)
        return vector / (vector.mean(-1, keepdim=True) + 1e-18)

    def _contrasted(self, step: Step) -> Tensor:
        pruner, received = Pruner.of(step.model), step.client.received
        prototypes, count = received["prototypes"], len(step.batch.labels)
        same = torch.eye(len(prototypes), device=prototypes.device)
        members = same.index_select(1, step.batch.domains)
        squares = fisher.of_gates if self.signature == "gates" else fisher.of_filters
        signatures = self._scaled(pruner, squares(step, members)) * received["mask"]
        cosines = functional.normalize(signatures) @ functional.normalize(prototypes).T
        contrast = -cosines.masked_fill(prototypes.sum(1) == 0, -1e9).log_softmax(1)
        own = (contrast * same).sum(1)
        return self.loss(step) + self.lambda_ * (members.sum(1) * own).sum() / count

    def _move_prototypes(self, server: Server, reports: list[Update]) -> None:
        prototypes, mask = server.state["prototypes"], _pruner(server).mask
        sums, counts = torch.zeros_like(prototypes), prototypes.new_zeros(len(prototypes), 1)
        for report in reports:
            for domain, told in report.payload["domains"].items():
                signature = functional.normalize(told["signature"] * mask, p=1, dim=0)
                sums[int(domain)] += told["samples"] * signature
                counts[int(domain)] += told["samples"]
        moved = self.mu * prototypes + (1 - self.mu) * sums / counts.clamp(min=1)
        server.state["prototypes"] = moved.where(counts > 0, prototypes)

    def _uploadable(self, modules: nn.ModuleDict) -> Tensors:
        return without_mask(self.weights(modules))


def _pruner(server: Server) -> Pruner:
    return Pruner.of(server.modules["model"])
