"""What a worker keeps between messages: the data, and one set of modules for each variant."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedpeel import data
from fedpeel.analysis.metrics import Subspaces
from fedpeel.data.source import Rows
from fedpeel.errors import InputError, located
from fedpeel.experiment import Experiment
from fedpeel.models import Models
from fedpeel.randomness import seeded, stream
from fedpeel.runs.folder import RunFolder
from fedpeel.training.batches import Batches, scoring_size
from fedpeel.training.client import Client, Profile
from fedpeel.training.flops import FlopMeter
from fedpeel.trees import Tree, moved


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
        self._built: dict[Hashable, _Reusable] = {}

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
        return self.batches_of(self.shares[name][split], size)

    def batches_of(self, rows: Rows, size: int | None = None) -> Batches:
        """Without a size, they are as large as suits a pass that does not train."""
        size = size or max(self.experiment.batch_size, scoring_size(self.dataset))
        channels_last = bool(self.experiment.channels_last)
        return Batches.of(self.dataset, rows, size, self.device, channels_last)

    def lend(self, name: str, round: int, stored: Tree, received: Tree) -> Client:
        """A workspace with nothing in it but initial weights and what this client has stored."""
        experiment, who = self.experiment, self.profiles[name]
        variant = self.variant(who)
        if variant not in self._built:
            modules = build_modules(experiment, self.make, who).to(self.device)
            if experiment.channels_last:
                modules.to(memory_format=torch.channels_last)
            self._built[variant] = _Reusable(modules)
        client = Client(
            round,
            who,
            replace(self.batches(name, "train", experiment.batch_size), meter=FlopMeter()),
            self._built[variant].reset(stored.get("modules", {})),
            moved(stored.get("state", {}), self.device),
            moved(stored.get("received", {}) | received, self.device),
            experiment,
            experiment.strategy,
            experiment.seed,
        )
        client.epochs_done.update({key: int(n) for key, n in stored.get("epochs", {}).items()})
        return client

    def discard_modules(self) -> None:
        self._built.clear()


def _pooled(shares: dict[str, data.Share], seed: int) -> data.Share:
    joined = {at: np.concatenate([share[at] for share in shares.values()]) for at in data.SPLITS}
    return {at: stream(seed, "pooled", at).permutation(rows) for at, rows in joined.items()}


class _Reusable:
    """Building a model takes longer than training a small client, so one serves them all."""

    def __init__(self, modules: nn.ModuleDict) -> None:
        self.modules = modules
        self._initial = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}
        self._trainable = {name: p.requires_grad for name, p in modules.named_parameters()}

    @torch.no_grad()
    def reset(self, stored: Tree) -> nn.ModuleDict:
        own = {
            f"{module}.{name}": stored[module][name] for module in stored for name in stored[module]
        }
        for name, tensor in self._tensors().items():
            tensor.copy_(own.get(name, self._initial[name]))
        for name, parameter in self.modules.named_parameters():
            parameter.requires_grad_(self._trainable[name]).grad = None
        return self.modules.train()

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict([*self.modules.named_parameters(), *self.modules.named_buffers()])
