"""Everything that is settled, and everything that can be refused, before round 1."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid
from torch import nn

from fedpeel.errors import InputError, RunError
from fedpeel.experiment import Experiment
from fedpeel.federation import wire
from fedpeel.federation.courier import Courier
from fedpeel.federation.node.site import build_modules
from fedpeel.federation.protocol import Letter, Request, Roster, Setup
from fedpeel.models import Models
from fedpeel.report.display import Display
from fedpeel.settings import code, fingerprints, sources
from fedpeel.text import counted, listed
from fedpeel.training import hardware
from fedpeel.training.client import Profile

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

    def setup(self, folder: Path) -> Setup:
        return Setup(
            experiment=_for_nodes(self.experiment),
            dataset=self.roster.dataset,
            folder=str(folder),
            code=tuple(self.code.items()),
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
        return {
            "data": f"{experiment.data.name}: {counted(len(roster.classes), 'class')}, "
            f"{'×'.join(map(str, roster.preparation.shape))}, "
            + " / ".join(f"{size:,} {split}" for split, size in sizes.items() if size),
            "clients": f"{len(roster.clients):,} by partition {experiment.partition.name}, "
            f"{experiment.clients_a_round(len(roster.clients)):,} a round",
            "model": f"{experiment.model.name}, {f'{fewest:,} to ' * (fewest < most)}"
            f"{counted(most, 'parameter')}",
            "strategy": f"{experiment.strategy.name}, {counted(experiment.rounds, 'round')} "
            f"of {counted(experiment.epochs, 'epoch')}",
            "engine": f"{engine}: {workers}{counted(experiment.threads or 1, 'thread')} a client, "
            f"{experiment.device}, {experiment.precision}",
        }


def prepare(grid: Grid, given: Experiment, display: Display, hosted: bool = False) -> Plan:
    """Ask a node for its clients, and fit the experiment to them and to the machine."""
    request = Letter(Request(setup=Setup(experiment=_for_nodes(given))))
    courier = Courier(grid, _LOADING_SECONDS, display)
    reply = next(courier.deliver(wire.DESCRIBE, [request], "loading the data")).header
    if reply.roster is None:
        assert reply.failure is not None
        kind = InputError if reply.failure.kind == "input" else RunError
        raise kind(reply.failure.message)
    roster = reply.roster
    experiment = Experiment.from_table(json.loads(roster.experiment))
    experiment = _sized(experiment, roster, hosted).with_values(callbacks=given.callbacks)
    own = _references(given)
    plan = Plan(
        experiment, roster, fingerprints.of_files(own), fingerprints.of_objects(own), hosted
    )
    _check(plan)
    return plan


def _for_nodes(experiment: Experiment) -> str:
    return json.dumps(experiment.with_values(callbacks=()).as_table())


def _sized(experiment: Experiment, roster: Roster, hosted: bool) -> Experiment:
    if hosted:
        threads = roster.allotted_cores or hardware.choose_threads(roster.machine, 1)
        return experiment.with_values(threads=experiment.threads or threads)
    a_round = experiment.clients_a_round(len(roster.clients))
    on_gpu = str(experiment.device).startswith("cuda")
    workers = experiment.workers or hardware.choose_workers(
        roster.machine, a_round, roster.client_bytes, experiment.threads, on_gpu
    )
    workers = 1 if experiment.engine == "inline" else min(workers, a_round)
    threads = experiment.threads or hardware.choose_threads(roster.machine, workers)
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
    plan.server_modules()
