"""Compressing the change of a client's weights, with error feedback (Karimireddy et al., 2019).

Only matrices and filters are compressed. Vectors are small, and they include BatchNorm's
statistics, where an error that is fed back from an earlier round could make a variance negative.
"""

from dataclasses import dataclass

import torch

from fedpeel.errors import InputError, located
from fedpeel.randomness import seeded
from fedpeel.trees import Tensors, Tree, copied, moved, same_shapes
from fedpeel.updates.codecs import Codec
from fedpeel.updates.pipeline import Sender, Stage

CODED = "coded"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Compress(Stage):
    """Sends the codec's form of the change. What that loses is added to the next change."""

    codec: Codec

    def send(self, update: Tree, sender: Sender) -> Tree:
        owed = sender.saved.get("codec", {})
        with seeded(*sender.seed, "encode"):
            update, owed = compressed(self.codec, update, sender.client.received, owed)
        if owed:
            sender.saved["codec"] = owed
        return update

    def receive(self, payload: Tree, sent: Tree, left_out: list[str]) -> Tree:
        return restored(self.codec, payload, sent, left_out)


def compressed(codec: Codec, update: Tree, received: Tree, owed: Tensors) -> tuple[Tree, Tensors]:
    """Return the compressed update, and the error that is to be added to the next one."""
    weights = update.get("weights", {})
    base = {
        name: tensor.cpu()
        for name, tensor in sorted(received.get("weights", {}).items())
        if name in weights and _is_coded(tensor, weights[name])
    }
    if not base:
        return update, owed
    change = {name: weights[name].cpu() - base[name] + owed.get(name, 0) for name in base}
    try:
        coded = copied(codec.encode({name: each.clone() for name, each in change.items()}))
        arrives = _decoded(codec, copied(coded), base)
    except Exception as error:
        raise InputError(
            f"compression={codec.name} failed: {located(error)}", code="code.failed"
        ) from None
    rest = {name: tensor for name, tensor in weights.items() if name not in base}
    owed = {name: change[name] - arrives[name] for name in base}
    return update | {"weights": rest, CODED: coded}, owed


def restored(codec: Codec, payload: Tree, sent: Tree, left_out: list[str]) -> Tree:
    """Return the decompressed update. It lacks the frozen weights that were `left_out`."""
    if CODED not in payload:
        return payload
    base = {
        name: tensor.cpu()
        for name, tensor in sorted(sent["weights"].items())
        if name not in payload["weights"] and name not in left_out and _is_coded(tensor, tensor)
    }
    change = _decoded(codec, moved(payload[CODED], _CPU), base)
    weights = payload["weights"] | {name: base[name] + change[name] for name in base}
    others = {key: part for key, part in payload.items() if key != CODED}
    return others | {"weights": dict(sorted(weights.items()))}


def _is_coded(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.is_floating_point() and old.ndim > 1 and old.shape == new.shape


def _decoded(codec: Codec, coded: Tree, base: Tensors) -> Tensors:
    change = codec.decode(coded, {name: torch.zeros_like(each) for name, each in base.items()})
    same_shapes(base, change)
    return {name: change[name].to(base[name].dtype) for name in base}
