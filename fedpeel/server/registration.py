"""From what each site registers to one population: common classes, domains and preparation."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from flwr.serverapp import Grid

from fedpeel import data
from fedpeel.client.preflight import population_of, suited
from fedpeel.client.runtime import ClientRuntime
from fedpeel.data import codings, labels, statistics
from fedpeel.data.partitions import Automatic, ByDomain
from fedpeel.data.targets import Targets, strata
from fedpeel.errors import InputError, RunError
from fedpeel.experiment import Experiment
from fedpeel.models import hugging_face
from fedpeel.runs import AT_SITES
from fedpeel.runs.folder import RunFolder
from fedpeel.text import counted, listed, natural_order
from fedpeel.transport.deployed import DeployedTransport
from fedpeel.transport.messages import (
    REGISTER,
    Agreement,
    ClientInfo,
    Message,
    Population,
    Registration,
    Request,
)
from fedpeel.transport.simulated import await_nodes


def register(
    grid: Grid, given: Experiment, transport: DeployedTransport, message: Message[Request]
) -> Population:
    """Wait for `clients` sites, or else take those that are connected."""
    _refuse_what_needs_pooled_data(given)
    nodes = await_nodes(grid, given.clients or 1, transport.progress)
    replies = transport.send_to(REGISTER, [message] * len(nodes), nodes, "loading the data")
    sites: dict[str, Registration] = {}
    addresses: dict[str, int] = {}
    for node, reply in zip(nodes, replies, strict=True):
        told, failure = reply.header.registration, reply.header.failure
        if told is None:
            kind = InputError if failure and failure.kind == "input" else RunError
            raise kind(f"SuperNode {node}: {failure and failure.message}")
        if (name := told.info.name) in sites:
            raise InputError(f"Two sites are named {name}. Change one's --node-config.")
        sites[name], addresses[name] = told, node
    if len(sites) != (given.clients or len(sites)):
        raise InputError(f"clients={given.clients}, but {listed(sorted(sites))} are connected.")
    sites = dict(sorted(sites.items()))
    return _population(given, sites, _agreement(given, sites)).model_copy(
        update={"nodes": addresses}
    )


def _refuse_what_needs_pooled_data(experiment: Experiment) -> None:
    needing = {
        f"strategy={experiment.strategy.name}": experiment.strategy.pools_data,
        f"partition={experiment.partition.name}": not isinstance(
            experiment.partition, Automatic | ByDomain
        ),
        "data.holdout": experiment.data.holdout,
        "The study other-domains": "other-domains" in experiment.analysis.studies,
    }
    for setting in filter(needing.get, needing):
        raise InputError(f"{setting} needs the data in one place. Leave it out, or simulate.")


def _agreement(experiment: Experiment, sites: Mapping[str, Registration]) -> Agreement:
    classes = labels.united([site.classes for site in sites.values()])
    if experiment.task.target == "numbers":
        classes = _common_targets(sites)
    elif experiment.task.needs_labels and len(classes) < (experiment.task.target != "labels") + 1:
        raise InputError(f"All sites together have the one class {listed(classes)}: it takes two.")
    domains = {name for site in sites.values() for name in site.domains}
    model = experiment.model.name or ""
    files = hugging_face.hub_files(model) if model and hugging_face.is_hub_model(model) else {}
    return Agreement(
        sites=tuple((name, site.dataset) for name, site in sites.items()),
        classes=tuple(classes),
        domains=tuple(sorted(domains, key=natural_order)),
        preparation=_preparation(sites),
        model_files=tuple(files.items()),
    )


def _common_targets(sites: Mapping[str, Registration]) -> list[str]:
    first = next(iter(sites))
    for name, site in sites.items():
        if site.classes != sites[first].classes:
            raise InputError(
                f"{first} predicts {listed(sites[first].classes)}, but {name} predicts "
                f"{listed(site.classes)}. Give those columns one name at all sites."
            )
    return sites[first].classes


def _preparation(sites: Mapping[str, Registration]) -> data.Preparation:
    first = next(iter(sites))
    common = sites[first].preparation
    for name, site in sites.items():
        own = site.preparation.model_copy(update={"decimal": common.decimal})
        if own == common:
            continue
        found = [f"{each.described} of shape {each.shape}" for each in (common, own)]
        for pair in zip_longest(common.columns, own.columns):
            if pair[0] != pair[1]:
                found = [f"the {each.kind} `{each.name}`" if each else "nothing" for each in pair]
                break
        raise InputError(
            f"Where {first} has {found[0]}, {name} has {found[1]}. Give all sites the same kind of "
            "data, or settle it with data.size, data.features and data.categorical."
        )
    summaries = {name: site.summary for name, site in sites.items()}
    return statistics.merge(common, summaries)


def _population(
    given: Experiment, sites: Mapping[str, Registration], agreement: Agreement
) -> Population:
    """The trial step runs here, on blank samples, which saves an exchange."""
    blank, rows = _blank(agreement), np.arange(2)
    share = {split: rows if split == "train" else rows[:0] for split in data.SPLITS}
    experiment = suited(given, blank).with_values(device="cpu")
    tried = population_of(
        ClientRuntime(experiment, blank, dict.fromkeys(sites, share), RunFolder(Path()))
    )
    table = json.loads(tried.experiment) | {"device": given.device}  # each site chooses its own
    table["data"]["name"] = AT_SITES
    notes = [
        f"{name} has {counted(site.warnings, 'warning')} about its data, in its own log."
        for name, site in sites.items()
        if site.warnings
    ]
    if given.task.target == "class" and not given.data.classes:
        notes += codings.notes_on({name: _held_classes(site) for name, site in sites.items()})
    notes += [f"{name} sends no layer analysis." for name in sites if not sites[name].analysis]
    return tried.model_copy(
        update={
            "experiment": json.dumps(table),
            "shares": hashlib.sha256(ascii(agreement.sites).encode()).hexdigest(),
            "clients": [_renumbered(site, agreement.classes) for site in sites.values()],
            "preparation": agreement.preparation,
            "notes": notes + tried.notes,
            "agreement": agreement,
        }
    )


def _held_classes(site: Registration) -> set[str]:
    counts = site.info.class_counts.values()
    return {site.classes[label] for own in counts for label in own if label != data.UNLABELLED}


def _blank(agreement: Agreement) -> data.Dataset:
    preparation, zeros = agreement.preparation, np.zeros(2, np.int64)
    shape, pixels = preparation.shape, preparation.kind == "image"
    inputs = np.zeros(
        (2, *shape[1:], shape[0]) if pixels else (2, *shape),
        "uint8" if pixels else preparation.dtype,
    )
    names = ["", ""], list(agreement.classes), list(agreement.domains)
    blank = data.Dataset("", inputs, pixels, zeros, zeros, zeros, zeros, zeros, *names, notes=[])
    if target := preparation.target:
        sides = shape[1:] if target.kind == "mask" else (len(blank.classes),)
        values = np.zeros((2, *sides), np.uint8) + (target.means or 0)
        blank = replace(blank, targets=Targets(target.kind, values, blank.classes))
    return replace(blank, fitted=preparation, fields=preparation.fields, window=preparation.window)


def _renumbered(site: Registration, classes: Sequence[str]) -> ClientInfo:
    own, agreed = (strata(site.preparation.target_kind, each) for each in (site.classes, classes))

    def common(label: int) -> int:
        if label == data.UNLABELLED:
            return label
        return int(labels.matched(np.array([label]), own, agreed, site.info.name)[0])

    counts = {
        split: {common(label): count for label, count in by_label.items()}
        for split, by_label in site.info.class_counts.items()
    }
    return site.info.model_copy(update={"class_counts": counts})
