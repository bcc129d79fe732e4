"""95% intervals of scores, from the same sums as the scores. Counts need not be whole numbers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fedpeel.tasks import scores
from fedpeel.trees import Tensors

Interval = tuple[float, float]
Array = NDArray[Any]
Z = 1.959963984540054
"""The normal distribution's 97.5% point."""
MOMENTS = "moments"
"""The name of the statistic that `moments` gives."""
STEPS = "steps of rounding"
"""The name of the sum of the steps to which sites have rounded their histograms."""
_BIAS = 0.2
"""A score's bias from rounding, in standard deviations of one sample, if a site has one step of
samples in each class. It was chosen for the coverage in simulations."""


def wilson(share: ArrayLike, count: ArrayLike) -> tuple[Array, Array]:
    """Return Wilson's (1927) interval for each share of a count."""
    p, weight = np.asarray(share, np.float64), Z**2 / np.asarray(count, np.float64)
    centre, reach = p + weight / 2, np.sqrt(weight * p * (1 - p) + weight**2 / 4)
    low, high = (centre - reach) / (1 + weight), (centre + reach) / (1 + weight)
    return np.clip(low, 0, p), np.clip(high, p, 1)


def of_count(right: float, count: float) -> Interval:
    """Return Wilson's interval of `right` among `count`."""
    low, high = wilson(right / count, count)
    return float(low), float(high)


def of_share(share: float, variance: float, count: float) -> Interval:
    """Return Wilson's interval for the count that would give a share this variance.

    That is Korn and Graubard's effective size. Without any variance, `count` takes its place.
    """
    if variance > 1e-15 and 0 < share < 1:
        count = share * (1 - share) / variance * (Z / student(count)) ** 2
    return of_count(share * count, count)


def student(count: float) -> float:
    """Return the 97.5% point of Student's distribution for a mean of `count` samples."""
    from scipy.special import stdtrit

    return float(stdtrit(max(count - 1, 1), 0.975))


def log_factor(relative_variance: ArrayLike, count: float) -> Array:
    """Return the factor from a positive mean to its upper end, by the delta method on its log."""
    reach = student(count) * np.sqrt(np.maximum(relative_variance, 0) / max(count - 1, 1))
    return np.asarray(np.exp(np.minimum(reach, 50)))


def of_mean(values: Array, ends: tuple[Array, Array], correlation: float = 0.0) -> Interval:
    """Return the interval of the mean of scores from their own (MOVER: Zou and Donner, 2008)."""

    def reach(gaps: Array) -> float:
        squares = correlation * gaps.sum() ** 2 + (1 - correlation) * np.square(gaps).sum()
        return float(np.sqrt(squares) / len(gaps))

    mean = float(values.mean())
    return mean - reach(values - ends[0]), mean + reach(ends[1] - values)


def moments(values: Tensor) -> Tensor:
    """Return the sums of products of 1 and the values, which are samples × outputs × quantities."""
    padded = torch.nn.functional.pad(values.double(), (1, 0), value=1.0)
    return torch.einsum("soi,soj->oij", padded, padded)


def means_and_covariances(total: Tensors) -> tuple[Array, Array] | None:
    """Return each output's means and covariance matrix, or None if no `moments` were sent."""
    if MOMENTS not in total or not total[MOMENTS].any():
        return None
    sums = total[MOMENTS].numpy()
    products = sums / sums[:, :1, :1]
    means = products[:, 0, 1:]
    return means, products[:, 1:, 1:] - means[:, :, None] * means[:, None, :]


def variance_along(gradients: Array, covariances: Array) -> Array:
    """Return the delta method's variance for one sample, for each output."""
    return np.asarray(np.einsum("oi,oij,oj->o", gradients, covariances, gradients).clip(0))


def allowing_for_rounding(total: Tensors) -> Tensors:
    """Return the sums of as many samples as have the same mean squared error without rounding.

    Rounding joins neighbouring scores of a class. That bias does not average out over sites.
    """
    if not total.get(STEPS):
        return total
    sizes = total["histogram"][:, 1].sum(1)
    coarseness = float((total[STEPS] / sizes[sizes > 0]).mean().nan_to_num(1))
    share = 1 / (1 + float(total["samples"]) * (_BIAS * min(coarseness, 2)) ** 2)
    return {name: values.double() * share for name, values in total.items()}


