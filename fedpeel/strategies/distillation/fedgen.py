from collections.abc import Hashable, Iterator
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models
from fedpeel.models.parts import classify, head_of
from fedpeel.strategies.parts.descent import descend
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.personalization.lg_fedavg import LGFedAvg
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree, same_shapes


class FedGen(LGFedAvg):
    """Share the head, and a generator of features that it classifies well (Zhu et al., 2021).

    The server trains the generator so that the averaged head classifies its features correctly. The
    labels are drawn in proportion to the clients' class counts. A client adds to its loss λ times
    its own head's cross-entropy on generated features.

    The generator's objective is the paper's, without the diversity term in the authors' code. This
    is the form of FedGen that shares no extractor.
    """

    lambda_: NonNegativeFloat = 1.0
    """λ: the weight of the loss on generated features."""
    noise: PositiveInt = 32
    """The number of random inputs to the generator."""
    server_steps: NonNegativeInt = 100
    """The number of steps that the server trains the generator for in each round."""
    server_batch_size: Annotated[int, Field(ge=2)] = 32
    """The number of generated samples in each of the server's steps."""
    server_lr: NonNegativeFloat = 0.1
    """The learning rate of the generator, which is trained with Adam."""

    needs = LGFedAvg.needs | {"classes"}
    uploads = "the head, and each class's count"
    payload = Payload(keys=("counts",))
    aggregates_sums = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        modules = super().build(make, variant)
        if variant is None:
            modules["generator"] = Generator(self.noise, modules["head"])
        return modules

    def send(self, server: Server, to: Profile) -> Tree:
        sent = super().send(server, to)
        if server.round > 1:  # the generator is first trained at the end of round 1
            sent["generator"] = server.modules["generator"].state_dict()
        return sent

    def train(self, client: Client) -> Tree:
        head = head_of(client.model)
        if "generator" in client.received:
            generator = Generator(self.noise, head).eval().requires_grad_(False)
            generator.load_state_dict(client.received["generator"])
            client.fit(loss=partial(self._augmented, generator.to(head.weight.device)))
        else:
            client.fit()
        counts = client.data.labels.bincount(minlength=client.data.num_classes)
        return {"weights": self.weights(client.modules), "counts": counts}

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        expected = {"weights": sent["weights"], "counts": torch.zeros(len(server.classes))}
        same_shapes(expected, update.payload)

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        generator, head = server.modules["generator"], server.modules["head"]
        prior = generator.get_buffer("prior").zero_()
        super().aggregate(server, noting(updates, lambda each: prior.add_(each.payload["counts"])))
        batches = (generator(self.server_batch_size) for _ in range(self.server_steps))
        losses = (functional.cross_entropy(head(made), labels) for made, labels in batches)
        descend(torch.optim.Adam(generator.parameters(), self.server_lr), losses)

    def _augmented(self, generator: "Generator", step: Step) -> Tensor:
        made, labels = generator(len(step.batch.labels))
        generated = functional.cross_entropy(classify(head_of(step.model), made), labels)
        return self.loss(step) + self.lambda_ * generated


class Generator(nn.Module):
    """A network that turns noise and a class into features for the head."""

    prior: Tensor

    def __init__(self, noise: int, head: Any) -> None:
        super().__init__()
        self.noise = noise
        classes, size = head.weight.shape
        self.register_buffer("prior", torch.ones(classes))
        self.layers = nn.Sequential(
            nn.Linear(noise + classes, size), nn.BatchNorm1d(size), nn.ReLU(), nn.Linear(size, size)
        )

    def forward(self, count: int) -> tuple[Tensor, Tensor]:
        """Return `count` generated features, and the labels that were drawn for them."""
        device = self.prior.device
        labels = self.prior.multinomial(count, replacement=True)
        one_hot = labels[:, None] == torch.arange(len(self.prior), device=device)
        noise = torch.randn(count, self.noise, device=device)
        return self.layers(torch.cat([noise, one_hot], 1)), labels
