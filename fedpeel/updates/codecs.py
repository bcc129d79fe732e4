"""The smaller forms in which the change of a client's weights can travel."""

import zlib
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedpeel.config import Catalogue, Component
from fedpeel.trees import Tensors, Tree


class Codec(Component):
    """A form in which the change of a client's weight matrices travels. This one is the identity.

    Example:
        >>> class Half(fedpeel.Codec):
        ...     def encode(self, change):
        ...         return {name: tensor.half() for name, tensor in change.items()}
        >>> fedpeel.run(compression=Half)
    """

    def encode(self, change: Tensors) -> Tree:
        """Return what a client sends in place of its change.

        What `decode` does not restore is added to the client's next change.

        Args:
            change: The difference from the received weights, by state-dict name.
        """
        return change

    def decode(self, encoded: Tree, like: Tensors) -> Tensors:
        """Return the change that was encoded. Raising an error rejects the client's reply.

        Args:
            encoded: What `encode` returned.
            like: Zeros with the names and shapes that the result must have.
        """
        return encoded


class Int8(Codec):
    """A byte for each entry, and a scale for each row."""

    def encode(self, change: Tensors) -> Tree:
        return {name: _quantised(tensor.flatten(1)) for name, tensor in change.items()}

    def decode(self, encoded: Tree, like: Tensors) -> Tensors:
        return {name: _restored(encoded[name]).view(like[name].shape) for name in like}


class TopK(Codec):
    """The entries that changed most in the whole model, a byte each, and a bitmap of them."""

    keep: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of entries that is sent."""

    def encode(self, change: Tensors) -> Tree:
        sizes = np.concatenate([tensor.abs().flatten().numpy() for tensor in change.values()])
        dropped = len(sizes) - max(1, round(self.keep * len(sizes)))
        least = float(np.partition(sizes, dropped)[dropped])
        chosen = {name: (each.abs() >= least) & (each != 0) for name, each in change.items()}
        bitmap = np.packbits(np.concatenate([each.flatten().numpy() for each in chosen.values()]))
        # Scattered bits have no repeats to find, so Huffman codes alone are as small and faster.
        packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        packed = bytearray(packer.compress(bitmap.tobytes()) + packer.flush())
        return {
            "bitmap": torch.frombuffer(packed, dtype=torch.uint8),
            "entries": {name: _quantised(change[name][at]) for name, at in chosen.items()},
        }

    def decode(self, encoded: Tree, like: Tensors) -> Tensors:
        sizes = [tensor.numel() for tensor in like.values()]
        bitmap = zlib.decompressobj().decompress(encoded["bitmap"].numpy(), sum(sizes) // 8 + 1)
        bits = np.unpackbits(np.frombuffer(bitmap, np.uint8))[: sum(sizes)].view(bool)
        change = {name: torch.zeros(tensor.shape) for name, tensor in like.items()}
        for name, chosen in zip(like, torch.from_numpy(bits).split(sizes), strict=True):
            change[name].view(-1)[chosen] = _restored(encoded["entries"][name])
        return change


def _quantised(rows: Tensor) -> Tensors:
    scales = rows.abs().amax(-1, keepdim=True) / 127 if rows.numel() else rows
    steps = (rows / scales.clamp(min=torch.finfo(rows.dtype).tiny)).round_()
    return {"steps": steps.to(torch.int8), "scales": scales.float()}


def _restored(rows: Tensors) -> Tensor:
    return rows["steps"] * rows["scales"]


CODECS: Catalogue[Codec] = Catalogue(
    "compression", Codec, {"none": Codec, "int8": Int8, "top-k": TopK}
)
