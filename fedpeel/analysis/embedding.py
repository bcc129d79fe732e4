"""t-SNE, which embeds features in two dimensions (van der Maaten and Hinton, 2008).

A figure has at most a few hundred points. At that size the exact gradient takes only a few matrix
operations, and is far quicker than scikit-learn's Barnes-Hut tree. The settings are scikit-learn's.
"""

import math

import torch
from torch import Tensor

from fedpeel.analysis.subspaces import leading_vectors

_FEWEST = 5
_PERPLEXITY, _EXAGGERATION = 30, 12.0
_EARLY_STEPS, _LATE_STEPS = 100, 250


def tsne(features: Tensor) -> Tensor:
    """Return two coordinates between −1 and 1 for each sample, without any randomness.

    No points are returned for fewer than five samples, a single feature, or identical samples.
    """
    features = features.cpu().double()
    if len(features) < _FEWEST or features.shape[1] < 2 or not (features != features[0]).any():
        return torch.zeros(0, 2)
    centred = features - features.mean(0)
    wanted = affinities(centred, min(_PERPLEXITY, (len(features) - 1) / 3)).float()
    points, axes = torch.zeros(len(features), 2), leading_vectors(centred, 2)
    points[:, : axes.shape[1]] = 1e-4 * math.sqrt(len(points)) * axes
    points = _descend(points, _EXAGGERATION * wanted, _EARLY_STEPS, momentum=0.5)
    points = _descend(points, wanted, _LATE_STEPS, momentum=0.8)
    points = points - (points.amax(0) + points.amin(0)) / 2
    return points / points.abs().max().clamp(min=1e-12)


def affinities(features: Tensor, perplexity: float) -> Tensor:
    """Return t-SNE's P: Gaussians over each sample's nearest neighbours, at this perplexity."""
    count = len(features)
    squares = torch.cdist(features, features).square_().fill_diagonal_(torch.inf)
    gaps, nearest = squares.topk(min(count - 1, int(3 * perplexity + 1)), largest=False)
    gaps = gaps - gaps[:, :1]
    gaps = gaps / gaps[:, -1:].clamp(min=1e-300)
    log_precision = gaps.new_zeros(count, 1)
    for halving in range(18):
        shares = (-log_precision.exp() * gaps).clamp(min=-40).softmax(1)
        too_wide = -(shares * shares.log()).sum(1, keepdim=True) > math.log(perplexity)
        log_precision += torch.where(too_wide, 16.0, -16.0) / 2**halving
    conditional = torch.zeros_like(squares).scatter_(1, nearest, shares)
    return (conditional + conditional.T) / (2 * count)


def _descend(points: Tensor, wanted: Tensor, steps: int, momentum: float) -> Tensor:
    """Move the points by gradient descent on KL(P ‖ Q), where P is `wanted`.

    The gradient is 4 Σ_j (p_ij − q_ij)(y_i − y_j) / (1 + ‖y_i − y_j‖²).
    """
    count = len(points)
    rate, ones = max(count / _EXAGGERATION / 4, 50), torch.ones(count, 1)
    velocity, gains = torch.zeros_like(points), torch.ones_like(points)
    kernel, forces = torch.empty_like(wanted), torch.empty_like(wanted)
    for _ in range(steps):
        norms = points.square().sum(1, keepdim=True)
        left = torch.cat([points, ones, norms + 1], 1)
        right = torch.cat([-2 * points, norms, ones], 1)
        torch.mm(left, right.T, out=kernel).reciprocal_().fill_diagonal_(0)
        torch.add(wanted, kernel, alpha=-1 / float(kernel.sum()), out=forces).mul_(kernel)
        sums = (left.T[:3] @ forces).T
        gradient = 4 * (sums[:, 2:] * points - sums[:, :2])
        gains = torch.where(velocity * gradient < 0, gains + 0.2, gains * 0.8).clamp_(min=0.01)
        velocity = momentum * velocity - rate * gains * gradient
        points = points + velocity
    return points
