"""The likelihoods that Newton's method maximises, each with its gradient and its Hessian.

The coefficients are blocks × values, and no two blocks interact. Several targets or labels have a
block each. Within a block, each `width` values are one linear predictor, with its intercept last.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.exact.design import Design
from fedpeel.tasks.survival import partial_likelihood
from fedpeel.trees import Tensors

Derivatives = tuple[Tensor, Tensor]
"""Each sample's part of the gradient, as samples × blocks × values, and the blocks' Hessians."""


@dataclass(frozen=True)
class Likelihood:
    """The base class, for a model with one predictor and one block for each output."""

    outputs: int
    width: int
    """The number of features, plus one for the intercept."""

    effect: ClassVar[str]
    """What the exponential of a coefficient is called, or "" if it is not a ratio."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.width

    @property
    def slopes(self) -> Tensor:
        """Whether each of a block's values is a feature's, and so is penalised."""
        return torch.arange(self.shape[1]) % self.width < self.width - 1

    def head(self, coefficients: Tensor) -> Tensor:
        """Return the coefficients as a row for each output."""
        return coefficients

    def loss(self, outputs: Tensor, design: Design) -> Tensor:
        """Return the negative log-likelihood of the design's labels under these outputs."""
        raise NotImplementedError

    def sums(self, coefficients: Tensor, design: Design, patients: Tensor | None = None) -> Tensors:
        """Return the `loss`, its `gradient`, its `hessian` and the number of `samples`.

        Given each sample's patient, it adds the number of `patients`, and the `scatter` of their
        gradients.
        """
        matrix = design.matrix
        outputs = matrix @ self.head(coefficients).T
        parts, hessian = self._derivatives(matrix, outputs, design)
        sums = {"loss": self.loss(outputs, design), "gradient": parts.sum(0), "hessian": hessian}
        sums["samples"] = matrix.new_tensor(len(design))
        if patients is not None:
            distinct, place = patients.unique(return_inverse=True)
            joined = parts.new_zeros(len(distinct), *self.shape).index_add(0, place, parts)
            sums["scatter"] = joined.permute(1, 2, 0) @ joined.permute(1, 0, 2)
            sums["patients"] = matrix.new_tensor(len(distinct))
        return sums

    def _derivatives(self, matrix: Tensor, outputs: Tensor, design: Design) -> Derivatives:
        raise NotImplementedError


class Linear(Likelihood):
    """Least squares. Its `loss` has a value for each target, since each has its own variance."""

    effect = ""

    def loss(self, outputs: Tensor, design: Design) -> Tensor:
        return (outputs - design.labels).square().sum(0) / 2

    def _derivatives(self, matrix: Tensor, outputs: Tensor, design: Design) -> Derivatives:
        gram = matrix.T @ matrix
        return _times(outputs - design.labels, matrix), gram.repeat(self.outputs, 1, 1)


class Logistic(Likelihood):
    """A logistic regression for each of several labels."""

    effect = "odds ratio"

    def loss(self, outputs: Tensor, design: Design) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, design.labels, reduction="sum")

    def _derivatives(self, matrix: Tensor, outputs: Tensor, design: Design) -> Derivatives:
        chances = outputs.sigmoid()
        hessians = [matrix.T @ (own[:, None] * matrix) for own in (chances * (1 - chances)).T]
        return _times(chances - design.labels, matrix), torch.stack(hessians)


