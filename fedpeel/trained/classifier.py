"""A run's model, ready for use."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from fedpeel import data
from fedpeel.errors import InputError
from fedpeel.models import head_inputs
from fedpeel.trained.saved import SavedRun

_AT_ONCE = 128


class Classifier(nn.Module):
    """Called on prepared inputs, it gives a score for each of `classes`.

    Its methods take raw samples, one or many: PIL images or paths, strings, dicts or a DataFrame
    of rows, or arrays, whichever the run trained on.
    """

    def __init__(
        self,
        network: nn.Module,
        classes: list[str],
        preparation: data.Preparation,
        why_not: str = "",
    ) -> None:
        """`why_not` says why it can only give features, if so."""
        super().__init__()
        self.network, self.classes, self.preparation = network, classes, preparation
        self._why_not = why_not
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        if self._why_not:
            raise InputError(self._why_not)
        scores: Tensor = self.network(inputs)
        return scores

    def prepare(self, samples: Any) -> Tensor:
        """A batch of inputs, on the model's device."""
        device = next(iter(self.state_dict().values())).device
        return torch.from_numpy(data.prepare(self.preparation, samples)).to(device)

    @torch.no_grad()
    def probabilities(self, samples: Any) -> Tensor:
        return torch.cat([self(some).softmax(1) for some in self.prepare(samples).split(_AT_ONCE)])

    def predict(self, samples: Any) -> list[str]:
        return [self.classes[index] for index in self.probabilities(samples).argmax(1).tolist()]

    @torch.no_grad()
    def features(self, samples: Any) -> Tensor:
        """What the head would be given."""
        found = []
        with head_inputs(self.network) as tapped:
            for some in self.prepare(samples).split(_AT_ONCE):
                self.network(some)
                found.append(tapped[-1])
        return torch.cat(found)


def load(folder: str | os.PathLike[str], /, client: str | None = None) -> Classifier:
    """The run's global model, or a client's own, on the CPU and in eval mode.

    A model or strategy of your own is imported for this, so load only runs that you trust.
    """
    return classifier_of(SavedRun(folder), client)


def classifier_of(saved: SavedRun, client: str | None) -> Classifier:
    why_not, task, client = "", saved.experiment.task, client or saved.manifest.site or None
    if not saved.classes:
        why_not = "The run had no labels, so its model gives only features: see `fedpeel probe`."
    elif not task.needs_labels and client is None and saved.experiment.strategy.shared:
        why_not = (
            f"task={task.name} trains no global classifier. A client's model has a linear probe "
            "for a head: choose one with client=NAME."
        )
    return Classifier(saved.network(client), saved.classes, saved.preparation, why_not)
