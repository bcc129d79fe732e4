"""The fedpeel strategy that hosts one of Flower's."""

import logging
import random
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import strategy as flower
from torch import Tensor

from fedpeel.errors import InputError, RunError
from fedpeel.integrations.hosted import attributes, messages
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.penalties import squared_distance
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.rules import Mean
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tensors, Tree, text_as_tensor, text_of

_PRIVATE = (
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    flower.DifferentialPrivacyServerSideFixedClipping,
)
_alive: dict[str, tuple[Any, ConfigRecord]] = {}
"""The current run's Flower strategy and config, kept here if they cannot be stored."""


class Hosted(Strategy):
    """A strategy that runs one of Flower's.

    The Flower strategy is built again in each round, and given the attributes that it had at the
    end of the previous round.
    """

    config: dict[str, float] = {}  # noqa: RUF012
    """Flower's `train_config`. Clients act on lr, local-epochs and proximal-mu."""
    privacy: bool = False
    """Treat the strategy like Flower's privacy wrappers: unseeded noise, and no layer analysis."""

    refuses = frozenset({"rule"})
    payload = Payload(keys=("norm_bit",))

    def make(self) -> Any:
        """Return a new instance of the Flower strategy."""
        raise NotImplementedError

    def promises_privacy(self) -> bool:
        return self.privacy or any(isinstance(each, _PRIVATE) for each in _nested(self.make()))

    def start(self, server: Server) -> None:
        trial = self.make()
        for each in _nested(trial):
            if isinstance(each, flower.FedXgbBagging | flower.FedXgbCyclic):
                raise InputError(
                    f"{self.name} is for XGBoost's trees, not for neural networks.",
                    code="strategy.flower-unsupported",
                )
            if type(each).start is not flower.Strategy.start:
                server.warn(f"{type(each).__name__}.start is not called: fedpeel runs the rounds.")
        self._configure(server, trial, ConfigRecord({**self.config}), round=1)
        if self.promises_privacy():
            server.warn(
                "The privacy noise covers the shared weights alone. Losses, scores, sample counts "
                "and any layer analysis reach the server without it, and no seed repeats this run."
            )
        self._keep(server, self.make(), ConfigRecord({**self.config}))

    def round(self, server: Server) -> None:
        strategy, config = self._revived(server)
        sent, trees = self._configure(server, strategy, config, server.round)
        chosen = [who for who in server.present if who in sent]
        updates = list(server.ask(self.train, trees.__getitem__, of=chosen))
        counted = max(getattr(each, "num_sampled_clients", 0) for each in _nested(strategy))
        if len(updates) < counted:
            server.warn(
                f"The noise is scaled for {counted} clients and {len(updates)} answered, so the "
                "model stays as it was."
            )
            server.skipped = True
        else:
            self._combine(server, strategy, sent, updates)
        self._keep(server, strategy, config)

    def train(self, client: Client) -> Tree:
        config = {key: float(value) for key, value in client.received["config"].items()}
        client.state["mu"] = config.get("proximal-mu", 0.0)
        epochs = int(config["local-epochs"]) if "local-epochs" in config else None
        client.fit(lr=config.get("lr"), epochs=epochs)
        client.state = {}
        weights = self.weights(client.modules)
        if "clipping_norm" not in config:
            return {"weights": weights}
        came = client.received["weights"]
        moves = {n: weights[n] - came[n] for n in weights if weights[n].is_floating_point()}
        norm = float(torch.stack([move.norm() for move in moves.values()]).norm())
        scale = min(1.0, config["clipping_norm"] / norm) if norm else 1.0
        clipped = came | {name: came[name] + scale * move for name, move in moves.items()}
        return {"weights": clipped, "norm_bit": torch.tensor(scale < 1)}

    def loss(self, step: Step) -> Tensor:
        if mu := float(step.client.state["mu"]):
            came = step.client.received["weights"]
            return step.task_loss + mu / 2 * squared_distance(step.model, came)
        return step.task_loss

    def _configure(
        self, server: Server, strategy: Any, config: ConfigRecord, round: int
    ) -> tuple[dict[Profile, Message], dict[Profile, Tree]]:
        """Call `configure_train`, and return each chosen client's message, and that as a tree."""
        current, clients = self.weights(server.modules), server.present or server.clients
        for each in _nested(strategy):
            if getattr(each, "num_sampled_clients", 0) > len(server.clients):
                raise InputError(
                    f"strategy.num-sampled-clients is more than the {len(server.clients)} clients.",
                    code="strategy.flower-too-few-clients",
                )
        offered = messages.as_record(current)
        by_node = {messages.node_of(who): who for who in clients}
        with _quietly():
            given = strategy.configure_train(
                round, messages.as_record(current), config, messages.Roll(clients)
            )
            sent = {by_node[message.metadata.dst_node_id]: message for message in given}
        if not sent:
            raise InputError(
                f"{self.name} chose no client to train in round {round}.",
                code="strategy.flower-too-few-clients",
            )
        return sent, {who: messages.instructions(sent[who], offered, current) for who in sent}

    def _combine(
        self, server: Server, strategy: Any, sent: dict[Profile, Message], updates: list[Update]
    ) -> None:
        """Call `aggregate_train`, and load the result into the server's model."""
        if self.promises_privacy():
            # With seeded noise, anyone who knows the run's seed could subtract it.
            np.random.seed(None)
            torch.seed()
            random.seed()
        # Flower's wrappers scale their noise for clients of equal weight.
        equal = any(isinstance(at, _PRIVATE) and at.noise_multiplier for at in _nested(strategy))
        with _quietly():
            replies = [messages.reply_to(sent[update.who], update, equal) for update in updates]
            arrays: ArrayRecord | None = strategy.aggregate_train(server.round, replies)[0]
        if arrays is None:
            server.warn(f"{self.name} returned no arrays, so the model stays as it was.")
            server.skipped = True
            return
        new = messages.as_tensors(arrays)
        for name, tensor in new.items():
            if name.endswith("running_var") and (tensor < 0).any():
                raise RunError(
                    f"{self.name} has made {name} negative, which a variance cannot be. To keep "
                    "BatchNorm out of the aggregation, start a new run with strategy.private=norm.",
                    code="strategy.negative-variance",
                )
        self.load(server.modules, self._counters(server, updates) | new)

    def _counters(self, server: Server, updates: list[Update]) -> Tensors:
        """Return the mean of the integer tensors, which the Flower strategy is not given.

        Under differential privacy they are left unchanged, since no noise covers them.
        """
        if self.promises_privacy():
            return {}
        current = self.weights(server.modules)
        names = [name for name, tensor in current.items() if not tensor.is_floating_point()]
        own = [
            Update(
                each.who, None, {"weights": {name: each.payload["weights"][name] for name in names}}
            )
            for each in updates
        ]
        return Mean().combine(server, current, own)

    def _revived(self, server: Server) -> tuple[Any, ConfigRecord]:
        """Return the Flower strategy and its config, as the previous round left them."""
        if "alive" in server.state:
            return _alive[text_of(server.state["alive"])]
        strategy = self.make()
        return strategy, attributes.restore(strategy, server.state["stored"])

    def _keep(self, server: Server, strategy: Any, config: ConfigRecord) -> None:
        """Store the Flower strategy in `server.state`, or keep it in memory if that fails."""
        if "alive" in server.state:
            return
        try:
            server.state["stored"] = attributes.stored(strategy, config, self.make())
        except attributes.UnstorableError as error:
            token = uuid.uuid4().hex
            _alive.clear()
            _alive[token] = strategy, config
            server.state = {"alive": text_as_tensor(token)}
            server.forbid_resuming(f"the strategy's {error}, which cannot be saved")


def _nested(strategy: Any) -> Iterator[Any]:
    """Yield a Flower strategy, and all the strategies that it wraps."""
    yield strategy
    for each in vars(strategy).values():
        if isinstance(each, flower.Strategy):
            yield from _nested(each)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide Flower's log messages below warnings."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
