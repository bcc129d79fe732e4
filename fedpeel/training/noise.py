"""Differential privacy: its settings, and noise that nobody can repeat."""

import math
import os
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from fedpeel.cipher import KEY_BYTES, keystream
from fedpeel.config import Settings
from fedpeel.training import chacha

_HOST_WORDS = 2**16  # which stay in the processor's cache
_DEVICE_WORDS = 2**24  # enough to hide the launch of 500 kernels


class PrivacySettings(Settings):
    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | None = None
    """The budget of differential privacy for the whole run, from which the noise follows."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """Its δ at most. A run lowers it to 0.1 / n or less, for n samples, patients or clients."""
    clip: PositiveFloat = 1.0
    """The largest norm of a sample's gradient, or of a client's update."""
    level: Literal["sample", "client"] = "sample"
    """What is protected: each training sample by DP-SGD, or each client by noise at the server."""
    one_by_one: bool | None = None
    """Pass one sample at a time, which suits any model. Default: only where a batch cannot be."""

    @model_validator(mode="after")
    def _need_a_budget(self) -> Self:
        changed = [key for key, value in self if value != type(self).model_fields[key].default]
        if changed and self.epsilon is None:
            raise ValueError(f"`dp.{changed[0]}` does nothing without a budget: set dp.epsilon.")
        return self

    def protects(self, level: str) -> bool:
        return self.epsilon is not None and self.level == level


class GaussianNoise:
    """Normal values from ChaCha20, since torch's generators have seeds that can be guessed.

    A GPU computes the keystream itself, for many steps at once, so no noise is uploaded.
    """

    def __init__(self, key: bytes, device: torch.device, total: int) -> None:
        """Begin a stream of noise, from which `total` values are going to be taken."""
        self._key, self._device, self._total = key, device, total
        self._stream, self._made = keystream(key), 0
        self._words = torch.zeros(0, dtype=torch.int64, device=device)

    def fill(self, flat: Tensor, deviation: float) -> None:
        """Overwrite a float64 vector with the next values."""
        while len(flat):
            if not len(self._words):
                self._words = self._next_words(len(flat))
            count = min(len(flat), len(self._words))
            # Odd multiples of 2⁻⁵³ between −1 and 1, whose tails reach 8 deviations.
            odd = self._words[:count].bitwise_right_shift_(10).bitwise_or_(1)
            flat[:count].copy_(odd).mul_(2.0**-53).erfinv_().mul_(deviation * math.sqrt(2))
            flat, self._words = flat[count:], self._words[count:]

    def _next_words(self, wanted: int) -> Tensor:
        if self._device.type == "cpu":
            words = bytearray(8 * min(wanted, _HOST_WORDS))
            self._stream.update_into(words, words)
            return torch.frombuffer(words, dtype=torch.int64)
        blocks = math.ceil(min(_DEVICE_WORDS, max(wanted, self._total - 8 * self._made)) / 8)
        self._made += blocks
        return chacha.keystream_on(self._device, self._key, self._made - blocks, blocks)


@torch.no_grad()
def add_noise(tensors: Sequence[Tensor], deviation: float) -> None:
    """Add Gaussian noise from a new key."""
    key, total = os.urandom(KEY_BYTES), sum(map(Tensor.numel, tensors))
    noise = GaussianNoise(key, tensors[0].device if tensors else torch.device("cpu"), total)
    for tensor in tensors:
        normal = tensor.new_empty(tensor.shape, dtype=torch.float64)
        noise.fill(normal.view(-1), deviation)
        tensor.add_(normal)
