"""Secure aggregation as a stage of the pipeline."""

from collections.abc import Iterable

import torch

from fedpeel.cipher import KEY_BYTES
from fedpeel.trees import Tree
from fedpeel.updates.pipeline import Receiver, Sender, Stage
from fedpeel.updates.secure import protocol
from fedpeel.updates.update import Update, sum_dtypes


class Mask(Stage):
    """Keeps the update at the client, and sends public keys in its place.

    The masked update follows in later exchanges, from which the server learns only the sum.
    """

    def send(self, update: Tree, sender: Sender) -> Tree:
        answer, sender.secrets = protocol.advertise(sender.terms(update))
        sender.dtypes = sum_dtypes(update)
        if "weight" in update:  # the server needs it in order to weigh the clients
            answer["weight"] = update["weight"]
        return answer

    def receive(self, payload: Tree, sent: Tree, left_out: list[str]) -> Tree:
        require_bytes(payload, "keys", 2 * KEY_BYTES)
        return payload

    def combine(self, updates: Iterable[Update], receiver: Receiver) -> Iterable[Update]:
        return [receiver.secure_sum(list(updates))]

    def hides_updates(self) -> bool:
        return True


def require_bytes(answer: Tree, key: str, *shape: int) -> None:
    """Raise ValueError unless the answer has bytes of this shape under `key`."""
    found = answer.get(key)
    if not isinstance(found, torch.Tensor) or (found.dtype, found.shape) != (torch.uint8, shape):
        raise ValueError(f"its {key} are malformed")
