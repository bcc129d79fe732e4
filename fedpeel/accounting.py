"""The ε of Gaussian mechanisms, by Rényi differential privacy (Mironov, 2017)."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from fedpeel.errors import InputError

_HIGHER_ORDERS = (*range(3, 13), 14, 17, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512)
_LOWER_ORDERS = (1.75, 1.5, 1.25, 1.1)
_ORDERS = (*reversed(_LOWER_ORDERS), 2, *_HIGHER_ORDERS)
_COUNTS_SHARE, _SCORE_SHARE = 0.02, 0.1
"""The shares of a deployed run's Rényi divergence that a site's counts and its score take."""

Curve = list[float]
"""A Rényi divergence at each order. Run folders store it, so the orders are fixed."""


class Mechanism(NamedTuple):
    """Steps of the subsampled Gaussian mechanism: what an accountant is charged with."""

    noise: float
    """The standard deviation, in multiples of the clipping norm."""
    rate: float
    """The chance that a step includes any one sample."""
    steps: int


@lru_cache(4096)
def epsilon_of(history: tuple[Mechanism, ...], delta: float) -> float:
    """Return the ε of these steps, by Rényi differential privacy.

    Every order gives a valid bound, so the search stops at the first local minimum.
    """
    if not history:
        return 0.0
    best = _bound(history, 2, delta)
    for orders in (_HIGHER_ORDERS, _LOWER_ORDERS):
        first = best
        for order in orders:
            if (bound := _bound(history, order, delta)) >= best:
                break
            best = bound
        if best < first:
            break
    return max(0.0, best)


@lru_cache(4096)
def least_noise(
    history: tuple[Mechanism, ...], rate: float, steps: int, budget: float, delta: float
) -> float:
    """Return the smallest noise multiplier that keeps ε within `budget` after `steps` more."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = epsilon_of((*history, Mechanism(math.exp(log_noise), rate, steps)), delta)
        return math.log(max(spent, 1e-9) / budget)

    low, high = 0.0, 0.0
    while excess(low) < 0:
        low, high = low - 1, low
    while excess(high) > 0:
        low, high = high, high + 1
        if high > 25:
            raise InputError(
                f"No noise keeps within dp.epsilon={budget:g}: raise it, or dp.delta.",
                code="privacy.budget-too-small",
            )
    return math.exp(brentq(excess, low, high, xtol=1e-6) + 2e-6)


def counts_mechanism(budget: float) -> Mechanism:
    """Return the noise on a site's counts of samples, in a run with this ε."""
    return _taking(_COUNTS_SHARE, budget)


def score_mechanism(budget: float) -> Mechanism:
    """Return the noise on a site's count of right answers, in a run with this ε."""
    return _taking(_SCORE_SHARE, budget)


def worst_curve(histories: Iterable[Sequence[tuple[float, float, int]]]) -> Curve:
    """Return the largest divergence of these histories, at each order."""
    distinct = {(), *map(tuple, histories)}
    return [
        max(sum(n * _divergence(noise, rate, order) for noise, rate, n in own) for own in distinct)
        for order in _ORDERS
    ]


def composed(curves: Iterable[Curve]) -> Curve:
    """Return the curve of several releases together. An empty curve stands for no release."""
    return list(map(math.fsum, zip(*filter(None, curves), strict=True)))


def epsilon_at(curve: Curve, delta: float) -> float:
    pairs = zip(curve, _ORDERS, strict=True)
    return max(0.0, min(_converted(total, order, delta) for total, order in pairs))


def _taking(share: float, budget: float) -> Mechanism:
    noise = least_noise((), 1.0, 1, budget, 1e-5) / math.sqrt(share)
    return Mechanism(float(f"{noise:.3g}"), 1.0, 1)  # so that every machine finds the same


def _bound(history: tuple[Mechanism, ...], order: float, delta: float) -> float:
    total = sum(steps * _divergence(noise, rate, order) for noise, rate, steps in history)
    return _converted(total, order, delta)


def _converted(total: float, order: float, delta: float) -> float:
    from opacus.accountants.analysis import rdp

    # Opacus warns if the best order is the first or the last that it is given.
    orders, totals = [1.01, order, 1e9], [math.inf, total, math.inf]
    return float(rdp.get_privacy_spent(orders=orders, rdp=totals, delta=delta)[0])


@lru_cache(2**16)
def _divergence(noise: float, rate: float, order: float) -> float:
    from opacus.accountants.analysis import rdp

    return float(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=[order])[0])
