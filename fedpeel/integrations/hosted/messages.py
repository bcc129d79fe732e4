"""Converts between a Flower strategy's messages and fedpeel's trees and updates."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from fedpeel.errors import InputError
from fedpeel.strategies.server import Update
from fedpeel.text import listed
from fedpeel.training.client import Profile
from fedpeel.trees import Tensors, Tree

UNDERSTOOD = ("lr", "local-epochs", "proximal-mu", "clipping_norm")
"""The config keys that clients act on."""
_FIRST_NODE = 10  # above the node ids that Flower reserves
_PATIENCE_SECONDS = 2.5


def node_of(who: Profile) -> int:
    return _FIRST_NODE + who.index


class Roll:
    """A stand-in for Flower's Grid, which lists the round's clients.

    No further clients can connect, so a strategy that keeps polling for more is refused.
    """

    def __init__(self, clients: Sequence[Profile]) -> None:
        self._nodes = sorted(map(node_of, clients))
        self._asked: list[float] = []

    def get_node_ids(self) -> list[int]:
        self._asked.append(time.monotonic())
        pauses = [later - earlier for earlier, later in pairwise(self._asked[-4:])]
        if len(pauses) == 3 and min(pauses) > _PATIENCE_SECONDS / 3:
            raise InputError(
                f"The strategy waits for more nodes than the round's {len(self._nodes)}. Lower its "
                "min-available-nodes and min-train-nodes, or raise clients or fraction.",
                code="strategy.flower-too-few-clients",
            )
        return list(self._nodes)

    def __getattr__(self, name: str) -> Any:
        raise InputError(
            f"The strategy uses `grid.{name}`, but here it can only list the nodes and return "
            "messages. For more exchanges in a round, subclass fedpeel.Strategy.",
            code="strategy.flower-unsupported",
        )


def as_record(tensors: Tensors) -> ArrayRecord:
    """Return the floating-point tensors as a record, sorted by name.

    Integer tensors are left out, because Flower would turn those counters into floats.
    """
    wanted = sorted(name for name in tensors if tensors[name].is_floating_point())
    # NumPy has no bfloat16, and sums of float16 overflow.
    wide = (tensors[at].to(torch.promote_types(tensors[at].dtype, torch.float32)) for at in wanted)
    arrays = (Array(each.contiguous().numpy()) for each in wide)
    return ArrayRecord(dict(zip(wanted, arrays, strict=True)))


def as_tensors(record: ArrayRecord) -> Tensors:
    return {name: torch.from_numpy(array.numpy().copy()) for name, array in record.items()}


def instructions(message: Message, offered: ArrayRecord, current: Tensors) -> Tree:
    """Return what a message tells its client, beyond the weights that it is sent anyway.

    A message is refused if it holds anything that the client would ignore.
    """
    content = message.content
    config = {key: each[key] for each in content.config_records.values() for key in each}
    config.pop("server-round", None)
    unknown = [key for key in config if key not in UNDERSTOOD] + [*content.metric_records]
    unknown += [*content.array_records][1:]
    if message.metadata.message_type != "train":
        unknown.append(f"a message of type {message.metadata.message_type}")
    if unknown:
        raise InputError(
            f"The strategy sends {listed(unknown)}, which its clients would ignore. They act on "
            f"one set of arrays and on {listed(UNDERSTOOD)}. For a client of your own, subclass "
            "fedpeel.Strategy.",
            code="strategy.flower-unsupported",
        )
    tree: Tree = {"config": {key: torch.tensor(config[key], dtype=torch.float64) for key in config}}
    arrays = next(iter(content.array_records.values()), ArrayRecord())
    if list(arrays) != list(offered):
        raise InputError(
            "The strategy sends arrays that are not the model's. For a message of your own, "
            "subclass fedpeel.Strategy.",
            code="strategy.flower-unsupported",
        )
    if any(arrays[name].data != offered[name].data for name in arrays):
        tree["weights"] = current | as_tensors(arrays)
    return tree


def reply_to(message: Message, update: Update, equal: bool) -> Message:
    """Return a client's update as a Flower strategy expects it. All weigh 1 if `equal` is set."""
    metrics = MetricRecord(
        {"num-examples": 1 if equal else update.who.samples, "train_loss": update.task_loss or 0.0}
    )
    if "norm_bit" in update.payload:
        metrics["norm_bit"] = int(update.payload["norm_bit"])
    content = RecordDict({"arrays": as_record(update.payload["weights"]), "metrics": metrics})
    return Message(content, reply_to=message)
