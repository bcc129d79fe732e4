"""Computes the features that a model's extractor gives to its head."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fedpeel.models import head_inputs
from fedpeel.tasks.batch import Samples


@torch.no_grad()
def features_of(model: nn.Module, data: Samples) -> tuple[Tensor, Tensor]:
    """Return the head's input for each sample in eval mode, and the labels, both on the CPU."""
    features, labels = [], []
    with head_inputs(model.eval()) as tapped:
        for batch in data:
            model(batch.inputs)
            features.append(tapped[-1].float().cpu())
            labels.append(batch.labels.cpu())
            tapped.clear()
    return torch.cat(features), torch.cat(labels)


def frozen_extractor(model: nn.Module, weights: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """Return a function from inputs to features, which uses a frozen copy of the model.

    The copy has these weights, and is in eval mode.
    """
    twin = copy.deepcopy(model).eval().requires_grad_(False)
    twin.load_state_dict(weights, strict=False)

    def extract(inputs: Tensor) -> Tensor:
        with head_inputs(twin) as tapped:
            twin(inputs)
        return tapped[-1]

    return extract
