"""Differential privacy: its settings, and noise that nobody can repeat."""

import math
import os
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from fedpeel.secure.primitives import KEY_BYTES, keystream
from fedpeel.settings import Settings


class PrivacySettings(Settings):
    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | None = None
    """The budget of differential privacy for the whole run, from which the noise follows."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """Its δ. Keep it well below one over the number of samples, or of clients."""
    clip: PositiveFloat = 1.0
    """The largest norm of a sample's gradient, or of a client's update."""
    level: Literal["sample", "client"] = "sample"
    """What is protected: each training sample by DP-SGD, or each client by noise at the server."""

    @model_validator(mode="after")
    def _need_a_budget(self) -> Self:
        changed = [key for key, value in self if value != type(self).model_fields[key].default]
        if changed and self.epsilon is None:
            raise ValueError(f"`dp.{changed[0]}` does nothing without a budget: set dp.epsilon.")
        return self

    def protects(self, level: str) -> bool:
        return self.epsilon is not None and self.level == level


class Mechanism(NamedTuple):
    """Steps of the subsampled Gaussian mechanism: what an accountant is charged with."""

    noise: float
    """The standard deviation, in multiples of the clipping norm."""
    rate: float
    """The chance that a step includes any one sample."""
    steps: int


@torch.no_grad()
def add_noise(tensors: Sequence[Tensor], deviation: float) -> None:
    """From ChaCha20 under a new key, since torch's generators have seeds that can be guessed."""
    stream = keystream(os.urandom(KEY_BYTES))
    for tensor in filter(Tensor.numel, tensors):
        words = bytearray(8 * tensor.numel())
        stream.update_into(words, words)
        # Odd multiples of 2⁻⁵³ between −1 and 1, whose tails reach 8 deviations.
        odd = torch.frombuffer(words, dtype=torch.int64).bitwise_right_shift_(10).bitwise_or_(1)
        normal = odd.to(tensor.device).double().mul_(2.0**-53).erfinv_()
        tensor.add_(normal.view(tensor.shape), alpha=deviation * math.sqrt(2))


def clipped(weights: dict[str, Tensor], start: dict[str, Tensor], norm: float) -> dict[str, Tensor]:
    """The floating-point ones, moved at most so far from the start. Counters keep their start."""
    changes = {
        name: each - start[name].to(each.device)
        for name, each in weights.items()
        if each.is_floating_point()
    }
    size = math.hypot(*(float(each.cpu().double().norm()) for each in changes.values()))
    kept = {name: start[name].to(each.device).clone() for name, each in weights.items()}
    for name, change in changes.items():
        kept[name] += change * (norm / max(size, norm))
    return kept
