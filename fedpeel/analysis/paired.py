"""The difference in a score between two models that were scored on the same samples."""

import math
from statistics import NormalDist
from typing import NamedTuple, Self


class Estimate(NamedTuple):
    """The mean of a difference that is taken sample by sample, with its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, total: int, squares: int, samples: int, alpha: float = 0.05) -> Self:
        """Bonett and Price's (2012): Wald's, with one more sample of +1 and one of −1."""
        size = samples + 2
        centre = total / size
        error = math.sqrt(((squares + 2) / size - centre**2) / size)
        reach = NormalDist().inv_cdf(1 - alpha / 2) * error
        return cls(total / samples, centre - reach, centre + reach)


class Discordant(NamedTuple):
    """Only the samples on which the two disagree say anything about which is better."""

    gained: int
    """Samples that the second model gets right and the first does not."""
    lost: int
    samples: int

    @property
    def change(self) -> float:
        return (self.gained - self.lost) / self.samples

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        found = Estimate.of(self.gained - self.lost, self.gained + self.lost, self.samples, alpha)
        return max(-1.0, found.low), min(1.0, found.high)


class Paired(NamedTuple):
    """The same for a score that is a mean of any numbers: sums over the samples' differences."""

    total: float
    squares: float
    samples: int

    @property
    def change(self) -> float:
        return self.total / self.samples

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        """Student's. One sample has none."""
        from scipy.special import stdtrit

        if self.samples < 2:
            return -math.inf, math.inf
        variance = max(0.0, self.squares - self.total * self.change) / (self.samples - 1)
        reach = float(stdtrit(self.samples - 1, 1 - alpha / 2)) * math.sqrt(variance / self.samples)
        return self.change - reach, self.change + reach
