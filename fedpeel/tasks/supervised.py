"""The classification task, which is the default."""

from torch.nn import functional

from fedpeel.config import Reference
from fedpeel.tasks.batch import Samples
from fedpeel.tasks.labelled import Criterion, Labelled


class Supervised(Labelled):
    """Classify labelled samples."""

    loss: Reference = "cross-entropy"
    """The loss: `cross-entropy`, `class-weighted`, or your function of (output, labels)."""

    _losses = ("cross-entropy", "class-weighted")

    def _criterion(self, data: Samples) -> Criterion:
        if self.loss == "cross-entropy":
            return functional.cross_entropy
        # Each of the client's classes gets the same total weight, and the mean weight is 1.
        counts = data.labels.bincount(minlength=data.num_classes)
        weights = data.samples / ((counts > 0).sum() * counts.clamp(min=1))
        return lambda output, labels: functional.cross_entropy(
            output, labels, weights, reduction="none"
        ).mean()
