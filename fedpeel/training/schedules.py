"""How the learning rate changes over rounds."""

import math
from typing import Annotated, Self

from pydantic import Field, PositiveInt

from fedpeel.config import Catalogue, Component


class Schedule(Component):
    """The same learning rate in every round."""

    def factor(self, round: int) -> float:
        """What `lr` is multiplied by. Rounds count from 1."""
        return 1.0

    def fitted_to(self, rounds: int) -> Self:
        """Fix whatever depends on the run's length, so that extending the run cannot reshape it."""
        return self


class Cosine(Schedule):
    """Half a cosine from `lr` down to a floor, where it stays."""

    rounds: PositiveInt | None = None
    """The round that reaches the floor. Default: `rounds` as the run starts."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.01
    """As a share of `lr`."""

    def factor(self, round: int) -> float:
        progress = min(1, (round - 1) / max(1, (self.rounds or 1) - 1))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def fitted_to(self, rounds: int) -> Self:
        return self.model_copy(update={"rounds": self.rounds or rounds})


class Decay(Schedule):
    """Multiply by `gamma` every so many rounds."""

    gamma: Annotated[float, Field(gt=0, le=1)] = 0.99
    every: PositiveInt = 1

    def factor(self, round: int) -> float:
        return self.gamma ** ((round - 1) // self.every)


SCHEDULES: Catalogue[Schedule] = Catalogue(
    "schedule", Schedule, {"constant": Schedule, "cosine": Cosine, "decay": Decay}
)
