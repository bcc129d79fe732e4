"""Scoring and analysing a model on a client's held-out samples."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from fedpeel.analysis import FeatureTap, LayerValues, layer_parameters, layer_statistics
from fedpeel.federation.node.site import Site
from fedpeel.randomness import seeded
from fedpeel.training import scores
from fedpeel.trees import Tensors, Tree

_VALUES_A_BATCH = 2**19


@dataclass
class Measurement:
    counts: Tree = field(default_factory=dict)
    """By split and domain."""
    features: Tensors = field(default_factory=dict)
    parameters: Tensors = field(default_factory=dict)
    layers: LayerValues = field(default_factory=dict)


@torch.no_grad()
def measure(site: Site, name: str, model: nn.Module, analyse: bool) -> Measurement:
    """One pass over each held-out split. The analysis listens in on the test split's."""
    experiment, result = site.experiment, Measurement()
    fitting = min(256, _VALUES_A_BATCH // math.prod(site.dataset.input_shape))
    size = max(experiment.batch_size, fitting)
    model.eval()
    with seeded(experiment.seed, name, "ready"):
        experiment.task.ready_to_score(model, lambda: site.batches(name, "train", size))
    for split, rows in site.shares[name].items():
        if split == "train" or not len(rows):
            continue
        batches = site.batches(name, split, size)
        tap = (
            FeatureTap(model, experiment.analysis.samples) if analyse and split == "test" else None
        )
        with seeded(experiment.seed, name, "measure"), tap or nullcontext():
            outputs = torch.cat([model(batch.inputs) for batch in batches]).cpu()
        if outputs.isnan().any():
            raise FloatingPointError("the model's outputs hold NaN")
        result.counts[split] = scores.count(outputs, batches.labels, batches.domains)
        if tap is not None:
            labels = batches.labels[: experiment.analysis.samples]
            # A layer that is not fed one row for each sample has no classes to be compared by.
            features = tap.features().items()
            result.features = {layer: fed for layer, fed in features if len(fed) == len(labels)}
            result.parameters = layer_parameters(model, result.features)
            result.layers = layer_statistics(model, result.features, labels)
    return result
