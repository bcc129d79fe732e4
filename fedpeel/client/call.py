"""One request on a worker: its slot, its limits, and the states that it reads and leaves."""

import copy
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Self

import torch

from fedpeel.client.runtime import runtime_for
from fedpeel.client.slots import Reusable
from fedpeel.errors import InputError, RefusedError
from fedpeel.randomness import seeded
from fedpeel.runs.store import Store
from fedpeel.strategies.base import implied, shared_frozen
from fedpeel.strategies.traits import only_loads, personalises
from fedpeel.threads import pinned_threads
from fedpeel.training.batches import Batches
from fedpeel.training.client import Client
from fedpeel.training.determinism import deterministic_kernels, tf32
from fedpeel.transport.messages import Message, Request
from fedpeel.transport.timeout import within
from fedpeel.trees import Tensors, Tree, copied
from fedpeel.updates.secure.primitives import KEY_BYTES


class ClientCall:
    """It may pause while a GPU trains, so that others can begin."""

    def __init__(self, message: Message[Request]) -> None:
        self.message, self.request = message, message.header
        self.runtime = runtime_for(self.request.setup, message.node_config)
        self.runtime.fast_path.follow(self.request.path)
        self.slot = self.runtime.slots.claim()
        self.states: Tree = {}
        """For the reply."""
        self.codec_state: Tree = {}
        self.on_stream = not self.runtime.fast_path.has_failed
        self._secret = os.urandom(KEY_BYTES) if self.request.mechanism else b""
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
        """So far, without the pauses."""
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
        """In the state that the request names, with what was sent merged in.

        Unless the request asks a hook, its model is then the post model.
        """
        request = self.request
        folder = self.runtime.folder
        strategy = self.runtime.experiment.strategy
        stored = self.load("state", folder.scratch if request.continues else folder.clients)
        sent, self.codec_state = self.message.payload, stored.get("codec", {})
        client = self.runtime.restore(request.client, request.round, stored, sent, self.slot)
        client._class_shares = request.class_shares
        if self.reusable.skipper and self._trains_on_plain_samples():
            client.data = self.with_frozen_outputs("train", client.data)
        if request.left_out:
            frozen = shared_frozen(strategy, client.modules)
            client.received["weights"] |= copied({name: frozen[name] for name in request.left_out})
        if not request.continues:
            key = self.runtime.experiment.seed, client.round, client.who.name, "receive"
            with nullcontext() if only_loads(strategy) else seeded(*key):
                strategy.receive(client)
                if self.reusable.skipper:
                    self.reusable.skipper.accept_weights()
                if client.round > 1:  # before that, nothing has been aggregated
                    strategy.adapt.apply(client)
                if not request.hook:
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
        trains = bool(self.request.hook) or personalises(experiment.strategy)
        return trains and experiment.task.needs_labels and not experiment.augment

    def run_hook(self) -> tuple[Client, Tree]:
        """The client as the strategy's hook leaves it, and the hook's answer."""
        client, experiment, hook = self.client(), self.runtime.experiment, self.request.hook
        if experiment.dp.protects("sample"):
            if hook != "train" or self.request.mechanism is None:
                raise RefusedError("Under DP-SGD it trains only with the noise that it is told.")
            client._mechanism, client._secret = self.request.mechanism, self._secret
        with seeded(experiment.seed, client.round, client.who.name, "hook", hook):
            payload = getattr(experiment.strategy, hook)(client)
        if not isinstance(payload, dict):
            raise TypeError(f"`{hook}` must return a dict of tensors")
        if hook == "train":
            experiment.strategy.adapt.after_training(client)
        return client, payload

    def lasting_state(self, client: Client) -> Tree:
        """For its next round: `state`, and every tensor that does not travel."""
        modules = self.runtime.experiment.strategy.resident(client.modules)
        parts = {"modules": modules, "state": client.state, "codec": self.codec_state}
        return {key: tree for key, tree in parts.items() if tree}

    def whole_state(self, client: Client) -> Tree:
        """All that the next exchange of this round needs in order to go on from here."""
        strategy = self.runtime.experiment.strategy
        modules = {name: module.state_dict() for name, module in client.modules.items()}
        for name in shared_frozen(strategy, client.modules):
            del modules[str(strategy.shared)][name]
        return {
            "modules": modules,
            "state": client.state,
            "codec": self.codec_state,
            "received": client.received,
            "epochs": {name: torch.tensor(count) for name, count in client.epochs_done.items()},
        }

    def shared_as_sent(self, client: Client) -> Tensors:
        """With those that needed no sending."""
        came: Tensors = self.message.payload.get("weights", {})
        return implied(self.runtime.experiment.strategy, client.modules) | came

    def check_frozen(self) -> None:
        if name := self.reusable.changed_frozen():
            raise InputError(
                f"{name} is frozen, but training has changed it. Frozen weights never travel. Make "
                "it a buffer, or leave it trainable and hold it with client.fit(only=...)."
            )

    def load(self, role: str, store: Store) -> Tree:
        """The request's `state`, `pre_state` or `secrets`, which is not to be changed."""
        return self.message.states.get(role) or store.load(getattr(self.request, role))

    def save(self, role: str, store: Store, tree: Tree) -> str:
        """The name for the reply. Inline it has none yet: the server takes the tree itself."""
        if not self.request.setup.inline:
            return store.save(tree)
        self.states[role] = copied(tree)
        return ""
