"""The regression task."""

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import Reference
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
        spread = total["squares"] - total["targets"].square() / count
        varies = spread > 1e-14 * total["squares"]  # a smaller spread is only rounding
        return {
            "r2": float((1 - errors / spread)[varies].mean()) if varies.any() else None,
            "rmse": float((errors / count).sqrt().mean()),
            "mae": float(total["absolute errors"].mean() / count),
        }

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's R², against the standardised training variance of 1."""
        return 1 - (outputs.cpu().to(torch.float64) - labels.cpu()).square().mean(1)
