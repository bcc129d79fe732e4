"""Linear probes: how well the classes can be read from features by one linear layer."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_NEVER = -100.0  # the score of a class that the probe has not seen
_HISTORY = 10
_STEP_SIZES = (0.0, 1e-3, 0.01, 0.1, 0.4, 1.0, 2.5)


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, steps: int = 200
) -> tuple[Tensor, Tensor]:
    """Fit a multinomial logistic regression, and return its weight and bias."""
    weights, biases = _fit_probes(features[None], labels, classes, steps)
    return weights[0], biases[0]


def probe_accuracy(
    train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], steps: int = 200
) -> float:
    """Fit a probe to one pair of features and labels, and score it on the other."""
    return probe_accuracies([(train[0], test[0])], train[1], test[1], steps)[0]


def probe_accuracies(
    features: Sequence[tuple[Tensor, Tensor]], labels: Tensor, truth: Tensor, steps: int = 200
) -> list[float]:
    """Return a probe's test accuracy for each pair of training and test features.

    All pairs describe the same samples, whose classes are `labels` and `truth`. Probes of equal
    width are fitted together, as one batch.
    """
    labels, truth, accuracies = labels.cpu(), truth.cpu(), {}
    classes = int(max(labels.max(), truth.max())) + 1
    for width in {train.shape[1] for train, _ in features}:
        alike = [at for at, (train, _) in enumerate(features) if train.shape[1] == width]
        stacked = torch.stack([features[at][0] for at in alike]).cpu()
        for at, *probe in zip(alike, *_fit_probes(stacked, labels, classes, steps), strict=True):
            right = functional.linear(features[at][1].cpu(), *probe).argmax(1) == truth
            accuracies[at] = float(right.double().mean())
    return [accuracies[at] for at in range(len(features))]


@torch.no_grad()
def _fit_probes(
    features: Tensor, labels: Tensor, classes: int, steps: int
) -> tuple[Tensor, Tensor]:
    """Fit a batch of probes to a probes × samples × features tensor.

    The fit is on standardised features, but the returned weights and biases apply to raw ones.
    """
    present, targets = labels.unique(return_inverse=True)
    mean, spread = features.mean(1, keepdim=True), features.std(1, correction=0, keepdim=True)
    # A feature that is almost always off would be blown up by its own deviation.
    spread = spread.clamp(min=0.1 * spread.mean(2, keepdim=True) + 1e-12)
    inputs = functional.pad((features - mean) / spread, (0, 1), value=1.0)
    solved = _minimise(inputs, functional.one_hot(targets).T.to(inputs.dtype), steps)
    weights = features.new_zeros(len(features), classes, features.shape[2])
    biases = features.new_full((len(features), classes), _NEVER)
    weights[:, present] = solved[..., :-1] / spread
    biases[:, present] = solved[..., -1] - (weights[:, present] * mean).sum(2)
    return weights, biases


def _minimise(inputs: Tensor, wanted: Tensor, steps: int) -> Tensor:
    """Return the weights that minimise the summed cross-entropy plus ‖W‖² / 2.

    The solver is L-BFGS, which needs no learning rate and no randomness. Each probe has its own
    history and step size. The last input is the constant for the bias, which is not penalised.
    """
    probes, samples, width = inputs.shape
    weights = inputs.new_zeros(probes, len(wanted), width)
    logits = inputs.new_zeros(probes, len(wanted), samples)
    penalised = (torch.arange(width) < width - 1).to(inputs.dtype)
    sizes = inputs.new_tensor(_STEP_SIZES)[:, None, None, None]
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    gradient = (logits.softmax(1) - wanted) @ inputs
    scale = 1 / _dot(gradient, gradient).sqrt().clamp(min=1e-12)
    for _ in range(steps):
        direction, shares = -gradient, []
        for move, change, inverse in reversed(history):
            shares.append(inverse * _dot(move, direction))
            direction.addcmul_(shares[-1], change, value=-1)
        direction *= scale
        for move, change, inverse in history:
            direction.addcmul_(shares.pop() - inverse * _dot(change, direction), move)
        # Along a line the logits are linear, so trying a size takes no product with the inputs.
        slopes, own = direction @ inputs.mT, direction * penalised
        losses = -_dot(logits.addcmul(sizes, slopes).log_softmax(2), wanted)
        losses += sizes * (_dot(weights, own) + sizes / 2 * _dot(own, own))
        size = sizes.flatten()[losses.argmin(0)]
        if not size.any():
            break
        weights += (move := size * direction)
        logits.addcmul_(size, slopes)
        new = torch.baddbmm(weights * penalised, logits.softmax(1) - wanted, inputs)
        change, gradient = new - gradient, new
        curvature = _dot(move, change)
        history.append((move, change, torch.where(curvature > 1e-10, 1 / curvature, 0)))
        scale = torch.where(curvature > 1e-10, curvature / _dot(change, change), scale)
    return weights


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1), keepdim=True)
