"""The regression task."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import Reference
from fedpeel.tasks import intervals
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.labelled import Criterion, Labelled
from fedpeel.trees import Tensors

_LOSSES: dict[str, Criterion] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}


class Regression(Labelled):
    """Predict one number or several.

    For training, the targets are standardised by all clients' training samples. Scores are in the
    targets' own units, and are means over the targets.
    """

    loss: Reference = "mse"
    """The loss: `mse`, `mae`, `huber`, or your function of (output, targets)."""

    target = "numbers"
    metric_names = ("r2", "rmse", "mae")
    _losses = tuple(_LOSSES)

    def _criterion(self, data: Samples) -> Criterion:
        return _LOSSES[self.loss]

    def statistics(self, output: Tensor, batch: Batch) -> Tensors:
        truth, errors = batch.labels, output - batch.labels
        return {
            "targets": truth.sum(0),
            "squares": truth.square().sum(0),
            "squared errors": errors.square().sum(0),
            "absolute errors": errors.abs().sum(0),
        }

    def statistics_around(self, means: tuple[float, ...], output: Tensor, batch: Batch) -> Tensors:
        """Return the statistics of the distances from `means`, whose squares keep their digits."""
        centre = output.new_tensor(means)
        return self.statistics(output - centre, batch._replace(labels=batch.labels - centre))

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        count, errors = total["samples"], total["squared errors"]
        spread, varies = _spread(total)
        return {
            "r2": float((1 - errors / spread)[varies].mean()) if varies.any() else None,
            "rmse": float((errors / count).sqrt().mean()),
            "mae": float(total["absolute errors"].mean() / count),
        }

    def sample_values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each target's absolute and squared error, its value and its square."""
        truth = labels.cpu().double()
        errors = outputs.cpu().double() - truth
        return torch.stack([errors.abs(), errors.square(), truth, truth.square()], 2)

    def intervals(self, total: Tensors) -> dict[str, tuple[float, float]]:
        """Return intervals by the delta method, on the logarithms of the errors and of 1 − R².

        The ends are means over the targets, which allows for any correlation between those.
        """
        count, spreads = float(total["samples"]), intervals.means_and_covariances(total)
        if spreads is None or count < 2 or "squared errors" not in total:
            return {}
        (absolute, squared, mean, square), covariances = spreads[0].T, spreads[1]
        zero, variance = np.zeros_like(mean), square - mean**2

        def ends(values: Tensor, *gradient: intervals.Array) -> intervals.Array:
            relative = intervals.variance_along(np.stack(gradient, 1), covariances)
            factor = intervals.log_factor(relative, count)
            return np.stack([values.numpy() / factor, values.numpy() * factor])

        by_absolute, by_squared, by_variance = (
            1 / each.clip(1e-30) for each in (absolute, squared, variance)
        )
        errors = total["squared errors"]
        found = {
            "rmse": ends((errors / count).sqrt(), zero, by_squared / 2, zero, zero),
            "mae": ends(total["absolute errors"] / count, by_absolute, zero, zero, zero),
        }
        spread, varies = _spread(total)
        if varies.any():
            left = ends(errors / spread, zero, by_squared, 2 * mean * by_variance, -by_variance)
            found["r2"] = 1 - left[::-1, varies.numpy()]
        return {
            name: (float(low.mean()), float(high.mean())) for name, (low, high) in found.items()
        }

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's R², against the standardised training variance of 1."""
        return 1 - (outputs.cpu().to(torch.float64) - labels.cpu()).square().mean(1)


def _spread(total: Tensors) -> tuple[Tensor, Tensor]:
    """Return each target's sum of squared deviations, and whether that is more than rounding."""
    spread = total["squares"] - total["targets"].square() / total["samples"]
    return spread, spread > 1e-14 * total["squares"]
