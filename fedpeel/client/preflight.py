"""A node's first answer: its clients, and proof that the experiment can run on them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel import data
from fedpeel.client.context import ClientContext
from fedpeel.client.defaults import suited
from fedpeel.client.model_checks import check_model, settle_sample_gradients
from fedpeel.client.runtime import ClientRuntime
from fedpeel.config import code
from fedpeel.data import cohort, leaks
from fedpeel.data.source import Rows
from fedpeel.data.subgroups import subgroups_of
from fedpeel.errors import InputError, describe, located
from fedpeel.experiment import Experiment
from fedpeel.experiment.building import load_data
from fedpeel.models import MODELS
from fedpeel.models.base_model import unsaved_parameters
from fedpeel.models.origins import Origins
from fedpeel.models.outputs import notes_on
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.split import Split
from fedpeel.tasks import Task
from fedpeel.tasks.scores import AT_THRESHOLD
from fedpeel.text import listed, printable, suggest
from fedpeel.training import gpus, hardware
from fedpeel.training.augmentation import CHANGES
from fedpeel.training.batches import resident_bytes
from fedpeel.training.client import Client
from fedpeel.transport.messages import DescribeReply, Message, RegisterReply, Reply, Request
from fedpeel.transport.population import ClientInfo, Population, Registration, tokenizer_digest
from fedpeel.trees import size_in_bytes

_MOST_COLOURS, _TRIAL_SAMPLES = 4, 32


def describe_clients(message: Message[Request]) -> Message[Reply]:
    """Load the data, deal it out, try a step, and describe all clients of a simulation."""
    setup = message.header.setup
    given = Experiment.from_table(json.loads(setup.experiment))
    device = hardware.choose_device(given.device)
    dataset = load_data(given, setup.begun)
    experiment = suited(given, dataset).with_values(device=device)
    stored = Split.from_tree(message.payload) if message.payload else None
    runtime = ClientRuntime.simulated(experiment, dataset, RunFolder(Path()), stored, setup.scaling)
    if given.device is None and device == "cpu" and (cause := gpus.why_unusable()):
        runtime.note(f"This run trains on the CPU, although the machine has a GPU. {cause}")
    population = population_of(runtime, setup.begun)
    return Message(DescribeReply(population=population), runtime.split.as_tree())


def describe_site(message: Message[Request]) -> Message[Reply]:
    """Describe a site's data to the server, which never opens it."""
    context = ClientContext.of(message.node_config)
    experiment, name = context.experiment(message.header.setup), context.name
    dataset = context.load_data(experiment, message.header.setup)
    share = context.share_of(dataset, experiment)
    warnings = dataset.notes + leaks.notes_on(dataset, experiment.data, {name: share})
    if dataset.guesses:
        print(f"guessed: {printable('; '.join(dataset.guesses))}", file=sys.stderr)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    own, preparation = client_info(name, share, dataset), dataset.unfitted
    if preparation.tokenizer:
        digest = tokenizer_digest(preparation.tokenizer)
        preparation = preparation.model_copy(update={"tokenizer": digest})
    registration = Registration(
        info=own if dataset.has_domains else own.model_copy(update={"domain": name}),
        dataset=dataset.digest,
        classes=dataset.classes,
        domains=context.domains(dataset),
        preparation=preparation,
        summary=cohort.summary_of(dataset, share["train"]),
        analysis=context.analysis,
        warnings=len(warnings),
    )
    return Message(RegisterReply(registration=registration))


def population_of(runtime: ClientRuntime, begun: bool) -> Population:
    """Return the runtime's clients, or refuse an experiment that cannot run on them."""
    dataset = runtime.dataset
    _check_fit(runtime.experiment, dataset)
    _check_scores(runtime.experiment, dataset)
    activations = _settle_layout(runtime)
    _note_volumes(runtime)
    if runtime.doubts and not begun:
        raise runtime.doubts[0]
    experiment = runtime.experiment.with_values(clients=len(runtime.split.shares))
    largest = max(runtime.profiles.values(), key=lambda who: who.samples)
    variants = [runtime.restore(name, 0, {}, {}).modules for name in _one_of_each(runtime)]
    if experiment.reuse_frozen is None and any(Origins.of(at["model"]).frozen for at in variants):
        experiment = experiment.with_values(reuse_frozen=True)
    parameters = [sum(each.numel() for each in own["model"].parameters()) for own in variants]
    weights = max(size_in_bytes(modules.state_dict()) for modules in variants)
    base = size_in_bytes(unsaved_parameters(variants[0]))
    activations *= min(experiment.batch_size, largest.samples)
    largest_share = runtime.shares[largest.name]["train"]
    return Population(
        experiment=json.dumps(experiment.as_table()),
        dataset=dataset.digest,
        shares=runtime.digest,
        clients=[
            client_info(name, _scored(share, name in runtime.faulty), dataset).with_columns(
                cohort.summary_of(dataset, share["train"])
            )
            for name, share in runtime.shares.items()
        ],
        faulty=runtime.faulty,
        classes=dataset.classes,
        domains=dataset.domain_names,
        preparation=dataset.preparation,
        parameters=(min(parameters), max(parameters)),
        # Weights, their initial copy, gradients, momentum, and two copies of each message.
        client_bytes=8 * weights + base + 2 * activations + resident_bytes(dataset, largest_share),
        step_bytes=weights + base + activations,
        machine=hardware.this_machine(runtime.device.type),
        allotted_cores=hardware.allotted_cores(),
        notes=dataset.notes
        + leaks.notes_on(dataset, experiment.data, runtime.split.shares)
        + runtime.notes,
        guesses=list(dataset.guesses),
    )


