from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from fedpeel.errors import InputError
from fedpeel.models import Models
from fedpeel.models.parts import head_of, is_frozen_norm, is_norm
from fedpeel.runs.attachments import Exhibit, Listing, Panel
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.personalization import mixing
from fedpeel.strategies.personalization.mixing import Mix
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training import averaging
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree, copied, same_shapes

_FEWEST_HELD = 4
_MOST_HELD = 512
_MOST_SHOWN = 20


class Personal(prototypes.AveragesWithMeans):
    """Give each client one model, mixed from several remedies to suit its validation samples.

    This method is fedpeel's own. A client trains with its log class shares added to the head's
    bias, and subtracts them before it sends the weights, so the aggregate learns no class prior. It
    also adds to its loss λ times a ratio: the features' squared distance from their class's
    prototype, over their squared distance from the centre of all prototypes.

    The post model lies between the aggregate and the mean of the client's pre models, both in its
    weights and in its BatchNorm statistics. The client chooses this mix once, on held-out training
    samples. After that it trains on those samples too.
    """

    lambda_: NonNegativeFloat | None = None
    """λ: the pull towards the prototypes. Default: 1.5, or 0 if no normalisation layer trains."""
    prior: bool = True
    """Whether to use each client's class shares. Turn it off if all classes matter equally."""
    validation: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    """The share of training samples held out to choose the mix. At 0 the mix is half and half."""
    validation_rounds: PositiveInt = 5
    """The number of rounds that a client trains for before it chooses its mix."""

    needs = frozenset({"labels", "classes"})
    refuses = frozenset({"private", "adapt"})
    uploads = f"the model, {prototypes.UPLOADS}, and once its mix"
    payload = Payload(keys=("means", "counts", "mix"), state=("mix",))
    aggregates_sums = True
    steady_step = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        model = make()
        if not (self.prior and make.target == "class"):
            return {"model": model}
        bias = head_of(model).bias
        if bias is None or not bias.requires_grad:
            raise InputError(
                f"strategy={self.name} puts a client's class prior in the head's bias, which "
                "is missing or frozen. Give the head a trainable bias, or set "
                "strategy.prior=false.",
                code="strategy.needs-head-bias",
            )
        return {"model": model}

    def pull(self, model: nn.Module) -> float:
        """Return λ, whose default depends on whether a normalisation layer trains.

        Without such a layer nothing fixes the features' scale, and the term makes training
        unstable.
        """
        if self.lambda_ is not None:
            return self.lambda_
        normalised = any(is_norm(each) and not is_frozen_norm(each) for each in model.modules())
        return 1.5 if normalised else 0.0

    def personalise(self, client: Client) -> None:
        mix = Mix(*client.state["mix"].tolist()) if "mix" in client.state else Mix()
        mixing.apply(client, mix, self._log_shares(client))

    def train(self, client: Client) -> Tree:
        update = self._choose_if_due(client)
        if "order" in client.state:
            client.data = self._split(client)[1]
        return update | self._trained(client)

    def _trained(self, client: Client, lr: float | None = None) -> Tree:
        """Train with the class prior and the prototypes, and return the update."""
        log_shares, has_prototypes = self._log_shares(client), "prototypes" in client.received
        if has_prototypes:
            sums = client.state["sums"] = torch.zeros_like(head_of(client.model).weight)
            seen = client.state["seen"] = sums.new_zeros(len(sums))
        mixing.add_to_bias(client, log_shares, 1)
        client.fit(lr=lr)
        averaging.add(client)
        mixing.add_to_bias(client, log_shares, -1)
        update: Tree = {"weights": copied(self.weights(client.modules))}
        mixing.add_to_bias(client, log_shares, 1)
        if has_prototypes:
            del client.state["sums"], client.state["seen"]
            update["means"] = sums / seen.clamp(min=1)[:, None]
            # Under `local-steps`, training may not have reached any sample of a class.
            update["counts"] = _counts(client.data).masked_fill(seen == 0, 0)
        return update

    def loss(self, step: Step) -> Tensor:
        if "prototypes" not in step.client.received:
            return super().loss(step)
        features, received = step.features.float(), step.client.received
        sums, known = step.client.state["sums"], received["known"]
        classes = torch.arange(len(sums), device=sums.device)
        members = (step.batch.labels == classes[:, None]).float()
        sums += members @ features.detach()
        step.client.state["seen"] += members.sum(1)
        centre = received["prototypes"].sum(0) / known.sum().clamp(min=1)
        spread = (features - centre).square().mean().clamp(min=1e-12)
        distance: Tensor = prototypes.gaps(step).square().mean() / spread
        return super().loss(step) + self.pull(step.model) * distance

    def summand(self, client: Client, update: Tree) -> Tree:
        return {key: part for key, part in update.items() if key != "mix"}

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        if "mix" in update.payload:
            same_shapes({"mix": torch.tensor(Mix())}, {"mix": update.payload["mix"]})

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        def note(update: Update) -> None:
            if "mix" in update.payload:
                server.state.setdefault("mixes", {})[str(update.who.index)] = update.payload["mix"]
                server.record("mix", Mix(*update.payload["mix"])._asdict(), update.who)

        super().aggregate(server, noting(updates, note))

    def exhibits(self, server: Server) -> Sequence[Exhibit | Listing]:
        mixes = server.state.get("mixes", {})
        shown = [who for who in server.clients if str(who.index) in mixes][:_MOST_SHOWN]
        if not shown:
            return []
        values = 100 * torch.stack([mixes[str(who.index)] for who in shown])
        panel = Panel(
            values=values,
            labels=[[f"{value:.0f}" for value in row] for row in values.tolist()],
            rows=[who.name for who in shown],
            columns=["own weights", "own statistics", "class prior"],
        )
        caption = (
            "The mix that each client chose on its validation samples. For weights and BatchNorm "
            "statistics, 0 means the aggregate's and 100 means the client's own. For the class "
            "prior, 100 means that the client's log class shares are added once."
        )
        title = "Each client's mix"
        return [Exhibit(title=title, caption=caption, panels=[panel], unit="%", limits=(0, 150))]

    def _choose_if_due(self, client: Client) -> Tree:
        """Hold out samples in the client's first round, and choose its mix when that is due.

        Return the part of the update that reports a new mix. While samples are held out,
        `client.state["order"]` is a permutation of the training data that begins with them.
        """
        rounds = averaging.count(client)
        if not rounds and self._held(client) >= _FEWEST_HELD:
            client.state["order"] = client.data.shuffled().order
        if "order" not in client.state or rounds < self.validation_rounds:
            return {}
        validation, training = self._split(client)
        trainer = replace(client, data=training)
        mix = mixing.choose(trainer, validation, self._log_shares(trainer))
        del client.state["order"]
        client.state["mix"] = torch.tensor(mix)
        return {"mix": client.state["mix"]}

    def _held(self, client: Client) -> int:
        return min(_MOST_HELD, round(self.validation * client.data.samples))

    def _split(self, client: Client) -> tuple[Batches, Batches]:
        """Return the validation samples, and the samples that are left for training."""
        order, held = client.state["order"], self._held(client)
        return replace(client.data, order=order[:held]), replace(client.data, order=order[held:])

    def _log_shares(self, client: Client) -> Tensor | None:
        """Return the log class shares with half a sample added to each class, if `prior` is on."""
        if not (self.prior and client._recipe.task.target_spec.is_class):
            return None
        counts = _counts(client.data) + 0.5
        return (counts / counts.sum()).log()


def _counts(data: Batches) -> Tensor:
    labels = data.labels if data.order is None else data.labels[data.order]
    return labels.bincount(minlength=data.num_classes)
