"""The difference in accuracy between two models that were scored on the same samples."""

import math
from statistics import NormalDist
from typing import NamedTuple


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
        """Bonett and Price's (2012): Wald's, with one more sample in each discordant cell."""
        size = self.samples + 2
        centre = (self.gained - self.lost) / size
        error = math.sqrt(((self.gained + self.lost + 2) / size - centre**2) / size)
        reach = NormalDist().inv_cdf(1 - alpha / 2) * error
        return max(-1.0, centre - reach), min(1.0, centre + reach)
