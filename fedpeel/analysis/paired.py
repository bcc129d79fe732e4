"""The difference in a score between two models that were scored on the same samples."""

import math
from statistics import NormalDist
from typing import NamedTuple, Self

from torch import Tensor


class Estimate(NamedTuple):
    """The mean of a difference that is taken sample by sample, with its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(
        cls,
        total: int,
        squares: int,
        samples: int,
        alpha: float = 0.05,
        excess: float = 0.0,
        repeats: int = 0,
    ) -> Self:
        """Estimate the mean of integer differences from their sum and their sum of squares.

        The interval is Bonett and Price's (2012): Wald's, after adding a sample of +1 and of −1.
        Where samples come in groups, it is a group of each that is added.
        """
        group = samples / (samples - repeats)
        size = samples + 2 * group
        centre = total / size
        error = math.sqrt(((squares + max(0, excess) + 2 * group**2) / size - centre**2) / size)
        reach = NormalDist().inv_cdf(1 - alpha / 2) * error
        return cls(total / samples, centre - reach, centre + reach)


def grouping(values: Tensor, groups: Tensor) -> tuple[Tensor, int]:
    """Return what groups of samples, such as patients, add to the variance of sums over samples.

    `values` is variants × samples. The first result is variants × variants: the cluster-robust
    covariance of the sums (Liang and Zeger, 1986), less that for independent samples. The second
    is the number of samples less the number of groups. Both add up over clients.
    """
    distinct, places = groups.unique(return_inverse=True)
    centred = values.double() - values.double().mean(1, keepdim=True)
    sums = centred.new_zeros(len(values), len(distinct)).index_add_(1, places, centred)
    return sums @ sums.T - centred @ centred.T, len(groups) - len(distinct)


class Discordant(NamedTuple):
    """The samples that only one of two classifiers gets right. Only these show which is better."""

    gained: int
    """Samples that the second model gets right and the first does not."""
    lost: int
    samples: int
    excess: float = 0.0
    """With `repeats`, what `grouping` gives for the differences. Rounded counts add to it."""
    repeats: int = 0

    @property
    def change(self) -> float:
        return (self.gained - self.lost) / self.samples

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        total, squares = self.gained - self.lost, self.gained + self.lost
        found = Estimate.of(total, squares, self.samples, alpha, self.excess, self.repeats)
        return max(-1.0, found.low), min(1.0, found.high)


class Paired(NamedTuple):
    """The sum and the sum of squares of two models' per-sample differences in a numeric score."""

    total: float
    squares: float
    samples: int
    excess: float = 0.0
    """With `repeats`, what `grouping` gives for the differences."""
    repeats: int = 0

    @property
    def change(self) -> float:
        return self.total / self.samples

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        """Return Student's interval of the mean difference. With one group it is infinite."""
        from scipy.special import stdtrit

        groups = self.samples - self.repeats
        if groups < 2:
            return -math.inf, math.inf
        spread = max(0.0, self.squares - self.total * self.change) + max(0.0, self.excess)
        variance = spread / (groups - 1) * (groups / self.samples)
        reach = float(stdtrit(groups - 1, 1 - alpha / 2)) * math.sqrt(variance / self.samples)
        return self.change - reach, self.change + reach
