"""The measures, applied to every layer of a model."""

from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor, nn

from fedpeel.analysis.kinds import own_tensors, readers
from fedpeel.analysis.metrics import Subspaces, alignment, distances, input_subspace, variances

LayerValues = dict[str, dict[str, float | None]]
"""Layer name → metric → value, with the layers in execution order."""


def layer_statistics(
    model: nn.Module,
    features: Mapping[str, Tensor],
    labels: Tensor,
    memory: Subspaces | None = None,
) -> LayerValues:
    """Variance and alignment of each layer's input, as a `FeatureTap` on `model` collected it."""
    values: LayerValues = {}
    for name, inputs in features.items():
        known = {} if memory is None else memory
        each = (
            alignment(inputs, labels, weight, input_subspace(weight, known, (name, at)))
            for at, weight in enumerate(readers(model.get_submodule(name)))
        )
        defined = [value for value in each if value is not None]
        values[name] = variances(inputs, labels) | {
            "alignment": fmean(defined) if defined else None
        }
    return values


@torch.no_grad()
def layer_parameters(model: nn.Module, layers: Iterable[str]) -> dict[str, Tensor]:
    """A copy of each layer's weight and bias, as one vector."""
    tensors = {name: own_tensors(model.get_submodule(name)) or [torch.zeros(1)] for name in layers}
    return {
        name: torch.cat([each.flatten() for each in own]).float() for name, own in tensors.items()
    }


def layer_distances(
    features: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    other_features: Mapping[str, Tensor],
    other_parameters: Mapping[str, Tensor],
) -> LayerValues:
    """How far each layer's input and parameters are from another model's, on the same samples."""
    values: LayerValues = {}
    for name, inputs in features.items():
        if name not in other_features:
            continue
        pairs = {
            "feature": distances(inputs, other_features[name]),
            "parameter": distances(parameters[name][None], other_parameters[name][None]),
        }
        values[name] = {
            f"{kind}_{metric}": value for kind in pairs for metric, value in pairs[kind].items()
        }
    return values
