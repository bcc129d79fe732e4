"""One request on a worker: its slot, its limits, and the states that it reads and leaves."""

import copy
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Generic, Self, TypeVar

import torch

from fedpeel.cipher import KEY_BYTES
from fedpeel.client.runtime import runtime_for
from fedpeel.client.slots import Reusable
from fedpeel.client.states import states_for
from fedpeel.errors import InputError
from fedpeel.randomness import seeded
from fedpeel.strategies.base import implied, shared_frozen
from fedpeel.threads import pinned_threads
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client
from fedpeel.training.determinism import deterministic_kernels, tf32
from fedpeel.training.dp_sgd import Patients
from fedpeel.transport.messages import INHERITS, Message, ModelRequest, TrainRequest
from fedpeel.transport.timeout import within
from fedpeel.trees import Tensors, Tree, copied

_OWN_PARTS = "modules", "state", "received", "epochs", INHERITS
"""The keys of a stored state. Any other is the name of a stage of the update pipeline."""
Q_co = TypeVar("Q_co", bound=ModelRequest, covariant=True)


class ClientCall(Generic[Q_co]):
    """The work on one request. It may pause while a GPU trains, so that other calls can begin."""

    def __init__(self, message: Message[Q_co]) -> None:
        self.message, self.request = message, message.header
        self.runtime = runtime_for(self.request.setup, message.node_config)
        self.runtime.fast_path.follow(self.request.path)
        self.states = states_for(self.runtime.folder, message)
        self.slot = self.runtime.slots.claim()
        self.stage_states: Tree = {}
        """What the stages of the update pipeline have saved, once `client` has been called."""
        self.on_stream = not self.runtime.fast_path.has_failed
        self.secret = os.urandom(KEY_BYTES)
        """The key from which DP-SGD's batches and noise follow."""
        self._spent, self._resumed = 0.0, 0.0

    def again(self) -> Self:
        """Return a call that repeats this one without a stream, for a comparison.

        Under DP-SGD it has the same batches and noise. Only one of the two results is ever sent.
        """
        twin = copy.copy(self)
        twin.on_stream, twin._spent = False, 0.0
        return twin

    @property
    def seconds(self) -> float:
        """The time that the call has taken so far, without its pauses."""
        return self._spent + time.perf_counter() - self._resumed

    @contextmanager
    def running(self, trains: bool = False, pauses: bool = False) -> Iterator[None]:
        """Run the block within the request's limits, and on its stream.

        `trains` is for the strategy's hooks. Unless the block `pauses`, what it has made can be
        used anywhere afterwards.
        """
        runtime, experiment = self.runtime, self.runtime.experiment
        self._resumed = time.perf_counter()
        try:
            with ExitStack() as stack:
                stack.enter_context(pinned_threads(experiment.threads or 1))
                stack.enter_context(within(experiment.timeout, self._spent))
                if runtime.device.type != "cpu":
                    stack.enter_context(tf32(trains and experiment.precision == "tf32"))
                    if experiment.deterministic:
                        strict = trains and runtime.fast_path.strict
                        stack.enter_context(deterministic_kernels(strict, runtime.note))
                if self.on_stream:
                    stack.enter_context(self.slot.active())
                yield
        except BaseException:
            pauses = False
            self.slot.built.clear()  # a hook that was cut short may have changed more than tensors
            raise
        finally:
            self._spent = self.seconds
            if not pauses:
                self.slot.join()

    def client(self) -> Client:
        """Return the client in the state that the request names, with what was sent merged in.

        Unless the request is to train, its model is then the post model.
        """
        request, runtime = self.request, self.runtime
        strategy, trains = runtime.experiment.strategy, isinstance(request, TrainRequest)
        stored = self.states.get(request.state)
        self.stage_states = {key: stored[key] for key in stored if key not in _OWN_PARTS}
        sent = self.message.payload
        client = runtime.restore(request.client, request.round, stored, sent, self.slot)
        client._class_shares, client._min_count = request.class_shares, runtime.min_count
        rows = runtime.shares[request.client]["train"]
        client._groups = lambda: torch.from_numpy(runtime.dataset.groups[rows])
        client._units = partial(runtime.units_of, rows)
        if self.reusable.skipper and self._trains_on_plain_samples():
            client.data = self.with_frozen_outputs("train", client.data)
        if request.left_out:
            frozen = shared_frozen(strategy, client.modules)
            client.received["weights"] |= copied({name: frozen[name] for name in request.left_out})
        if isinstance(request, TrainRequest) and request.continues:
            return client
        if not client.who.samples:  # an external test scores the global model as it is
            strategy.load(client.modules, client.received["weights"])
            return client
        key = runtime.experiment.seed, client.round, client.who.name, "receive"
        with nullcontext() if runtime.capabilities.only_loads else seeded(*key):
            strategy.receive(client)
            if self.reusable.skipper:
                self.reusable.skipper.accept_weights()
            if client.round > 1:  # before that, nothing has been aggregated
                strategy.adapt.apply(client)
            if not trains:
                strategy.personalise(client)
                strategy.adapt.personalise(client)
        return client

    @property
    def reusable(self) -> Reusable:
        """The client's modules and their graphs, once `client` has been called."""
        return self.slot.built[self.runtime.variant(self.runtime.profiles[self.request.client])]

    def with_frozen_outputs(self, split: str, data: Batches) -> Batches:
        """Return the split's samples with the outputs of the model's frozen first layers."""
        runtime, name, skipper = self.runtime, self.request.client, self.reusable.skipper
        if skipper is None:
            return data
        model, columns = self.reusable.modules["model"], None
        training = model.training
        model.eval()
        if skipper.is_as_found():
            plain = partial(runtime.batches, name, split)
            with tf32(False):
                columns = runtime.frozen_outputs.columns(name, split, skipper.prefix, model, plain)
        model.train(training)
        if columns is None:
            return data
        runtime.fast_path.add_to_report(reuses_frozen=True)
        return data.with_outputs(skipper.prefix, columns)

    def _trains_on_plain_samples(self) -> bool:
        """Return whether this request may pass the training samples, unchanged, to the model."""
        experiment = self.runtime.experiment
        trains = isinstance(self.request, TrainRequest) or self.runtime.capabilities.personalises
        return trains and experiment.task.needs_labels and not experiment.augment

    def run_hook(self: "ClientCall[TrainRequest]") -> tuple[Client, Tree]:
        """Run the requested hook. Return the client as the hook leaves it, and the answer."""
        client, experiment, hook = self.client(), self.runtime.experiment, self.request.hook
        if self.request.groups:
            rows = self.runtime.shares[client.who.name]["train"]
            client._patients = Patients(self.runtime.dataset.groups[rows], self.request.groups)
        self.runtime.pipeline.prepare(client, hook, self.request.mechanism, self.secret)
        with seeded(experiment.seed, client.round, client.who.name, "hook", hook):
            payload = getattr(experiment.strategy, hook)(client)
        if not isinstance(payload, dict):
            raise TypeError(f"`{hook}` must return a dict of tensors")
        if hook == "train":
            experiment.strategy.adapt.after_training(client)
        return client, payload

    def lasting_state(self, client: Client) -> Tree:
        """Return what the client's next round needs: `state`, and the tensors that stay home."""
        modules = self.runtime.experiment.strategy.resident(client.modules)
        parts = {"modules": modules, "state": client.state}
        return {key: tree for key, tree in parts.items() if tree}

    def whole_state(self, client: Client) -> Tree:
        """Return all that the next exchange of this round needs in order to go on from here."""
        strategy = self.runtime.experiment.strategy
        modules = {name: module.state_dict() for name, module in client.modules.items()}
        for name in shared_frozen(strategy, client.modules):
            del modules[str(strategy.shared)][name]
        return {
            "modules": modules,
            "state": client.state,
            "received": client.received,
            "epochs": {name: torch.tensor(count) for name, count in client.epochs_done.items()},
        }

    def shared_as_sent(self, client: Client) -> Tensors:
        """Return the shared tensors as the server has them, with those that it did not send."""
        came: Tensors = self.message.payload.get("weights", {})
        return implied(self.runtime.experiment.strategy, client.modules) | came

    def check_frozen(self) -> None:
        if name := self.reusable.changed_frozen():
            raise InputError(
                f"{name} is frozen, but training has changed it. Frozen weights never travel. Make "
                "it a buffer, or leave it trainable and hold it with client.fit(only=...).",
                code="strategy.changed-frozen",
            )
