"""`init=DIR`: starting from another run's models."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from fedpeel.errors import InputError
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import as_bad_input
from fedpeel.server.plan import Plan
from fedpeel.strategies.rules.mean import RunningMean
from fedpeel.strategies.server import Server
from fedpeel.training.client import Profile
from fedpeel.trees import Tensors


class WarmStart:
    """A client of the same name starts from its own old model.

    The server and any new client start from the old shared tensors, completed by the mean of what
    the old clients kept private. A method's other state is not carried over.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._old = RunFolder(Path(str(plan.experiment.init)))
        with as_bad_input("init: "):
            manifest = self._old.manifest()
            if manifest is None:
                raise InputError(f"init: {self._old.path} is not a run folder with a checkpoint.")
            self._manifest = manifest
            shared = self._old.server.load(manifest.kept().weights)
            means: dict[tuple[str, torch.Size], RunningMean] = defaultdict(RunningMean)
            for model in map(self._own_model, manifest.problem.clients):
                for name in model.keys() - shared.keys():
                    means[name, model[name].shape].add({name: model[name]})
        self._common = {key: each.mean[key[0]] for key, each in means.items()}
        self._common |= {(name, tensor.shape): tensor for name, tensor in shared.items()}
        self._variants = {
            (who.model, plan.experiment.strategy.variant(who)): who for who in plan.profiles
        }
        for who in self._variants.values():
            self._check_fit(who)

    def load(self, server: Server) -> None:
        strategy = self._plan.experiment.strategy
        strategy.load(server.modules, self._fitting(strategy.weights(server.modules), {}))

    def first_states(self, server: Server, folder: RunFolder) -> dict[str, str]:
        """The name of each client's first state: the part of its model that it is not sent."""
        experiment, states = self._plan.experiment, {}
        resident = {
            variant: experiment.strategy.resident(
                experiment.build_modules(self._plan.make, who)
            ).get("model", {})
            for variant, who in self._variants.items()
        }
        for who in server.clients:
            wanted = resident[who.model, experiment.strategy.variant(who)]
            own = self._fitting(wanted, self._own_model(who.name))
            states[who.name] = folder.clients.save({"modules": {"model": own}} if own else {})
        return states

    def _check_fit(self, who: Profile) -> None:
        """The old models must supply the plain network, or else the strategy's form of it."""
        plan = self._plan
        plain = replace(plan.make, equip=None)(who.model).state_dict()
        fitting = self._fitting(plain, {})
        if missing := [name for name in plain if name not in fitting]:
            built = plan.experiment.build_modules(plan.make, who)["model"].state_dict()
            if len(self._fitting(built, {})) < len(built):
                raise InputError(
                    f"init: the models in {self._old.path} have no {missing[0]} of shape "
                    f"{tuple(plain[missing[0]].shape)}. "
                    "Use that run's model, data.size and classes."
                )

    def _fitting(self, wanted: Tensors, own: Tensors) -> Tensors:
        """For each wanted name and shape, a client's own tensor or else the common one."""
        found = self._common | {(name, tensor.shape): tensor for name, tensor in own.items()}
        keys = ((name, tensor.shape) for name, tensor in wanted.items())
        return {key[0]: found[key] for key in keys if key in found}

    def _own_model(self, client: str) -> Tensors:
        """A finished run's export, or else what the client keeps of its model."""
        store, manifest = self._old.clients, self._manifest
        if manifest.at_sites and client != manifest.site:
            return {}
        if client in manifest.exports:
            return store.load_parts(manifest.exports[client])
        kept: Tensors = (
            store.load(manifest.kept().clients.get(client, "")).get("modules", {}).get("model", {})
        )
        return kept
