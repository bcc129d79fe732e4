"""A site's own exact head: the fit to its own sums plus w times those of the other sites.

Cross-validation scores a few values of w, and for classes also of the logits' scale and of the
site's class prior. The head is the mean of those candidates, each weighted by a power of its
likelihood. So a site with few samples stays near the pooled fit, which starts with most weight.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fedpeel.strategies.auto.validation import FOLDS, Holdout
from fedpeel.strategies.exact import least_squares
from fedpeel.strategies.exact.design import Design
from fedpeel.strategies.exact.iteration import ridge, solved
from fedpeel.strategies.exact.likelihoods import Likelihood, Linear, Multinomial
from fedpeel.trees import Tensors

_WEIGHTS = {1.0: 0.6, 0.3: 0.1, 0.1: 0.1, 0.03: 0.1, 0.003: 0.05, 1e-5: 0.05}
_PRIORS = {0.0: 0.6, 0.5: 0.2, 1.0: 0.2}
"""The values of w and the factors on the class prior, each with its chance before validation."""
_PENALTIES = (0.03, 0.3, 1.0, 3.0)
_SCALES = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)
_TRUST = 0.5


class Head(NamedTuple):
    coefficients: Tensor
    """A row for each output, with the intercept last."""
    outputs: Tensor
    """Each scored sample's outputs, under the same fit without the sample's fold."""
    weight: float
    """w."""


def by_ridge(
    design: Design,
    own: Tensors,
    holdout: Holdout,
    likelihood: Likelihood,
    pooled: Tensors,
    is_in_it: bool,
) -> Head:
    """Return the site's head, from its `own` sums and the `pooled` with their penalty and scale."""
    others = {name: pooled[name] - own[name] if is_in_it else pooled[name] for name in own}
    scored, folds = design[holdout.scored], holdout.folds[holdout.scored]
    matrix, targets = scored.matrix, least_squares.targets_of(scored, likelihood.outputs)
    slopes = Linear(1, likelihood.width)

    def heads() -> Iterator[Head]:
        for weight, factor in product(_WEIGHTS, _PENALTIES):
            penalties = ridge(slopes, factor * float(pooled["penalty"])).diag()
            root = torch.linalg.cholesky(own["gram"] + weight * others["gram"] + penalties)
            fitted = torch.cholesky_solve(own["moments"] + weight * others["moments"], root)
            whitened = torch.linalg.solve_triangular(root, matrix.T, upper=False).T
            residuals = targets - matrix @ fitted
            for fold in folds.unique():  # Woodbury's identity leaves the fold out
                part = whitened[folds == fold]
                kept = torch.eye(len(part)) - part @ part.T
                residuals[folds == fold] = torch.linalg.solve(kept, residuals[folds == fold])
            yield Head(pooled["scale"] * fitted.T, pooled["scale"] * (targets - residuals), weight)

    return _averaged(heads(), design, holdout, likelihood, others["moments"][-1], _SCALES)


def by_newton(
    design: Design, holdout: Holdout, likelihood: Likelihood, pooled: Tensors, is_in_it: bool
) -> Head:
    """Return the site's head, one Newton step from the `origin` of the `pooled` sums."""
    origin, penalties = pooled["origin"], ridge(likelihood, float(pooled["penalty"]))
    own = likelihood.sums(origin, design) | {"classes": class_counts(design, likelihood)}
    names = ("gradient", "hessian", "classes")
    others = {name: pooled[name] - own[name] if is_in_it else pooled[name] for name in names}
    scored, folds = design[holdout.scored], holdout.folds[holdout.scored]
    rests = {
        fold: likelihood.sums(origin, design[~holdout.scored | (holdout.folds != fold)])
        for fold in folds.unique().tolist()
    }

    def stepped(sums: Tensors, weight: float) -> Tensor:
        gradient = sums["gradient"] + weight * others["gradient"] + penalties * origin
        hessian = sums["hessian"] + weight * others["hessian"]
        return likelihood.head(origin - solved(hessian, penalties, gradient))

    def head(weight: float) -> Head:
        outputs = torch.zeros(len(scored), likelihood.outputs, dtype=torch.float64)
        for fold, sums in rests.items():
            outputs[folds == fold] = scored[folds == fold].outputs(stepped(sums, weight))
        return Head(stepped(own, weight), outputs, weight)

    return _averaged(map(head, _WEIGHTS), design, holdout, likelihood, others["classes"], (1.0,))


def class_counts(design: Design, likelihood: Likelihood) -> Tensor:
    """Return the samples of each class, or zeros if the targets are not classes."""
    if not isinstance(likelihood, Multinomial):
        return torch.zeros(likelihood.outputs, dtype=torch.float64)
    return design.labels.bincount(minlength=likelihood.outputs).double()


def _averaged(
    heads: Iterable[Head],
    design: Design,
    holdout: Holdout,
    likelihood: Likelihood,
    others_counts: Tensor,
    scales: tuple[float, ...],
) -> Head:
    """Return the mean of the heads at each scale and prior, weighted by their likelihood."""
    scored, folds = design[holdout.scored], holdout.folds[holdout.scored]
    counts, has_classes = class_counts(design, likelihood), isinstance(likelihood, Multinomial)
    rests = [counts - class_counts(scored[folds == fold], likelihood) for fold in range(FOLDS)]
    options = list(product(scales, _PRIORS)) if has_classes else [(1.0, 0.0)]
    heads, shifts, logs = list(heads), [], []
    for head in heads:
        shifts.append(_log_ratios(torch.stack([*rests, counts]), head.weight * others_counts))
        for scale, prior in options:
            loss = likelihood.loss(scale * head.outputs + prior * shifts[-1][folds], scored)
            if isinstance(likelihood, Linear):  # its variance is estimated too
                loss = len(scored) / 2 * loss.clamp(min=1e-30).log().sum()
            chance = torch.tensor(_WEIGHTS[head.weight] * _PRIORS[prior])
            logs.append(chance.log() - _TRUST * loss)
    shares = torch.stack(logs).softmax(0).view(len(heads), len(options))
    factors = shares @ torch.tensor(options, dtype=torch.float64)
    coefficients, outputs = (
        torch.zeros_like(heads[0].coefficients),
        torch.zeros_like(heads[0].outputs),
    )
    for head, shift, (scale, prior) in zip(heads, shifts, factors, strict=True):
        coefficients += scale * head.coefficients
        coefficients[:, -1] += prior * shift[-1]
        outputs += scale * head.outputs + prior * shift[folds]
    weights = torch.tensor([head.weight for head in heads], dtype=torch.float64)
    return Head(coefficients, outputs, float(shares.sum(1) @ weights))


def _log_ratios(own: Tensor, others: Tensor) -> Tensor:
    """Return the log of each class's share at the site, over its share among the fitted samples."""
    return (own + 0.5).log().log_softmax(1) - (own + others.clamp(min=0) + 0.5).log().log_softmax(1)
