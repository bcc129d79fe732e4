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
from fedpeel.analysis.probes import probe_accuracies
from fedpeel.data import UNLABELLED
from fedpeel.data.source import Rows
from fedpeel.federation.node.measuring import make_ready
from fedpeel.federation.node.site import Site
from fedpeel.federation.protocol import Letter, Reply
from fedpeel.models import head_name
from fedpeel.randomness import seeded, stream
from fedpeel.training import scores
from fedpeel.training.hardware import pinned_threads
from fedpeel.trees import Tensors, Tree, copied

_PROBE_STEPS = 50
_POINTS = 200
_MOST_DOMAINS = 8


class _Pass(NamedTuple):
    features: Tensors
    labels: Tensor
    counts: Tree


_Pair = tuple[_Pass, _Pass]
"""To fit a probe on, and to score it on."""
_Probes = dict[tuple[str, int], dict[str, _Pair]]
"""By metric and domain, and by stage."""


@torch.no_grad()
def study(site: Site, name: str, model: nn.Module, pre: Tensors) -> Letter[Reply]:
    """`model` is the post model. It is left with the pre model's tensors."""
    settings, share = site.experiment.analysis, site.shares[name]
    make_ready(site, name, model)
    attribution, embedded = {}, ""
    counts: Tree = {}
    embeddings: Tree = {}
    probes: _Probes = {}
    with seeded(site.experiment.seed, name, "study"):
        # Without labels in training, the head is a probe that fits only its own model.
        if "attribution" in settings.studies and site.experiment.task.needs_labels:
            batches = list(site.batches_of(share["test"][: settings.samples]))
            attribution = attribute(model, pre, batches, head_name(model))
        for stage in ("post", "pre"):
            if stage == "pre":
                model.load_state_dict(pre)
            test = _pass(site, model, share["test"])
            pairs, counts[stage] = _passes(site, name, model, test)
            for key, pair in pairs.items():
                probes.setdefault(key, {})[stage] = pair
            if test and test.features and "tsne" in settings.studies:
                embedded = settings.layer or next(reversed(test.features))
                features, labels = test.features[embedded][:_POINTS], test.labels[:_POINTS]
                with pinned_threads(1):
                    embeddings[stage] = {"points": tsne(features), "labels": labels}
                if not site.deployed:
                    embeddings[stage]["features"] = features
    reply = Reply(layers=_probed(probes), attribution=attribution, embedded=embedded)
    return Letter(reply, copied(embeddings), copied(counts))


def _passes(
    site: Site, name: str, model: nn.Module, test: _Pass | None
) -> tuple[dict[tuple[str, int], _Pair], Tree]:
    """What to fit and score probes on, by metric and domain, and the counts."""
    studies = site.experiment.analysis.studies
    pairs, counts = {}, Tree()
    if {"probes", "training"} & set(studies):
        train = _pass(site, model, site.shares[name]["train"])
        if train and "training" in studies:
            counts["train"] = train.counts
        if train and test and "probes" in studies:
            pairs["probe", 0] = train, test
    others = _other_domains(site, name) if "other-domains" in studies else ()
    for domain, (fitting, scored) in enumerate(others):
        if other := _pass(site, model, scored):
            counts.setdefault("other-domains", {}).update(other.counts)
        if other and "probes" in studies and (train := _pass(site, model, fitting)):
            pairs["probe_other_domains", domain] = train, other
    return pairs, counts


def _pass(site: Site, model: nn.Module, rows: Rows) -> _Pass | None:
    rows = rows[site.dataset.labels[rows] != UNLABELLED][: site.experiment.analysis.samples]
    if not len(rows):
        return None
    batches = site.batches_of(rows)
    with FeatureTap(model) as tap:
        outputs = torch.cat([model(batch.inputs) for batch in batches])
    features = {layer: fed.cpu() for layer, fed in tap.features().items()}
    with pinned_threads(1):
        counts = scores.count(outputs, batches.labels, batches.domains)
    return _Pass(features, batches.labels.cpu(), counts)


def _probed(probes: _Probes) -> dict[str, LayerValues]:
    """By stage. All layers of both stages have the same samples, and so are fitted together."""
    found: dict[tuple[str, str, str], list[float]] = {}
    for (metric, _), stages in probes.items():
        features = {
            (stage, layer, metric): (train.features[layer], fed)
            for stage, (train, test) in stages.items()
            for layer, fed in test.features.items()
            if layer in train.features
        }
        labels, truth = (each.labels for each in stages["post"])
        with pinned_threads(1):
            accuracies = probe_accuracies(list(features.values()), labels, truth, _PROBE_STEPS)
        for key, accuracy in zip(features, accuracies, strict=True):
            found.setdefault(key, []).append(accuracy)
    layers: dict[str, LayerValues] = {}
    for (stage, layer, metric), each in found.items():
        layers.setdefault(stage, {}).setdefault(layer, {})[metric] = fmean(each)
    return layers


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
