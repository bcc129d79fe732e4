"""What a worker keeps between messages: the data, and one set of modules for each variant."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpeel import data
from fedpeel.analysis.subspaces import Subspaces
from fedpeel.data.source import Rows
from fedpeel.errors import InputError, located
from fedpeel.experiment import Experiment
from fedpeel.federation.node.slots import Reusable, Slot
from fedpeel.models import MODELS, Models
from fedpeel.randomness import seeded, stream
from fedpeel.runs.folder import RunFolder
from fedpeel.settings import code
from fedpeel.strategies.traits import has_plain_step, is_built_in
from fedpeel.training.batches import MOST_RESIDENT_BYTES, Batches, resident_bytes, scoring_size
from fedpeel.training.client import Client, Profile
from fedpeel.training.flops import FlopMeter
from fedpeel.training.loops import Loops
from fedpeel.training.replay import ReplayPolicy
from fedpeel.training.tasks import Supervised
from fedpeel.trees import Tree, copied


def build_modules(experiment: Experiment, make: Models, who: Profile | None) -> nn.ModuleDict:
    """A client's, or else the server's."""
    strategy, make = experiment.strategy, replace(make, member=who.model if who else None)
    try:
        variant = strategy.variant(who) if who else None
        with seeded(experiment.seed, "build"):
            modules = nn.ModuleDict(strategy.build(make, variant))
        for name in filter(None, [strategy.shared, None if variant is None else "model"]):
            if name not in modules:
                raise ValueError(f"it must return a module named `{name}`")
        strategy.weights(modules)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"strategy={strategy.name}: `build` failed: {located(error)}") from None
    return modules


class Site:
    def __init__(
        self,
        experiment: Experiment,
        dataset: data.Dataset,
        shares: dict[str, data.Share],
        folder: RunFolder,
        everybody: Sequence[str] = (),
    ) -> None:
        """In deployment `shares` has one client, and `everybody` names them all."""
        self.experiment, self.dataset, self.shares, self.folder = (
            experiment,
            dataset,
            shares,
            folder,
        )
        self.device = torch.device(experiment.device or "cpu")
        self.make = experiment.models(len(dataset.classes), dataset.preparation)
        self.deployed, self.may_analyse, self.dealt = bool(everybody), True, len(shares)
        self.subspaces: Subspaces = {}
        sizes = dict.fromkeys(everybody, 0) | {name: len(shares[name]["train"]) for name in shares}
        self.profiles = {who.name: who for who in experiment.profiles(sizes)}
        self.policy = _replay_policy(experiment)
        self.slots = [Slot(self.device) for _ in range(experiment.streams or 1)]
        self.started: dict[Hashable, tuple[Slot, Callable[[], Any]]] = {}
        """Clients whose training a slot has begun ahead of their turn, and how to finish each."""
        self.notes = self.policy.notes
        """What the user should know of how this worker trains."""
        self._uploaded: dict[tuple[str, str], Batches] = {}
        self._room = MOST_RESIDENT_BYTES

    @classmethod
    def simulated(cls, experiment: Experiment, dataset: data.Dataset, folder: RunFolder) -> "Site":
        shares = dealt = data.deal(
            dataset, experiment.data, experiment.partition, experiment.clients
        )
        if experiment.strategy.pools_data:
            shares = {"all": _pooled(dealt, experiment.partition_seed)}
        site = cls(experiment, dataset.fitted_to(shares), shares, folder)
        site.dealt = len(dealt)
        return site

    @property
    def digest(self) -> str:
        """Of the samples, and of who holds which."""
        digest = hashlib.sha256(self.dataset.digest.encode())
        for name, share in self.shares.items():
            for split, rows in share.items():
                digest.update(f"{name}/{split}".encode() + rows.tobytes())
        return digest.hexdigest()

    def variant(self, who: Profile) -> Hashable:
        return who.model, self.experiment.strategy.variant(who)

    def batches(self, name: str, split: str, size: int | None = None) -> Batches:
        """A device keeps the first splits that fit, and lends copies of them."""
        rows = self.shares[name][split]
        if self.device.type == "cpu":
            return self.batches_of(rows, size)
        if (name, split) not in self._uploaded:
            if not 0 < (needed := resident_bytes(self.dataset, rows)) <= self._room:
                return self.batches_of(rows, size)
            self._uploaded[name, split], self._room = self.batches_of(rows), self._room - needed
        kept = self._uploaded[name, split]
        inputs, labels, domains = (each.clone() for each in kept.rows(0, len(kept)))
        size = size or kept.batch_size
        return replace(kept, inputs=inputs, labels=labels, domains=domains, batch_size=size)

    def batches_of(self, rows: Rows, size: int | None = None) -> Batches:
        """Without a size, they are as large as suits a pass that does not train."""
        size = size or max(self.experiment.batch_size, scoring_size(self.dataset))
        channels_last = bool(self.experiment.channels_last)
        return Batches.of(self.dataset, rows, size, self.device, channels_last)

    def lend(
        self, name: str, round: int, stored: Tree, received: Tree, slot: Slot | None = None
    ) -> Client:
        """A workspace with nothing in it but initial weights and what this client has stored."""
        experiment, who = self.experiment, self.profiles[name]
        slot, variant = slot or self.slots[0], self.variant(who)
        if variant not in slot.built:
            loops = Loops(experiment, experiment.strategy.can_replay, self.policy, slot.stream)
            slot.built[variant] = Reusable(self._build(who), loops)
        reusable = slot.built[variant]
        client = Client(
            round,
            who,
            replace(self.batches(name, "train", experiment.batch_size), meter=FlopMeter()),
            reusable.reset(stored.get("modules", {})),
            copied(stored.get("state", {}), self.device),
            copied(stored.get("received", {}) | received, self.device),
            experiment,
            experiment.strategy,
            experiment.seed,
            reusable.loops,
        )
        client.epochs_done.update({key: int(n) for key, n in stored.get("epochs", {}).items()})
        return client

    def discard_modules(self) -> None:
        for slot in self.slots:
            slot.built.clear()

    def _build(self, who: Profile) -> nn.ModuleDict:
        modules = build_modules(self.experiment, self.make, who).to(self.device)
        if self.experiment.channels_last:
            modules.to(memory_format=torch.channels_last)
        return modules


def _pooled(shares: dict[str, data.Share], seed: int) -> data.Share:
    joined = {at: np.concatenate([share[at] for share in shares.values()]) for at in data.SPLITS}
    return {at: stream(seed, "pooled", at).permutation(rows) for at, rows in joined.items()}


def _replay_policy(experiment: Experiment) -> ReplayPolicy:
    strategy, task = experiment.strategy, experiment.task
    loss = task.loss if isinstance(task, Supervised) else ""
    own_model = any(each.name not in MODELS for each in experiment.model.members().values())
    built_in = all(map(is_built_in, (strategy, strategy.adapt, task)))
    trusted = built_in and not own_model and not code.is_reference(loss)
    keeps = trusted and loss != "class-weighted" and has_plain_step(strategy)
    return ReplayPolicy(trusted, keeps, is_built_in(strategy), experiment.graphs)
