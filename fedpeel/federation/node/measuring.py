"""Scoring and analysing a model on a client's held-out samples."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import LayerValues, layer_parameters, layer_statistics
from fedpeel.federation.node.site import Site
from fedpeel.randomness import seeded
from fedpeel.training import scores
from fedpeel.training.hardware import pinned_threads
from fedpeel.trees import Tensors, Tree

_LARGE_LAYER = 2**21  # parameters


@dataclass
class Measurement:
    counts: Tree = field(default_factory=dict)
    """By split and domain."""
    features: Tensors = field(default_factory=dict)
    parameters: Tensors = field(default_factory=dict)
    layers: LayerValues = field(default_factory=dict)


@torch.no_grad()
def make_ready(site: Site, name: str, model: nn.Module) -> None:
    with seeded(site.experiment.seed, name, "ready"):
        site.experiment.task.ready_to_score(model.eval(), lambda: site.batches(name, "train"))


@torch.no_grad()
def measure(site: Site, name: str, model: nn.Module, analyse: bool) -> Measurement:
    """One pass over each held-out split. The analysis listens in on the test split's."""
    experiment, result = site.experiment, Measurement()
    analyse = analyse and site.may_analyse
    make_ready(site, name, model)
    for split, rows in site.shares[name].items():
        if split == "train" or not len(rows):
            continue
        batches = site.batches(name, split)
        tap = (
            FeatureTap(model, experiment.analysis.samples) if analyse and split == "test" else None
        )
        with seeded(experiment.seed, name, "measure"), tap or nullcontext():
            outputs = torch.cat([model(batch.inputs) for batch in batches]).cpu()
        if outputs.isnan().any():
            raise FloatingPointError("the model's outputs hold NaN")
        with pinned_threads(1):
            result.counts[split] = scores.count(outputs, batches.labels, batches.domains)
        if tap is not None:
            labels = batches.labels[: experiment.analysis.samples]
            result.features = tap.features()
            result.parameters = layer_parameters(model, result.features)
            with threads_for(result.parameters):
                result.layers = layer_statistics(model, result.features, labels, site.subspaces)
    return result


def threads_for(parameters: Tensors) -> AbstractContextManager[None]:
    """For the analysis of these layers, which is small work unless one of them is large."""
    small = all(each.numel() < _LARGE_LAYER for each in parameters.values())
    return pinned_threads(1) if small else nullcontext()
