"""Harrell's concordance index and its interval, from sums that add up over sites.

Two samples form a pair if one had an event, and the other lasted longer or was censored at that
time. The pair is concordant if the first has the higher risk. Equal risks count half.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpeel.trees import Tensors

_HALVES = np.array([[1, 0], [0.5, 0.5], [0, 1]])
"""How much a concordant, a tied and a discordant pair count as right and as wrong."""


def pairs_of(risks: NDArray[Any], times: NDArray[Any], events: NDArray[Any]) -> NDArray[np.int64]:
    """Return the number of concordant, tied and discordant pairs that each sample is in."""
    events = events > 0
    ranks = _ranks(risks)
    ends = _ranks(2 * _ranks(times) + ~events)  # at one time, events come before censoring
    as_first = _earlier(ends.max(initial=0) - ends, ranks, np.ones_like(events))
    as_second = _earlier(ends, ranks, events)[:, ::-1]
    return np.where(events[:, None], as_first, 0) + as_second


def statistics(pairs: NDArray[np.int64], events: NDArray[Any]) -> Tensors:
    """Return one site's sums, from what `pairs_of` gave for its samples."""
    judged = pairs @ _HALVES
    centred = judged - judged.mean(0)
    return {
        "pairs": torch.from_numpy(pairs.sum(0) // 2),
        "events": torch.tensor(np.count_nonzero(events)),
        "pair scatter": torch.from_numpy(centred.T @ centred),
    }


def index(total: Tensors) -> float | None:
    """Return the share of pairs that are concordant, or None if there is no pair."""
    right, wrong = total["pairs"].numpy() @ _HALVES
    return float(right / (right + wrong)) if right + wrong else None


def variance(total: Tensors) -> float:
    """Return the variance of an index that has pairs, with each site's size taken as fixed.

    The index is a ratio of two U-statistics. By the delta method, its variance is the sum of the
    squares of `influences`, each less its site's mean.
    """
    right, wrong = total["pairs"].numpy() @ _HALVES
    slopes = np.array([wrong, -right]) / (right + wrong) ** 2
    return max(0.0, float(slopes @ total["pair scatter"].numpy() @ slopes))


def interval(total: Tensors) -> tuple[float, float] | None:
    """Return the index's 95% interval, or None if there is no pair.

    It is Wilson's interval for a share with the same variance, so it stays within 0 and 1. The
    variance rests mostly on the events, so their number is the degrees of freedom of Student's t.
    """
    from scipy.special import stdtrit

    if (share := index(total)) is None:
        return None
    spread, events = variance(total), max(1, int(total["events"]))
    # An index of 0 or 1 shows no variance, and then each event counts as one trial.
    trials = share * (1 - share) / spread if 0 < share < 1 and spread else events
    pull = float(stdtrit(events, 0.975)) ** 2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))


def influences(pairs: NDArray[np.int64]) -> tuple[float, NDArray[np.float64]]:
    """Return one site's index, and by how much each sample moves it. Without pairs it is ½."""
    judged = pairs @ _HALVES
    right, wrong = judged.sum(0) / 2
    if not right + wrong:
        return 0.5, np.zeros(len(pairs))
    return right / (right + wrong), judged @ np.array([wrong, -right]) / (right + wrong) ** 2


def _ranks(values: NDArray[Any]) -> NDArray[np.int64]:
    return np.unique(values, return_inverse=True)[1]


def _earlier(
    ends: NDArray[np.int64], ranks: NDArray[np.int64], counted: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return how many `counted` samples end before each, with a lower, equal and higher rank.

    Two ends are compared at the highest bit in which they differ, so each bit takes one sort and
    no table of all pairs is made.
    """
    found, size = np.zeros((len(ends), 3), np.int64), len(ends)
    order = ends.argsort()  # searches are several times as fast among neighbours
    ends, ranks, counted = ends[order], ranks[order], counted[order]
    for bit in range(int(ends.max(initial=0)).bit_length()):
        is_late = (ends >> bit) & 1 == 1
        blocks = (ends >> (bit + 1)) * size
        early = np.sort((blocks + ranks)[counted & ~is_late])
        start, own = blocks[is_late], (blocks + ranks)[is_late]
        edges = early.searchsorted(np.stack([start, own, own + 1, start + size]))
        found[is_late] += np.diff(edges, axis=0).T
    return found[order.argsort()]
