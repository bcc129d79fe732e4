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
        """Estimate the mean of integer differences from their sum and their sum of squares.

        The interval is Bonett and Price's (2012): Wald's, after adding a sample of +1 and of −1.
        """
        size = samples + 2
        centre = total / size
        error = math.sqrt(((squares + 2) / size - centre**2) / size)
        reach = NormalDist().inv_cdf(1 - alpha / 2) * error
        return cls(total / samples, centre - reach, centre + reach)


class Discordant(NamedTuple):
    """The samples that only one of two classifiers gets right. Only these show which is better."""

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
    """The sum and the sum of squares of two models' per-sample differences in a numeric score."""

    total: float
    squares: float
    samples: int

    @property
    def change(self) -> float:
        return self.total / self.samples

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        """Return Student's interval of the mean difference. With one sample it is infinite."""
        from scipy.special import stdtrit

        if self.samples < 2:
            return -math.inf, math.inf
        variance = max(0.0, self.squares - self.total * self.change) / (self.samples - 1)
        reach = float(stdtrit(self.samples - 1, 1 - alpha / 2)) * math.sqrt(variance / self.samples)
        return self.change - reach, self.change + reach
