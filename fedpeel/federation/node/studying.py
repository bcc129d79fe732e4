"""The costlier analyses of a client's pre and post models."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.analysis.attribution import attribute
from fedpeel.analysis.embedding import tsne
from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import LayerValues
from fedpeel.analysis.probes import probe_accuracy
from fedpeel.data import UNLABELLED
from fedpeel.data.source import Rows
from fedpeel.federation.node.measuring import make_ready
from fedpeel.federation.node.site import Site
from fedpeel.federation.protocol import Letter, Reply
from fedpeel.models import head_name
from fedpeel.randomness import seeded, stream
from fedpeel.training import scores
from fedpeel.trees import Tensors, Tree, pack

_PROBE_STEPS = 50
_POINTS = 200
_MOST_DOMAINS = 8


class _Pass(NamedTuple):
    features: Tensors
    labels: Tensor
    counts: Tree


@torch.no_grad()
def study(site: Site, name: str, model: nn.Module, pre: Tensors) -> Letter[Reply]:
    """`model` is the post model. It is left with the pre model's tensors."""
    settings, share = site.experiment.analysis, site.shares[name]
    make_ready(site, name, model)
    attribution, embedded = {}, ""
    layers: dict[str, LayerValues] = {}
    counts: Tree = {}
    embeddings: Tree = {}
    with seeded(site.experiment.seed, name, "study"):
        # Without labels in training, the head is a probe that fits only its own model.
        if "attribution" in settings.studies and site.experiment.task.needs_labels:
            batches = list(site.batches_of(share["test"][: settings.samples]))
            attribution = attribute(model, pre, batches, head_name(model))
        for stage in ("post", "pre"):
            if stage == "pre":
                model.load_state_dict(pre)
            test = _pass(site, model, share["test"])
            layers[stage], counts[stage] = _probes_and_counts(site, name, model, test)
            if test and test.features and "tsne" in settings.studies:
                embedded = settings.layer or next(reversed(test.features))
                features, labels = test.features[embedded][:_POINTS], test.labels[:_POINTS]
                embeddings[stage] = {"points": tsne(features), "labels": labels}
                if not site.deployed:
                    embeddings[stage]["features"] = features
    reply = Reply(layers=layers, attribution=attribution, embedded=embedded)
    return Letter(reply, pack(embeddings), pack(counts))


def _probes_and_counts(
    site: Site, name: str, model: nn.Module, test: _Pass | None
) -> tuple[LayerValues, Tree]:
    studies = site.experiment.analysis.studies
    probes: dict[str, list[dict[str, float]]] = {"probe": [], "probe_other_domains": []}
    counts: Tree = {}
    if {"probes", "training"} & set(studies):
        train = _pass(site, model, site.shares[name]["train"])
        if train and "training" in studies:
            counts["train"] = train.counts
        if train and test and "probes" in studies:
            probes["probe"].append(_probed(train, test))
    for fitting, scored in _other_domains(site, name) if "other-domains" in studies else ():
        if other := _pass(site, model, scored):
            counts.setdefault("other-domains", {}).update(other.counts)
        if other and "probes" in studies and (train := _pass(site, model, fitting)):
            probes["probe_other_domains"].append(_probed(train, other))
    layers: LayerValues = {}
    for metric, each in probes.items():
        for layer in each[0] if each else ():
            layers.setdefault(layer, {})[metric] = fmean(one[layer] for one in each if layer in one)
    return layers, counts


def _pass(site: Site, model: nn.Module, rows: Rows) -> _Pass | None:
    rows = rows[site.dataset.labels[rows] != UNLABELLED][: site.experiment.analysis.samples]
    if not len(rows):
        return None
    batches = site.batches_of(rows)
    with FeatureTap(model) as tap:
        outputs = torch.cat([model(batch.inputs) for batch in batches])
    features = {layer: fed.cpu() for layer, fed in tap.features().items()}
    return _Pass(
        features, batches.labels.cpu(), scores.count(outputs, batches.labels, batches.domains)
    )


def _probed(train: _Pass, test: _Pass) -> dict[str, float]:
    return {
        layer: probe_accuracy(
            (train.features[layer], train.labels), (fed, test.labels), _PROBE_STEPS
        )
        for layer, fed in test.features.items()
        if layer in train.features
    }


def _other_domains(site: Site, name: str) -> Iterator[tuple[Rows, Rows]]:
    """Others' training and test rows, by each domain that this client lacks, or else as one."""
    others = [share for client, share in site.shares.items() if client != name]
    if not others:
        return
    rng, domains = stream(site.experiment.partition_seed, "other domains"), site.dataset.domains
    train, test = (
        rng.permutation(np.concatenate([s[at] for s in others])) for at in ("train", "test")
    )
    foreign = np.setdiff1d(domains[test], domains[site.shares[name]["train"]])[:_MOST_DOMAINS]
    for domain in foreign:
        yield train[domains[train] == domain], test[domains[test] == domain]
    if not len(foreign):
        yield train, test