class Multinomial(Likelihood):
    """Softmax regression, with one predictor fewer than there are classes.

    With two classes, the first has the logit 0. With more, the logits add up to 0 and the penalty
    is that of all classes' weights. Both are scikit-learn's conventions.
    """

    effect = "odds ratio"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, (self.outputs - 1) * self.width

    @property
    def contrasts(self) -> Tensor:
        """The matrix from the predictors to the classes' logits. Its columns are orthonormal."""
        if self.outputs == 2:
            return torch.tensor([[0.0], [1.0]], dtype=torch.float64)
        centring = torch.eye(self.outputs, dtype=torch.float64) - 1 / self.outputs
        basis: Tensor = torch.linalg.qr(centring[:, :-1]).Q
        return basis

    def head(self, coefficients: Tensor) -> Tensor:
        return self.contrasts @ coefficients.view(-1, self.width)

    def loss(self, outputs: Tensor, design: Design) -> Tensor:
        return functional.cross_entropy(outputs, design.labels, reduction="sum")

    def _derivatives(self, matrix: Tensor, outputs: Tensor, design: Design) -> Derivatives:
        chances, contrasts = outputs.softmax(1), self.contrasts
        means, size = chances @ contrasts, self.shape[1]
        hessian = matrix.new_zeros(self.outputs - 1, self.width, self.outputs - 1, self.width)
        for first in range(self.outputs - 1):
            centred = chances * (contrasts[:, first] - means[:, first, None])
            for second in range(first + 1):
                covariances = centred @ contrasts[:, second]
                block = matrix.T @ (covariances[:, None] * matrix)
                hessian[first, :, second] = hessian[second, :, first] = block
        parts = _times(means - contrasts[design.labels], matrix)
        return parts.view(len(matrix), 1, size), hessian.view(1, size, size)


class Cox(Likelihood):
    """Cox's partial likelihood with Efron's ties. Each of a client's domains is a stratum."""

    effect = "hazard ratio"

    def loss(self, outputs: Tensor, design: Design) -> Tensor:
        times, events = design.labels.T
        return partial_likelihood(outputs[:, 0], times, events, design.domains)

    def _derivatives(self, matrix: Tensor, outputs: Tensor, design: Design) -> Derivatives:
        parts, hessian = torch.zeros_like(matrix), matrix.new_zeros(self.width, self.width)
        for stratum in design.domains.unique():
            rows = design.domains == stratum
            own = matrix[rows] - matrix[rows].mean(0)  # the intercept's column becomes 0
            parts[rows], curvature = _efron(own, outputs[rows, 0], *design.labels[rows].T)
            hessian += curvature
        return parts[:, None], hessian[None]


def _times(residuals: Tensor, matrix: Tensor) -> Tensor:
    return residuals[:, :, None] * matrix[:, None]


def _efron(matrix: Tensor, risks: Tensor, times: Tensor, events: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's negated score residual in one stratum, and the Hessian.

    The k-th of d events at one time is set against all at risk, less k/d of those d samples.
    """
    weights = (risks - risks.max()).exp().clamp(min=1e-150)
    distinct, place = (-times).unique(return_inverse=True)  # the latest time first
    extended = functional.pad(matrix, (0, 1), value=1.0)

    def by_time(places: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(len(distinct), values.shape[1]).index_add(0, places, values)

    when = place[events > 0].sort().values
    ties = when.bincount(minlength=len(distinct))
    removed = ((torch.arange(len(when)) - torch.searchsorted(when, when)).double() / ties[when])[
        :, None
    ]
    at_risk = by_time(place, weights[:, None] * extended).cumsum(0)
    totals = at_risk[when] - removed * by_time(place, (weights * events)[:, None] * extended)[when]
    means = totals / totals[:, -1:]
    # The last column is each sample's expected number of events, from the baseline hazard up to
    # its own time. The others are the same sum with the means of those at risk as factors.
    hazards = means / totals[:, -1:]
    cumulative = by_time(when, hazards).flip(0).cumsum(0).flip(0)[place]
    relief = events[:, None] * by_time(when, removed * hazards)[place]
    expected = weights[:, None] * (cumulative - relief)
    at_event = (by_time(when, means) / ties.clamp(min=1)[:, None])[place, :-1]
    parts = expected[:, -1:] * matrix - expected[:, :-1] - events[:, None] * (matrix - at_event)
    return parts, matrix.T @ (expected[:, -1:] * matrix) - means[:, :-1].T @ means[:, :-1]


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "class": Multinomial,
    "numbers": Linear,
    "labels": Logistic,
    "survival": Cox,
}
"""The likelihood for each kind of target that has one."""
