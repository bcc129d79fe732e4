"""`init=DIR`: starting from another run's models."""

from collections.abc import Iterator
from pathlib import Path

from fedpeel.errors import InputError
from fedpeel.federation.plan import Plan
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import DamageError
from fedpeel.strategies.rules.mean import RunningMean
from fedpeel.strategies.server import Server
from fedpeel.trees import Tensors


class Inheritance:
    """A client of the same name starts from its own old model.

    The server and any new client start from the old shared tensors, completed by the mean of what
    the old clients kept private. A method's other state is not carried over.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._old = RunFolder(Path(str(plan.experiment.init)))
        try:
            manifest = self._old.manifest()
            if manifest is None:
                raise InputError(f"init: {self._old.path} is not a run folder with a checkpoint.")
            self._manifest = manifest
            shared = self._old.server.load(manifest.kept().weights)
            average = RunningMean()
            for _, model in self._personal_models():
                average.add({name: model[name] for name in model if name not in shared})
        except DamageError as error:
            raise InputError(f"init: {error}") from None
        self._common: Tensors = average.mean | shared
        for name, tensor in plan.make().state_dict().items():
            if name not in self._common or self._common[name].shape != tensor.shape:
                raise InputError(
                    f"init: the models in {self._old.path} have no {name} of shape "
                    f"{tuple(tensor.shape)}. Use that run's model, data.size and classes."
                )

    def pass_on(self, server: Server, folder: RunFolder) -> dict[str, str]:
        """Load the server's shared module, and return the name of each client's first state."""
        strategy = self._plan.experiment.strategy
        travelling = strategy.weights(server.modules).keys() & self._common.keys()
        strategy.load(server.modules, {name: self._common[name] for name in travelling})

        def state(model: Tensors) -> str:
            replaced = travelling if strategy.shared == "model" else set()
            own = {name: tensor for name, tensor in model.items() if name not in replaced}
            return folder.clients.save({"modules": {"model": own}} if own else {})

        states = dict.fromkeys((who.name for who in server.clients), state(self._common))
        for name, model in self._personal_models():
            if name in states:
                states[name] = state(self._common | model)
        return states

    def _personal_models(self) -> Iterator[tuple[str, Tensors]]:
        """A finished run's exports, or else what each client keeps of its model."""
        store = self._old.clients
        for name, parts in self._manifest.exports.items():
            yield name, {key: value for part in parts for key, value in store.load(part).items()}
        for name, state in self._manifest.kept().clients.items():
            if name not in self._manifest.exports:
                yield name, store.load(state).get("modules", {}).get("model", {})
