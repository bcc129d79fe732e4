"""Linear probes: how well the classes can be read from features by one linear layer."""

import torch
from torch import Tensor
from torch.nn import functional

_NEVER = -100.0  # the score of a class that the probe has not seen


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, steps: int = 200
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a multinomial logistic regression, for `functional.linear`.

    It is solved by L-BFGS on standardised features, with the penalty ‖W‖² / 2 on the summed loss,
    so it has no learning rate to tune and no randomness.
    """
    present, targets = labels.unique(return_inverse=True)
    mean, spread = features.mean(0), features.std(0, correction=0)
    # A feature that is almost always off would be blown up by its own deviation.
    spread = spread.clamp(min=0.1 * spread.mean() + 1e-12)
    inputs = ((features - mean) / spread).detach()
    weight = inputs.new_zeros(len(present), inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(len(present), requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=steps, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        loss = functional.cross_entropy(functional.linear(inputs, weight, bias), targets)
        loss = loss + weight.square().sum() / (2 * len(inputs))
        loss.backward()
        return loss.detach()

    solver.step(objective)
    weights, biases = inputs.new_zeros(classes, len(mean)), inputs.new_full((classes,), _NEVER)
    weights[present] = weight.detach() / spread
    biases[present] = bias.detach() - weights[present] @ mean
    return weights, biases


def probe_accuracy(
    train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], steps: int = 200
) -> float:
    """Fit a probe to one pair of features and labels, and score it on the other."""
    (features, labels), (held_out, truth) = (
        [each.cpu() for each in pair] for pair in (train, test)
    )
    weight, bias = fit_probe(features, labels, int(max(labels.max(), truth.max())) + 1, steps)
    return float((functional.linear(held_out, weight, bias).argmax(1) == truth).double().mean())
