"""Ridge regression from sums, on numbers or on one-hot classes. The intercept is not penalised."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.exact.design import Design
from fedpeel.trees import Tensors

MOST_FEATURES = 4096
_ROWS_AT_ONCE = 4096
_ROUNDING, _PENALTIES = 1e-13, 65
_DRAWS, _SCALES = 4096, torch.logspace(0, 2.5, 101, dtype=torch.float64)


def targets_of(design: Design, outputs: int) -> Tensor:
    """Return what least squares predicts: the numbers themselves, or one-hot classes."""
    labels = design.labels
    return labels if labels.is_floating_point() else functional.one_hot(labels, outputs).double()


def zeros(features: int, outputs: int) -> Tensors:
    """Return the sums of no samples."""
    size = features + 1
    shapes = {"gram": (size, size), "moments": (size, outputs), "squares": (outputs,)}
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def sums_of(design: Design, outputs: int) -> Tensors:
    """Return XᵀX as `gram`, XᵀY as `moments`, and each target's sum of `squares`."""
    sums = zeros(design.features.shape[1], outputs)
    for first in range(0, len(design), _ROWS_AT_ONCE):
        part = design[first : first + _ROWS_AT_ONCE]
        matrix, targets = part.matrix, targets_of(part, outputs)
        sums["gram"] += matrix.T @ matrix
        sums["moments"] += matrix.T @ targets
        sums["squares"] += targets.square().sum(0)
    return sums


class Fit(NamedTuple):
    head: Tensor
    """A row for each output, with the intercept last. It has been multiplied by `scale`."""
    penalty: float
    scale: float


class Ridges:
    """The fits to one set of sums at every penalty, from one eigendecomposition."""

    def __init__(self, sums: Tensors) -> None:
        gram, moments = sums["gram"], sums["moments"]
        self._count = gram[-1, -1]
        self._means, self._target_means = gram[-1, :-1] / self._count, moments[-1] / self._count
        scatter = gram[:-1, :-1] - self._count * self._means.outer(self._means)
        values, vectors = torch.linalg.eigh(scatter)
        sizes = gram.diagonal()[:-1] @ vectors.square() + values.max() / 10
        kept = values > _ROUNDING * sizes + 1e-8  # the rest is rounding, of collinear features
        self._values, self._vectors = values[kept], vectors[:, kept]
        self._cross = self._vectors.T @ (moments[:-1] - self._means.outer(moments[-1]))
        self._spread = (sums["squares"] - self._count * self._target_means.square()).sum()

    def fit(self, penalty: float | None, as_logits: bool) -> Fit:
        """Return the fit at this penalty, or else at the best."""
        penalty = self.best_penalty() if penalty is None else penalty
        scale = self.logit_scale(penalty) if as_logits else 1.0
        return Fit(scale * self.coefficients(penalty), penalty, scale)

    def coefficients(self, penalty: float) -> Tensor:
        """Return a row for each output, with the intercept last."""
        weights = self._vectors @ (self._cross / (self._values + penalty)[:, None])
        return torch.cat([weights, (self._target_means - self._means @ weights)[None]]).T

    def best_penalty(self) -> float:
        """Return the penalty that generalised cross-validation chooses (Golub et al., 1979)."""
        if not len(self._values):
            return 1.0
        least, most = float(self._values[0].log10()) - 2, float(self._values[-1].log10()) + 2
        penalties = torch.logspace(least, most, _PENALTIES, dtype=torch.float64)
        shrunk = self._values + penalties[:, None]
        explained = (self._cross.square().sum(1) * (shrunk + penalties[:, None]) / shrunk**2).sum(1)
        # Where a fit leaves few degrees of freedom, the plain criterion can favour interpolation.
        free = self._count - 1.1 * (1 + (self._values / shrunk).sum(1))
        errors = torch.where(free > 0, (self._spread - explained) / free.square(), torch.inf)
        return float(penalties[errors.argmin() if errors.isfinite().any() else -1])

    def logit_scale(self, penalty: float) -> float:
        """Return the factor that makes logits of a classifier's outputs, which lie near 0 and 1.

        It has the least cross-entropy if each class's left-out outputs are Gaussian. Their means
        and their common covariance follow from the sums.
        """
        shares = self._target_means
        present = shares > 0.5 / self._count
        shrunk = (self._values + penalty)[:, None]
        weights = self._cross / shrunk
        centred = self._cross.T @ weights / (self._count * shares.clamp(min=1e-300))[:, None]
        centred[~present] = 0
        total = weights.T @ (self._values[:, None] * weights) / self._count
        values, vectors = torch.linalg.eigh(total - centred.T @ (shares[:, None] * centred))
        leverage = ((1 + (self._values / shrunk[:, 0]).sum()) / self._count).clamp(max=0.99)
        draws = torch.Generator().manual_seed(0)
        places = (torch.arange(_DRAWS) + 0.5) / _DRAWS
        labels = torch.searchsorted(shares.clamp(min=0).cumsum(0), places).clamp(
            max=len(shares) - 1
        )
        noise = torch.randn(_DRAWS, len(shares), generator=draws, dtype=torch.float64)
        outputs = (centred + shares)[labels] + noise * values.clamp(min=0).sqrt() @ vectors.T
        left_out = (outputs - leverage * functional.one_hot(labels, len(shares))) / (1 - leverage)
        losses = [functional.cross_entropy(scale * left_out, labels) for scale in _SCALES]
        return float(_SCALES[torch.stack(losses).argmin()])
