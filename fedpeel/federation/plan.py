"""Everything that is settled, and everything that can be refused, before round 1."""

import json
import os
from dataclasses import dataclass, replace

import torch
from flwr.serverapp import Grid
from torch import nn

from fedpeel.errors import InputError, RunError
from fedpeel.experiment import Experiment
from fedpeel.federation import wire
from fedpeel.federation.courier import Courier
from fedpeel.federation.enlisting import enlist
from fedpeel.federation.node.site import build_modules
from fedpeel.federation.protocol import Letter, Request, Roster, Setup
from fedpeel.federation.site_courier import SiteCourier
from fedpeel.models import Models
from fedpeel.report.display import Display
from fedpeel.settings import code, fingerprints, sources
from fedpeel.text import counted, listed
from fedpeel.training import hardware
from fedpeel.training.client import Profile
from fedpeel.training.streams import STREAMS

_LOADING_SECONDS = 6 * 3600  # a first run decodes all the data


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    """With every default filled in."""
    roster: Roster
    code: dict[str, str]
    """The SHA-256 of each of the user's source files."""
    objects: dict[str, str]
    """The same for code that was given in Python and has no file to be imported from."""
    hosted: bool
    """Whether Flower's runtime supplies the workers."""

    @property
    def profiles(self) -> list[Profile]:
        sizes = {client.name: client.samples("train") for client in self.roster.clients}
        return self.experiment.profiles(sizes)

    @property
    def make(self) -> Models:
        return self.experiment.models(len(self.roster.classes), self.roster.preparation)

    @property
    def validates(self) -> bool:
        return any(client.samples("validation") for client in self.roster.clients)

    def server_modules(self) -> nn.ModuleDict:
        return build_modules(self.experiment, self.make, None)

    def setup(self, folder: str) -> Setup:
        """Without a folder, the nodes have been given copies of the user's files."""
        agreement = self.roster.agreement
        files = self.code if folder else {}
        return Setup(
            experiment=_for_sites(self.experiment) if agreement else _for_nodes(self.experiment),
            dataset=self.roster.dataset,
            folder=folder,
            agreement=agreement,
            code=tuple((wire.portable(at) if agreement else at, files[at]) for at in files),
        )

    def caveats(self) -> list[str]:
        """Of the machine."""
        experiment, machine = self.experiment, self.roster.machine
        if self.roster.agreement:
            return []
        gpus = torch.cuda.device_count() if self.hosted else machine.gpus
        workers = gpus if self.hosted else experiment.workers or 1
        return hardware.caveats(
            str(experiment.device), experiment.precision, gpus, workers, self.hosted
        )

    def outline(self) -> dict[str, str]:
        experiment, roster = self.experiment, self.roster
        sizes = {
            split: sum(client.samples(split) for client in roster.clients)
            for split in roster.clients[0].class_counts
        }
        fewest, most = roster.parameters
        engine = "Flower's runtime" if self.hosted else experiment.engine
        workers = "" if self.hosted else f"{counted(experiment.workers or 1, 'worker')}, "
        dealt = f"{len(roster.clients):,} by partition {experiment.partition.name}"
        machine = (
            f"{engine}: {workers}{counted(experiment.threads or 1, 'thread')} a client, "
            f"{experiment.device}"
            + (f" with {counted(experiment.streams, 'stream')}" if experiment.streams else "")
        )
        source = experiment.data.name
        if roster.agreement:
            source, dealt, machine = "the sites' own", listed(sorted(roster.nodes), 20), "deployed"
        return {
            "data": f"{source}: {counted(len(roster.classes), 'class')}, "
            f"{'×'.join(map(str, roster.preparation.shape))}, "
            + " / ".join(f"{size:,} {split}" for split, size in sizes.items() if size),
            "clients": f"{dealt}, {experiment.clients_a_round(len(roster.clients)):,} a round",
            "model": f"{experiment.model.name}, {f'{fewest:,} to ' * (fewest < most)}"
            f"{counted(most, 'parameter')}",
            "strategy": f"{experiment.strategy.name}, {counted(experiment.rounds, 'round')} "
            f"of {counted(experiment.epochs, 'epoch')}",
            "engine": f"{machine}, {experiment.precision}",
        }


