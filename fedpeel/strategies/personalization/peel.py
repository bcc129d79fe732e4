from collections.abc import Hashable, Iterator

import torch
from torch import nn

from fedpeel.models import Models
from fedpeel.runs.attachments import Exhibit, Panel
from fedpeel.strategies.adaptations import Recalibrate
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.personalization.gated import Gate, Gated
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile
from fedpeel.trees import Tree, same_shapes

_MOST_SHOWN = 20


class Peel(Strategy):
    """Predict a client's own kind of samples with its pre model, and others with the aggregate.

    This method is fedpeel's own. Training is the same as FedAvg's, but a client also keeps its
    model from before aggregation. For each sample, a gate weights the two models by how much more
    the sample's statistics resemble the client's data than the other clients' data.

    No layer has to be chosen as private, and each prediction costs two forward passes.
    """

    prior: float = 2.0
    """The log-odds, before a sample is seen, that it is from the client's own distribution."""
    recalibrate: bool = True
    """Whether to re-estimate the kept model's BatchNorm statistics, if it has any (AdaBN)."""

    shared = "common"
    needs = frozenset({"labels", "classes"})
    refuses = frozenset({"private"})
    uploads = "the model, and the mean and spread of its samples' statistics at home"
    payload = Payload(keys=("home",), state=("home",))

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        common, gate = make(), Gate(make.input_shape)
        if variant is None:
            return {"common": common, "gate": gate}
        return {"model": Gated(make(), common, gate), "common": common}

    def send(self, server: Server, to: Profile) -> Tree:
        sent = super().send(server, to)
        homes = server.state.get("homes", {})
        own = homes.get(str(to.index))
        if own and len(homes) > 1:
            total, others = server.state["total"], len(homes) - 1
            sent["away"] = {at: (total[at] - own[at]) / others for at in own}
        return sent

    def exhibits(self, server: Server) -> list[Exhibit]:
        gate, homes = server.modules["gate"], server.state.get("homes", {})
        assert isinstance(gate, Gate)
        shown = [who for who in server.clients if str(who.index) in homes][:_MOST_SHOWN]
        if len(shown) < 2:
            return []
        odds = []
        for who in shown:
            gate.fit(homes[str(who.index)], self.send(server, who)["away"], self.prior)
            odds.append([gate.mean_odds(homes[str(other.index)]) for other in shown])
        shares, names = 100 * torch.tensor(odds).sigmoid(), [who.name for who in shown]
        labels = [[f"{share:.0f}" for share in row] for row in shares.tolist()]
        return [
            Exhibit(
                title="Which model answers whose samples",
                caption="A client's gate mixes its own pre model with the aggregate. Each cell is "
                "the weight that a gate gives the client's own model, at the mean log-odds of one "
                "client's training samples. A bright diagonal on a dark background means that the "
                "gates tell their own samples from the others'. The layer figures show the "
                "aggregate, `common`. Set analysis.layers=own to show the client's own model.",
                panels=[Panel(values=shares, labels=labels, rows=names, columns=names)],
                across="the samples of",
                down="the gate of",
                unit="weight of the own model (%)",
                limits=(0, 100),
            )
        ]

    def receive(self, client: Client) -> None:
        super().receive(client)
        model = _gated(client)
        if "home" not in client.state:  # it has not trained yet
            model.own.load_state_dict(model.common.state_dict())
        elif "away" in client.received:
            model.gate.fit(client.state["home"], client.received["away"], self.prior)

    def train(self, client: Client) -> Tree:
        model = _gated(client)
        client.fit(["common"])
        model.own.load_state_dict(model.common.state_dict())
        update = {"weights": self.weights(client.modules)}
        if "home" in client.state:
            return update
        sums = [model.gate.sums(batch.inputs) for batch in client.data]
        home = {at: sum(each[at] for each in sums) / client.data.samples for at in sums[0]}
        client.state["home"] = home
        return update | {"home": home}

    def personalise(self, client: Client) -> None:
        if self.recalibrate:
            Recalibrate().apply_to(_gated(client).own, client.data)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        if "home" in update.payload:
            gate = server.modules["gate"]
            assert isinstance(gate, Gate)
            same_shapes(gate.blank(), update.payload["home"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        def note_home(update: Update) -> None:
            if home := update.payload.get("home"):
                server.state.setdefault("homes", {})[str(update.who.index)] = home
                total = server.state.get("total", {})
                server.state["total"] = {at: total.get(at, 0) + home[at] for at in home}

        super().aggregate(server, noting(updates, note_home))


def _gated(client: Client) -> Gated:
    assert isinstance(client.model, Gated)
    return client.model
