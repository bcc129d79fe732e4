"""The measures, applied to every layer of a model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedpeel.analysis.metrics import alignment, distances, variances

LayerValues = dict[str, dict[str, float | None]]
"""Layer name → metric → value, with the layers in execution order."""


def layer_statistics(
    model: nn.Module, features: Mapping[str, Tensor], labels: Tensor
) -> LayerValues:
    """Variance and alignment of each layer's input, as a `FeatureTap` on `model` collected it."""
    values: LayerValues = {}
    for name, inputs in features.items():
        layer = model.get_submodule(name)
        values[name] = variances(inputs, labels) | {"alignment": None}
        if getattr(layer, "groups", 1) == 1:  # a grouped convolution has no one input subspace
            weight: Tensor = layer.weight  # type: ignore[assignment]
            values[name]["alignment"] = alignment(inputs, labels, weight)
    return values


def layer_distances(
    model: nn.Module,
    features: Mapping[str, Tensor],
    other_state: Mapping[str, Tensor],
    other_features: Mapping[str, Tensor],
) -> LayerValues:
    """How far each layer's input and parameters are from another model's, on the same samples."""
    values: LayerValues = {}
    for name, inputs in features.items():
        own = dict(model.get_submodule(name).named_parameters())
        ours = torch.cat([tensor.detach().flatten() for tensor in own.values()])
        theirs = torch.cat([other_state[f"{name}.{key}"].flatten() for key in own])
        pairs = {
            "feature": distances(inputs, other_features[name]),
            "parameter": distances(ours.float()[None], theirs.float()[None]),
        }
        values[name] = {
            f"{kind}_{metric}": value for kind in pairs for metric, value in pairs[kind].items()
        }
    return values