def prepare(grid: Grid, given: Experiment, display: Display, hosted: bool = False) -> Plan:
    """Ask who the clients are, and fit the experiment to them and to the machine."""
    roster = _roster(grid, given, display)
    experiment = Experiment.from_table(json.loads(roster.experiment))
    experiment = _sized(experiment, roster, hosted).with_values(callbacks=given.callbacks)
    own = _references(given)
    plan = Plan(
        experiment, roster, fingerprints.of_files(own), fingerprints.of_objects(own), hosted
    )
    _check(plan)
    return plan


def _roster(grid: Grid, given: Experiment, display: Display) -> Roster:
    if wire.has_sites(grid):
        # The model may need files that a site gets only with the agreement.
        plain = Experiment(data=given.data, partition=given.partition, task=given.task)
        text = _for_sites(plain.with_values(seed=given.seed, device=given.device))
        letter = Letter(Request(setup=Setup(experiment=text)))
        return enlist(grid, given, SiteCourier(grid, _LOADING_SECONDS, display), letter)
    letter = Letter(Request(setup=Setup(experiment=_for_nodes(given))))
    courier = Courier(grid, _LOADING_SECONDS, display)
    reply = next(courier.deliver(wire.DESCRIBE, [letter], "loading the data")).header
    if reply.roster is None:
        assert reply.failure is not None
        kind = InputError if reply.failure.kind == "input" else RunError
        raise kind(reply.failure.message)
    return reply.roster


def _for_sites(experiment: Experiment) -> str:
    return wire.portable(_for_nodes(experiment))


def _for_nodes(experiment: Experiment) -> str:
    return json.dumps(experiment.with_values(callbacks=()).as_table())


def _sized(experiment: Experiment, roster: Roster, hosted: bool) -> Experiment:
    wanted, experiment = experiment.streams, experiment.with_values(streams=None)
    if roster.agreement:
        return experiment
    if hosted:
        threads = roster.allotted_cores or hardware.choose_threads(roster.machine, 1)
        return experiment.with_values(threads=experiment.threads or threads)
    a_round = experiment.clients_a_round(len(roster.clients))
    device = torch.device(str(experiment.device))
    machine = roster.machine if device.index is None else replace(roster.machine, gpus=1)
    workers = experiment.workers or hardware.choose_workers(
        machine, a_round, roster.client_bytes, experiment.threads, device.type == "cuda"
    )
    workers = 1 if experiment.engine == "inline" else min(workers, a_round)
    threads = experiment.threads or hardware.choose_threads(
        roster.machine, workers, roster.step_bytes
    )
    if device.type in STREAMS:
        fitting = hardware.choose_streams(machine, a_round, roster.client_bytes, workers)
        experiment = experiment.with_values(streams=min(wanted or fitting, a_round))
    return experiment.with_values(workers=workers, threads=threads)


def _references(experiment: Experiment) -> list[str]:
    """To the user's code. Callbacks only watch, so they may change."""
    values = sources.flatten(experiment.with_values(callbacks=()).as_table()).values()
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    texts = [item for item in items if isinstance(item, str)]
    return [text for text in texts if code.is_reference(text) and not os.path.lexists(text)]


def _check(plan: Plan) -> None:
    experiment, clients = plan.experiment, plan.roster.clients
    a_round = experiment.clients_a_round(len(clients))
    if isinstance(experiment.min_clients, int) and experiment.min_clients > a_round:
        raise InputError(
            f"min-clients={experiment.min_clients} is more than the {a_round} clients of a round. "
            "Lower it, or raise clients or fraction."
        )
    choosing = ["patience"] * bool(experiment.patience) + ["keep=best"] * (
        experiment.keep == "best"
    )
    if choosing and not plan.validates:
        raise InputError(
            f"{listed(choosing)} needs a validation split, since test data never makes a choice. "
            "Set data.validation=0.1, say."
        )
