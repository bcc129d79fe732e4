"""A run's model, ready for use."""

import os
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from fedpeel import data
from fedpeel.config import code
from fedpeel.data import masks
from fedpeel.errors import InputError
from fedpeel.models import head_inputs
from fedpeel.trained.saved import SavedRun

_AT_ONCE = 128


class Classifier(nn.Module):
    """Called on prepared inputs, it gives a score for each of `classes`, or the predicted numbers.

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
        target = self.preparation.target
        return target.restored(scores) if target and target.kind == "numbers" else scores

    def prepare(self, samples: Any) -> Tensor:
        """A batch of inputs, on the model's device."""
        device = next(iter(self.state_dict().values())).device
        return torch.from_numpy(data.prepare(self.preparation, samples)).to(device)

    def probabilities(self, samples: Any) -> Tensor:
        """Of each class, of each label by itself, or of each class at each pixel."""
        if self.preparation.target_kind == "numbers":
            raise InputError(
                "The model predicts numbers, which have no probability: use `predict`."
            )
        return self.as_served(self._outputs(samples))

    def predict(self, samples: Any) -> list[Any]:
        """For each sample a class, a list of labels, a number or a list of them, or a mask."""
        outputs, kind = self._outputs(samples).cpu(), self.preparation.target_kind
        if kind == "numbers":
            return outputs.squeeze(1).tolist()
        if kind == "labels":
            return list(map(self.labels_in, outputs))
        if kind == "mask":
            return list(masks.painted(outputs.argmax(1).numpy(), self.classes))
        return [self.classes[index] for index in outputs.argmax(1).tolist()]

    def labels_in(self, scores: Tensor) -> list[str]:
        return list(compress(self.classes, (scores > 0).tolist()))

    def as_served(self, outputs: Tensor) -> Tensor:
        kind = self.preparation.target_kind
        if kind == "numbers":
            return outputs
        return outputs.sigmoid() if kind == "labels" else outputs.softmax(1)

    @torch.no_grad()
    def _outputs(self, samples: Any) -> Tensor:
        return torch.cat([self(some) for some in self.prepare(samples).split(_AT_ONCE)])

    @torch.no_grad()
    def features(self, samples: Any) -> Tensor:
        """What the head would be given."""
        found = []
        with head_inputs(self.network) as tapped:
            for some in self.prepare(samples).split(_AT_ONCE):
                self.network(some)
                found.append(tapped[-1])
        return torch.cat(found)


def load(
    folder: str | os.PathLike[str],
    /,
    client: str | None = None,
    model: nn.Module | Callable[..., nn.Module] | None = None,
) -> Classifier:
    """The run's global model, or a client's own, on the CPU and in eval mode.

    A model or strategy of your own is imported for this, so load only runs that you trust. One
    that was given as an object and cannot be imported is given again as `model`.
    """
    saved = SavedRun(folder, None if model is None else code.reference_to(model))
    return classifier_of(saved, client)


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