def _scored(share: data.Share, is_faulty: bool) -> data.Share:
    """Return the share without a faulty client's held-out rows, which count towards no score."""
    return {at: rows[:0] if is_faulty and at != "train" else rows for at, rows in share.items()}


def _check_fit(experiment: Experiment, dataset: data.Dataset) -> None:
    if "domains" in experiment.strategy.needs and not dataset.has_domains:
        raise InputError(
            f"{experiment.strategy.name} needs data with domains: set data.domain.",
            code="strategy.needs-domains",
        )
    if CHANGES.keys() & set(experiment.augment) and len(dataset.input_shape) != 3:
        raise InputError(
            "`augment` applies to images only: leave it out, or give your function.",
            code="settings.needs-images",
        )
    if experiment.augment and dataset.target_reader.sequential:
        raise InputError(
            "`augment` does not apply to a language model: leave it out.",
            code="settings.needs-images",
        )
    if experiment.augment and dataset.fields:
        raise InputError(
            "`augment` takes one tensor: for several, augment inside the model.",
            code="settings.needs-images",
        )
    if experiment.task.needs_images and len(dataset.input_shape) != 3:
        raise InputError(
            f"task={experiment.task.name} makes views of images, and these are none.",
            code="settings.needs-images",
        )


def _check_scores(experiment: Experiment, dataset: data.Dataset) -> None:
    subgroups_of(experiment.evaluate.by, dataset.preparation)
    if len(dataset.classes) == 2 and experiment.task.target_spec.is_class:
        return
    if experiment.evaluate.threshold:
        raise InputError(
            "evaluate.threshold needs data with two classes. Leave it out.",
            code="settings.conflict",
        )
    if experiment.metric in AT_THRESHOLD and type(experiment.task).metrics is Task.metrics:
        raise InputError(
            f"metric={experiment.metric} needs data with two classes. Choose another, such as "
            "balanced-accuracy.",
            code="settings.conflict",
        )


def _note_volumes(runtime: ClientRuntime) -> None:
    shape, model = runtime.dataset.input_shape, runtime.experiment.model.name
    planar = model in MODELS and model not in ("mlp", "convnet1d", "convnet3d", "unet")
    if planar and len(shape) == 3 and shape[0] > _MOST_COLOURS:
        runtime.note(
            f"Samples of {'×'.join(map(str, shape))} are taken as images with {shape[0]} channels. "
            "If they are volumes, set model=convnet3d."
        )


def _settle_layout(runtime: ClientRuntime) -> int:
    """Find a memory layout in which a step works, and the bytes that it holds for each sample.

    Channels-last is mostly the faster, but a model that calls `view` cannot run in it.
    """
    experiment = runtime.experiment
    wanted, images = experiment.channels_last, len(runtime.dataset.input_shape) == 3
    layouts = [True, False] if images and wanted is None else [bool(wanted)]
    if len(layouts) > 1 and not hardware.suits_channels_last(
        runtime.device, lambda: _filters(runtime)
    ):
        layouts.reverse()
    for channels_last in layouts:
        runtime.experiment = experiment.with_values(channels_last=channels_last)
        runtime.slots.discard_modules()
        try:
            if channels_last and wanted is None and _breaks_in_channels_last(runtime):
                continue
            return _try_a_step(runtime)
        except InputError:
            raise
        except Exception as error:
            failure = error
    cure = ""
    if experiment.batch_size == 1 and "more than 1 value" in describe(failure):
        cure = " BatchNorm needs a batch-size of 2 or more."
    elif wanted:
        cure = " Try channels-last=false."
    raise InputError(
        f"A trial step of training failed: {located(failure)}.{cure}",
        code="training.trial-step-failed",
    )


