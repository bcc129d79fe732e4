"""How the learning rate changes over rounds."""

import math
from typing import Annotated, Self

from pydantic import Field, PositiveInt

from fedpeel.config import Catalogue, Component


class Schedule(Component):
    """A learning-rate schedule. This base class, `constant`, keeps `lr` in every round.

    Subclass it and override `factor` for a schedule of your own. Each typed field becomes a key,
    such as `schedule.length` below.

    Example:
        >>> class WarmUp(fedpeel.Schedule):
        ...     length: int = 5
        ...
        ...     def factor(self, round):
        ...         return min(1, round / self.length)
        >>> fedpeel.run(schedule=WarmUp(length=3))
    """

    def factor(self, round: int) -> float:
        """Return the number that `lr` is multiplied by in a round.

        Args:
            round: The number of the round, counted from 1.
        """
        return 1.0

    def fitted_to(self, rounds: int) -> Self:
        """Return the schedule with every setting that depends on the run's length filled in.

        The run stores the result, so extending the run later cannot change the schedule's shape.

        Args:
            rounds: The number of rounds that the run starts with.
        """
        return self


class Cosine(Schedule):
    """Lowers the learning rate along half a cosine, from `lr` to a floor where it stays."""

    rounds: PositiveInt | None = None
    """The round that reaches the floor. Default: the `rounds` that the run starts with."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The final learning rate, as a share of `lr`."""

    def factor(self, round: int) -> float:
        progress = min(1, (round - 1) / max(1, (self.rounds or 1) - 1))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def fitted_to(self, rounds: int) -> Self:
        return self.model_copy(update={"rounds": self.rounds or rounds})


class Decay(Schedule):
    """Multiplies the learning rate by `gamma` at regular intervals."""

    gamma: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The factor that each interval applies."""
    every: PositiveInt = 1
    """The length of an interval, in rounds."""

    def factor(self, round: int) -> float:
        return self.gamma ** ((round - 1) // self.every)


SCHEDULES: Catalogue[Schedule] = Catalogue(
    "schedule", Schedule, {"constant": Schedule, "cosine": Cosine, "decay": Decay}
)
