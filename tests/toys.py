"""Methods small enough for tests, written as a user would write them."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from fedpeel import Payload, Strategy
from fedpeel.models.dense import mlp
from fedpeel.strategies import Scaffold
from fedpeel.testing.toys import network, pictures, tied_to  # noqa: F401


def shallow(num_classes, dropout=0.1, tied=False):
    """`network` with half its tensors, for the tests that every method takes."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8, momentum=0.5)
    model.relu1, model.conv2, model.relu2 = nn.ReLU(), nn.Conv2d(8, 8, 2), nn.ReLU()
    model.flatten, model.fc1 = nn.Flatten(), nn.Linear(32, 12)
    model.bn2, model.relu3 = nn.BatchNorm1d(12, momentum=0.5), nn.ReLU()
    model.dropout, model.head = nn.Dropout(dropout), nn.Linear(12, num_classes)
    if tied:
        model.relu3 = tied_to(model.head)
    return model


def speck(num_classes):
    """The fewest layers that every method can work with, for the slow stand-in device."""
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(36, 8), nn.Dropout(0.1), nn.Linear(8, num_classes)),
    )


class Census(Strategy):
    """Two exchanges, and another model on each client: learn the class prior, then use it."""

    shared = None
    needs = frozenset({"classes"})
    payload = Payload(keys=("counts",))

    def variant(self, who):
        return who.index

    def build(self, make, variant):
        if variant is None:
            return {}
        return {
            "model": mlp(make.num_classes, make.input_shape, (16 + variant,) * (1 + variant % 2))
        }

    def round(self, server):
        counts = sum(update.payload["counts"] for update in server.ask(self.count))
        server.state["seen"] = server.state.get("seen", 1) + counts
        server.record("seen", server.state["seen"])
        server.ask(self.train, {"prior": server.state["seen"] / server.state["seen"].sum()})

    def count(self, client):
        client.fit(epochs=1, loss=lambda step: step.task_loss)
        client.state["visits"] = client.state.get("visits", torch.tensor(0)) + 1
        return {"counts": client.data.labels.bincount(minlength=client.data.num_classes)}

    def loss(self, step):
        adjusted = step.output + step.client.received["prior"].log()
        return nn.functional.cross_entropy(adjusted, step.batch.labels)


class Faulty(Scaffold):
    """SCAFFOLD, in which some clients misbehave in one round, after they have trained."""

    fault: str = ""
    clients: tuple[str, ...] = ("north",)
    in_round: int = 2
    once: str | None = None
    """A file that marks the fault as having happened, so that it does not recur."""

    def train(self, client):
        update = super().train(client)
        if client.who.name not in self.clients or client.round != self.in_round:
            return update
        if self.once:
            if Path(self.once).exists():
                return update
            Path(self.once).touch()
        match self.fault:
            case "raise":
                raise ValueError("the scanner is on fire")
            case "hang":
                time.sleep(600)
            case "freeze":  # as in a call into C, where no signal handler runs
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                time.sleep(600)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "memory":
                raise MemoryError
            case "nan":
                update["weights"]["head.bias"] = update["weights"]["head.bias"] * torch.nan
            case "shape":
                update["weights"]["head.bias"] = torch.zeros(1)
            case "missing":
                del update["control"]["head.bias"]
        return update


class Doomed(Faulty):
    """In round 2 east hangs beyond interrupting, and north kills every worker that it gets."""

    def train(self, client):
        fault = {"east": "freeze"}.get(client.who.name, "die")
        return Faulty.train(self.model_copy(update={"fault": fault}), client)