def delong(histogram: Array) -> tuple[Array, Array, Array]:
    """Return each class's AUROC, and its variance from the own samples and from the others.

    The two add up to the variance of DeLong, DeLong and Clarke-Pearson (1988).
    """
    others, own = histogram.astype(np.float64).transpose(1, 0, 2)
    sizes, rest = own.sum(1), others.sum(1)
    beaten = (others.cumsum(1) - others / 2) / rest[:, None]
    beating = 1 - (own.cumsum(1) - own / 2) / sizes[:, None]
    areas = (own * beaten).sum(1) / sizes

    def variance(counts: Array, places: Array, size: Array) -> Array:
        squares = (counts * np.square(places - areas[:, None])).sum(1)
        # One sample shows no spread, so it gets the largest that a placement can have.
        spread = np.where(size > 1, squares / np.maximum(size - 1, 1), areas * (1 - areas))
        return np.asarray(spread / size)

    return areas, variance(own, beaten, sizes), variance(others, beating, rest)


def of_classes(total: Tensors) -> dict[str, Interval]:
    """Return the intervals of the scores of `scores.class_metrics`."""
    right, sizes, _ = scores.class_counts(total)
    accuracy, total = of_count(right.sum(), sizes.sum()), allowing_for_rounding(total)
    right, sizes, _ = scores.class_counts(total)
    recalls = right[sizes > 0] / sizes[sizes > 0]
    found = {
        "accuracy": accuracy,
        "balanced-accuracy": of_mean(recalls, wilson(recalls, sizes[sizes > 0])),
        "macro-f1": _macro_f1(total),
    }
    ranked, for_auprc = map(scores.with_both_kinds, scores.ranked_classes(total))
    if len(ranked):
        # A sample counts for its own class and against the others. Adding the two parts' errors
        # allows for any correlation between them, and is DeLong's error for two classes.
        areas, own, others = delong(ranked)
        error = (np.sqrt(own.sum()) + np.sqrt(others.sum())) / len(areas)
        fewest = ranked.sum(2).min() if len(sizes) == 2 else ranked[:, 1].sum()
        found["auroc"] = of_share(float(areas.mean()), error**2, fewest)
    if len(for_auprc):
        found["auprc"] = of_precisions(for_auprc, correlation=1 / len(for_auprc))
    if scores.BRIER in total and total["histogram"][:, 1].any():
        found["brier"] = _brier(total)
    return found


def of_precisions(histogram: Array, correlation: float) -> Interval:
    """Return the interval of the mean average precision. Each is a share of its own samples."""
    values, sizes = scores.average_precisions(histogram).clip(0, 1), histogram[:, 1].sum(1)
    low, high = of_mean(values, wilson(values, sizes), correlation)
    # Each sample counts in its own precision. That bias does not average out over classes.
    bias = np.mean((1 - values) / (sizes + 1)) * (1 - 1 / len(values))
    return max(0.0, low - float(bias)), high


def _macro_f1(total: Tensors) -> Interval:
    """Return the interval by the delta method on the cells of the confusion matrix."""
    right, sizes, predicted = scores.class_counts(total)
    (true, answer), counts = scores.nonzero_cells(total["confusion"])
    either = sizes + predicted
    weights = np.divide(1, either * (either > 0).sum(), np.zeros(len(either)), where=either > 0)
    parts = 2 * right * weights
    slopes = np.divide(parts, either, np.zeros(len(either)), where=either > 0)
    gradient = np.where(true == answer, 2 * weights[true], 0) - slopes[true] - slopes[answer]
    return of_share(min(1, parts.sum()), (counts * gradient**2).sum(), counts.sum())


def _brier(total: Tensors) -> Interval:
    """Return the interval, with the relative spread of the true class's squared error."""
    own, errors = total["histogram"][:, 1].sum(0).numpy(), (1 - scores.BIN_CHANCES) ** 2
    mean, square = (np.average(errors**power, weights=own) for power in (1, 2))
    count, most = float(total["samples"]), 1 if len(total["histogram"]) == 2 else 2
    share = min(1.0, float(total[scores.BRIER]) / count / most)
    relative = square / mean**2 - 1 if mean else 0
    low, high = of_share(share, share**2 * relative / max(count - 1, 1), count)
    return most * low, most * high
