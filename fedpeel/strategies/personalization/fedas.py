import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.rules import AnyRule, Mean
from fedpeel.strategies.server import Server, Update
from fedpeel.tasks.features import frozen_extractor
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree, same_shapes


class FedAS(Strategy):
    """Align the aggregate with local features, and weight by Fisher trace (Yang et al., 2024).

    The head is private. Before training, a client trains the received extractor to minimise the
    mean squared distance from the features of its previous extractor. Its weight in the server's
    mean is the trace of its Fisher information: the sum of its batches' squared gradients, in eval
    mode.

    Features are aligned sample by sample, as in the paper. The authors' code aligns class means.
    """

    private: Layers = ("head",)
    rule: AnyRule = Mean(weighting="reported")
    align_epochs: NonNegativeInt = 1
    """The number of epochs for aligning the received extractor."""
    align_lr: NonNegativeFloat = 0.01
    """The learning rate for aligning the received extractor."""

    needs = frozenset({"labels", "trainable-extractor"})
    uploads = "the extractor, and the trace of its Fisher information"
    payload = Payload(keys=("weight",))

    def receive(self, client: Client) -> None:
        super().receive(client)
        if "previous" in client.state:
            previous = frozen_extractor(client.model, client.state["previous"])

            def gap(step: Step) -> Tensor:
                return functional.mse_loss(step.features, previous(step.batch.inputs))

            client.fit(only=("extractor",), loss=gap, epochs=self.align_epochs, lr=self.align_lr)

    def train(self, client: Client) -> Tree:
        update = super().train(client)
        client.state["previous"] = update["weights"]
        trained = [each for each in client.model.eval().parameters() if each.requires_grad]
        trace = torch.zeros((), device=client.data.labels.device)
        for batch in client.data:
            loss = client.step(batch).task_loss
            for gradient in torch.autograd.grad(loss, trained, materialize_grads=True):
                trace += gradient.square().sum()
        return update | {"weight": trace}

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        same_shapes({"weights": sent["weights"], "weight": torch.zeros(())}, update.payload)
