"""Linear probes of a finished run's features."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from fedpeel import data
from fedpeel.analysis.probes import probe_accuracy
from fedpeel.data.partitions import IID
from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.models import linear_head
from fedpeel.randomness import stream
from fedpeel.runs.attachments import Probe
from fedpeel.trained.evaluate import batches_of
from fedpeel.trained.saved import SavedRun
from fedpeel.training.features import features_of


def pooled_probes(
    saved: SavedRun, client: str | None, other: data.DataSettings | None, shares: Sequence[float]
) -> Iterator[Probe]:
    """One model on all clients' samples, or on `other` data, which may have other classes."""
    networks = [saved.network(client, trained) for trained in (True, False)]
    if other is None:
        dataset, dealt = saved.site.dataset, saved.site.shares
    else:
        dataset = _loaded(saved, other)
        dealt = data.deal(dataset, other, IID(seed=0), 1)
    train, test = (
        np.concatenate([each[at] for each in dealt.values()]) for at in ("train", "test")
    )
    name = (other or saved.experiment.data).name
    yield from _probes(networks, dataset, train, test, shares, data=name, model=client or "global")


def own_probes(saved: SavedRun, shares: Sequence[float]) -> Iterator[Probe]:
    """Each client's final model on its own samples."""
    dataset, name = saved.site.dataset, saved.experiment.data.name
    for client, own in saved.site.shares.items():
        if len(own["test"]) and (dataset.labels[own["train"]] != data.UNLABELLED).any():
            networks = [saved.network(client, trained) for trained in (True, False)]
            place = {"data": name, "model": client, "own_data": True}
            yield from _probes(networks, dataset, own["train"], own["test"], shares, **place)


def _loaded(saved: SavedRun, settings: data.DataSettings) -> data.Dataset:
    own = saved.preparation
    sizes = {"channels": own.shape[0], "size": own.shape[1]} if own.kind == "image" else {}
    dataset = data.load(settings.model_copy(update=sizes), seed=0)
    if own.tabular and dataset.layout:
        return data.load_like(settings, own, dataset.classes)
    if dataset.layout or dataset.preparation != own:
        raise InputError(f"The model takes {own.described}, and {settings.name} has others.")
    return dataset


def _probes(
    networks: list[nn.Module],
    dataset: data.Dataset,
    train: Rows,
    test: Rows,
    shares: Sequence[float],
    **place: object,
) -> Iterator[Probe]:
    linear_head(networks[0], "A probe")
    train = train[dataset.labels[train] != data.UNLABELLED]
    if not (len(train) and len(test)):
        raise InputError(
            "A probe needs labelled training and test samples: name some, with data=PATH."
        )
    features = [
        [features_of(each, batches_of(dataset, rows)) for rows in (train, test)]
        for each in networks
    ]
    for share in shares:
        chosen = _first_of_each_class(dataset.labels[train], share)
        accuracy, untrained = (
            probe_accuracy((inputs[chosen], labels[chosen]), held_out)
            for (inputs, labels), held_out in features
        )
        scores = {"samples": len(chosen), "accuracy": accuracy, "untrained": untrained}
        yield Probe.model_validate({**place, "labels": share, **scores})


def _first_of_each_class(labels: Rows, share: float) -> list[int]:
    """A smaller share is a part of a larger one, and has at least one sample of each class."""
    order = stream("probe").permutation(len(labels))
    members = (order[labels[order] == label] for label in np.unique(labels))
    return [int(at) for own in members for at in own[: max(1, round(share * len(own)))]]
