"""A node's first answer: its clients, and proof that the experiment can run on them."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel import data
from fedpeel.analysis.features import FeatureTap
from fedpeel.data.leaks import leaks
from fedpeel.errors import InputError, describe, located
from fedpeel.experiment import Experiment
from fedpeel.federation.node.site import Site
from fedpeel.federation.protocol import Holding, Letter, Reply, Request, Roster
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.text import listed, suggest
from fedpeel.training import hardware
from fedpeel.training.batches import resident_bytes
from fedpeel.trees import size_in_bytes


def describe_node(letter: Letter[Request]) -> Letter[Reply]:
    given = Experiment.from_table(json.loads(letter.header.setup.experiment))
    device = hardware.choose_device(given.device)
    dataset = given.load_data()
    experiment = suited(given, dataset).with_values(device=device)
    site = Site.simulated(experiment, dataset, RunFolder(Path()))
    return Letter(Reply(roster=roster_of(site)))


def roster_of(site: Site) -> Roster:
    """Refuses an experiment that cannot run there."""
    dataset = site.dataset
    _check_fit(site.experiment, dataset)
    activations = _settle_layout(site)
    experiment = site.experiment.with_values(clients=site.dealt)
    largest = max(site.profiles.values(), key=lambda who: who.samples)
    variants = [site.lend(name, 0, {}, {}).modules for name in _one_of_each(site)]
    parameters = [sum(each.numel() for each in own["model"].parameters()) for own in variants]
    weights = max(size_in_bytes(modules.state_dict()) for modules in variants)
    activations *= min(experiment.batch_size, largest.samples)
    largest_share = site.shares[largest.name]["train"]
    return Roster(
        experiment=json.dumps(experiment.as_table()),
        dataset=dataset.digest,
        shares=site.digest,
        clients=[holding(name, share, dataset) for name, share in site.shares.items()],
        classes=dataset.classes,
        domains=dataset.domain_names,
        preparation=dataset.preparation,
        parameters=(min(parameters), max(parameters)),
        # Weights, their initial copy, gradients, momentum, and two copies of each message.
        client_bytes=8 * weights + 2 * activations + resident_bytes(dataset, largest_share),
        step_bytes=weights + activations,
        machine=hardware.this_machine(),
        allotted_cores=hardware.allotted_cores(),
        notes=dataset.notes + leaks(dataset, site.shares),
    )


def suited(experiment: Experiment, dataset: data.Dataset) -> Experiment:
    """With the defaults that follow from the data."""
    shape = dataset.input_shape
    image = {"channels": shape[0], "size": shape[1]} if dataset.pixels else {}
    return experiment.with_values(
        data=experiment.data.model_copy(update=image),
        partition=experiment.partition.suited_to(dataset.has_domains, experiment.seed),
        model=experiment.model.suited_to(shape, dataset.pixels),
        schedule=experiment.schedule.fitted_to(experiment.rounds),
    )


def _check_fit(experiment: Experiment, dataset: data.Dataset) -> None:
    if "domains" in experiment.strategy.needs and not dataset.has_domains:
        raise InputError(f"{experiment.strategy.name} needs data with domains: set data.domain.")
    if experiment.augment and len(dataset.input_shape) != 3:
        raise InputError("`augment` applies to images only: leave it out.")
    if experiment.task.needs_images and len(dataset.input_shape) != 3:
        raise InputError(f"task={experiment.task.name} makes views of images, and these are none.")


def _settle_layout(site: Site) -> int:
    """Find a memory layout in which a step works, and the bytes that it holds for each sample.

    Channels-last is mostly the faster, but a model that calls `view` cannot run in it.
    """
    experiment = site.experiment
    wanted, images = experiment.channels_last, len(site.dataset.input_shape) == 3
    layouts = [wanted] if wanted is not None else [True] * images + [False]
    if len(layouts) > 1 and not hardware.suits_channels_last(site.device, lambda: _filters(site)):
        layouts.reverse()
    for channels_last in layouts:
        site.experiment = experiment.with_values(channels_last=channels_last)
        site.discard_modules()
        try:
            return _try_a_step(site)
        except InputError:
            raise
        except Exception as error:
            failure = error
    cure = ""
    if experiment.batch_size == 1 and "more than 1 value" in describe(failure):
        cure = " BatchNorm needs a batch-size of 2 or more."
    elif wanted:
        cure = " Try channels-last=false."
    raise InputError(f"A trial step of training failed: {located(failure)}.{cure}")


def _filters(site: Site) -> int:
    """The weights of the convolutions, in the model that has most."""
    models = (site.lend(name, 0, {}, {}).model for name in _one_of_each(site))
    return max(sum(p.numel() for p in model.parameters() if p.ndim == 4) for model in models)


def _one_of_each(site: Site) -> list[str]:
    """A client for each set of modules."""
    return list({site.variant(who): who.name for who in site.profiles.values()}.values())


def _try_a_step(site: Site) -> int:
    experiment = site.experiment
    held: list[int] = []
    widths: set[int] = set()

    def weigh(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] in (batch.labels.shape, (2 * len(batch.labels),)):  # or two views
            held[-1] += tensor.numel() * tensor.element_size() // len(batch.labels)
        return tensor

    for name in _one_of_each(site):
        held.append(0)
        client = site.lend(name, 0, {}, {})
        if not any(parameter.requires_grad for parameter in client.modules.parameters()):
            raise InputError("Nothing is left to train: `freeze` fewer layers.")
        batch = next(iter(site.batches(name, "train", min(2, experiment.batch_size))))
        with seeded("trial"), torch.autograd.graph.saved_tensors_hooks(weigh, lambda kept: kept):
            step = client.step(batch)
            step.task_loss.backward()
        _check_shown_layer(experiment, client.model, batch.inputs)
        experiment.strategy.adapt.check(client.model)
        widths.update(features.shape[1] for features in step.head_inputs)
    if "one-feature-size" in experiment.strategy.needs and len(widths) > 1:
        raise InputError(
            f"{experiment.strategy.name} compares features across clients, but the models have "
            f"{listed(map(str, sorted(widths)))} of them. Set model.features={max(widths)}."
        )
    return max(held)


@torch.no_grad()
def _check_shown_layer(experiment: Experiment, model: nn.Module, inputs: Tensor) -> None:
    if name := experiment.analysis.layer:
        with FeatureTap(model) as tap:
            model.eval()(inputs)
        if name not in tap.features():
            advice = suggest(name, tap.features())
            raise InputError(f"analysis.layer: no layer `{name}` is analysed. {advice}")


def holding(name: str, share: data.Share, dataset: data.Dataset) -> Holding:
    domains = np.unique(dataset.domains[share["train"]])
    counts = {
        split: dict(np.transpose(np.unique(dataset.labels[rows], return_counts=True)).tolist())
        for split, rows in share.items()
    }
    domain = dataset.domain_names[domains[0]] if len(domains) == 1 else ""
    return Holding(name=name, domain=domain, class_counts=counts)
