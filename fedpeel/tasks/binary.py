"""What only two classes have: scores at a threshold, the ROC curve and calibration."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpeel.tasks import intervals
from fedpeel.tasks.intervals import Array, Interval
from fedpeel.tasks.scores import BIN_CHANCES, BIN_EDGES, BIN_LOG_ODDS

DECISIONS = "decisions"
"""The name of the statistic that `decisions` gives."""
_MOST_POINTS, _MOST_GROUPS, _FEWEST_IN_A_GROUP = 200, 10, 25


class Risk(NamedTuple):
    """A group of samples with similar predicted probabilities of the event."""

    predicted: float
    events: float
    samples: float


def decisions(output: Tensor, labels: Tensor, event: int, threshold: float) -> Tensor:
    """Return the 2 × 2 counts of true × predicted class, with the event from `threshold` on."""
    is_positive = output.cpu().double().softmax(1)[:, event] >= threshold
    predicted = torch.where(is_positive, event, 1 - event)
    return (2 * labels.cpu().long() + predicted).bincount(minlength=4).view(2, 2)


def shares(counts: Tensor, event: int) -> dict[str, tuple[float, float]]:
    """Return each score at the threshold as its numerator and denominator."""
    (tn, fp), (fn, tp) = (counts if event else counts.flip(0, 1)).tolist()
    return {
        "sensitivity": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "ppv": (tp, tp + fp),
        "npv": (tn, tn + fn),
    }


def roc(histogram: Array) -> Iterator[tuple[float, float, float]]:
    """Yield the threshold, sensitivity and specificity of the event's histogram, highest first."""
    if not histogram.sum(1).all():
        return
    filled = np.flatnonzero(histogram.any(0))[::-1]
    false, true = histogram[:, filled].cumsum(1) / histogram.sum(1, keepdims=True)
    kept = np.arange(len(filled))
    if len(filled) > _MOST_POINTS:  # evenly along the curve
        kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _MOST_POINTS)))
    yield 1.0, 0.0, 1.0
    for at in kept:
        yield float(BIN_EDGES[filled[at]]), float(true[at]), float(1 - false[at])


def risks(histogram: Array) -> Iterator[Risk]:
    """Yield up to ten groups of about equal size, by rising probability of the event."""
    sizes = histogram.sum(0)
    if not sizes.any():
        return
    count = int(np.clip(sizes.sum() // _FEWEST_IN_A_GROUP, 2, _MOST_GROUPS))
    groups = ((sizes.cumsum() - sizes / 2) / sizes.sum() * count).astype(int)
    for group in np.unique(groups[sizes > 0]):
        own = groups == group
        predicted = float(np.average(BIN_CHANCES[own], weights=sizes[own]))
        yield Risk(predicted, float(histogram[1, own].sum()), float(sizes[own].sum()))


def calibration(histogram: Array) -> dict[str, tuple[float, Interval]]:
    """Return the calibration intercept and slope with Wald's intervals, where they exist.

    The slope is that of a logistic regression of the outcome on the predicted log-odds. The
    intercept is fitted with the slope held at 1 (Van Calster et al., 2016).
    """
    if not histogram.sum(1).all():
        return {}
    filled = histogram.any(0)
    counts, log_odds = histogram[:, filled].astype(np.float64), BIN_LOG_ODDS[filled]
    ones = np.ones_like(log_odds)
    fits = {"calibration-intercept": _last_coefficient(ones[:, None], log_odds, counts)}
    others, own = (log_odds[each > 0] for each in counts)
    if own.min() < others.max() and others.min() < own.max():  # or else the slope is infinite
        inputs = np.column_stack([ones, log_odds])
        fits["calibration-slope"] = _last_coefficient(inputs, np.zeros_like(ones), counts)
    return {name: fit for name, fit in fits.items() if fit}


def _last_coefficient(inputs: Array, offset: Array, counts: Array) -> tuple[float, Interval] | None:
    """Return a logistic regression's last coefficient and its interval, or None without a fit."""
    from scipy.special import expit

    def loss(weights: Array) -> float:
        logits = inputs @ weights + offset
        return float(counts[0] @ np.logaddexp(0, logits) + counts[1] @ np.logaddexp(0, -logits))

    sizes, weights = counts.sum(0), np.zeros(inputs.shape[1])
    for _ in range(100):
        chances = expit(inputs @ weights + offset)
        information = inputs.T * (sizes * chances * (1 - chances)) @ inputs
        if np.linalg.det(information) < 1e-100:
            return None
        covariance = np.linalg.inv(information)
        step = covariance @ inputs.T @ (counts[1] - sizes * chances)
        if np.abs(step).max() < 1e-6:
            value, reach = float(weights[-1]), intervals.Z * float(np.sqrt(covariance[-1, -1]))
            return value, (value - reach, value + reach)
        while loss(weights + step) > loss(weights) + 1e-9:
            step /= 2
        weights = weights + step
    return None