def _filters(runtime: ClientRuntime) -> int:
    """Return the number of convolution weights in the model that has the most."""
    return max(sum(p.numel() for p in at.parameters() if p.ndim == 4) for at in _models(runtime))


def _breaks_in_channels_last(runtime: ClientRuntime) -> bool:
    return any(hardware.breaks_in_channels_last(runtime.device, at) for at in _models(runtime))


def _models(runtime: ClientRuntime) -> Iterator[nn.Module]:
    return (runtime.restore(name, 0, {}, {}).model for name in _one_of_each(runtime))


def _one_of_each(runtime: ClientRuntime) -> list[str]:
    """Return the name of one client for each distinct set of modules."""
    return list({runtime.variant(who): who.name for who in runtime.profiles.values()}.values())


def _try_a_step(runtime: ClientRuntime) -> int:
    experiment = runtime.experiment
    held: list[int] = []
    widths: set[int] = set()

    def weigh(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] in ((len(batch.labels),), (2 * len(batch.labels),)):  # or two views
            held[-1] += tensor.numel() * tensor.element_size() // len(batch.labels)
        return tensor

    for name in _one_of_each(runtime):
        held.append(0)
        client = runtime.restore(name, 0, {}, {})
        check_model(runtime, client)
        batch = next(iter(runtime.batches(name, "train", min(2, experiment.batch_size))))
        with seeded("trial"), torch.autograd.graph.saved_tensors_hooks(weigh, lambda kept: kept):
            step = client.step(client._augmented(batch))
            step.task_loss.backward()
        _check_analysis(runtime, client.model, runtime.shares[name]["train"][: len(batch.labels)])
        _check_own_code(runtime, client)
        if experiment.dp.protects("sample"):
            settle_sample_gradients(runtime, name)
        experiment.strategy.adapt.check(client.model)
        for note in notes_on(client.model):
            runtime.note(note)
        widths.update(features.shape[1] for features in step.head_inputs)
    if "one-feature-size" in experiment.strategy.needs and len(widths) > 1:
        raise InputError(
            f"{experiment.strategy.name} compares features across clients, but the models have "
            f"{listed(map(str, sorted(widths)))} of them. Set model.features={max(widths)}.",
            code="strategy.feature-sizes-differ",
        )
    return max(held)


@torch.no_grad()
def _check_analysis(runtime: ClientRuntime, model: nn.Module, rows: Rows) -> None:
    analysis = runtime.experiment.analysis
    if not analysis.every:
        return
    with runtime.tap(model, rows)[0] as tap:
        model.eval()(runtime.batches_of(rows).batch(0).inputs)
    if analysis.layers and not tap.features():
        raise InputError(
            f"analysis.layers={listed(analysis.layers)} has no layer that can be analysed. The "
            "first is left out, since its input is the data. Name later ones.",
            code="model.no-such-layer",
        )
    if analysis.layer and analysis.layer not in tap.features():
        advice = suggest(analysis.layer, tap.features())
        raise InputError(
            f"analysis.layer: no layer `{analysis.layer}` is analysed. {advice}",
            code="model.no-such-layer",
        )
    if not analysis.layers and (missing := tap.left_out()):
        runtime.note(
            f"The layer analysis leaves out {listed(missing)}. It covers convolutions, attention, "
            "and linear and recurrent layers that are called with a row for each sample."
        )


@torch.no_grad()
def _check_own_code(runtime: ClientRuntime, client: Client) -> None:
    experiment, rows = runtime.experiment, runtime.shares[client.who.name]["test"][:_TRIAL_SAMPLES]
    if code.is_reference(experiment.optimizer):
        experiment.new_optimizer({experiment.lr: list(client.model.parameters())}).step()
    if runtime.scoring.function and len(rows):
        batches = runtime.batches_of(rows)
        outputs = torch.cat([client.model.eval()(batch.inputs) for batch in batches])
        runtime.scoring.by_domain(outputs, batches)


def client_info(name: str, share: data.Share, dataset: data.Dataset) -> ClientInfo:
    domains = np.unique(dataset.domains[share["train"]])
    counts = {
        split: dict(np.transpose(np.unique(dataset.labels[rows], return_counts=True)).tolist())
        for split, rows in share.items()
    }
    domain = dataset.domain_names[domains[0]] if len(domains) == 1 else ""
    groups = len(np.unique(dataset.groups[share["train"]])) if dataset.has_groups else 0
    return ClientInfo(name=name, domain=domain, class_counts=counts, groups=groups)
