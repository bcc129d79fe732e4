"""Scores from counts. A client sends a confusion matrix and histograms, never a prediction."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.trees import Tensors, Tree

Metric = Literal["accuracy", "balanced-accuracy", "macro-f1", "auroc"]

# Bins are even in asinh(log-odds): fine near the decision, and still apart where softmax saturates.
_BINS = 1024
_REACH = 5.0


def count(outputs: Tensor, labels: Tensor, domains: Tensor) -> Tree:
    """The non-zero cells of each domain's confusion matrix and histograms, keyed by its index."""
    outputs, labels, domains = outputs.cpu().double(), labels.cpu(), domains.cpu()
    classes = torch.arange(outputs.shape[1])
    confusion = labels * len(classes) + outputs.argmax(1)
    position = (_log_odds(outputs).asinh() / _REACH).nan_to_num(0).clamp(-1, 1)
    bins = ((position + 1) / 2 * (_BINS - 1)).round().long()
    histogram = (classes * 2 + (labels[:, None] == classes)) * _BINS + bins
    return {
        str(domain): {
            "confusion": torch.stack(confusion[domains == domain].unique(return_counts=True)).int(),
            "histogram": torch.stack(histogram[domains == domain].unique(return_counts=True)).int(),
        }
        for domain in domains.unique().tolist()
    }


def _log_odds(outputs: Tensor) -> Tensor:
    """log(p / (1 − p)) under softmax. The top class's is taken from the others: its p may be 1."""
    log_p = outputs.log_softmax(1)
    top = log_p.argmax(1, keepdim=True)
    others = log_p.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
    return log_p - torch.log1p(-log_p.exp()).scatter(1, top, others)


@dataclass(frozen=True)
class Counts:
    confusion: NDArray[np.int64]
    """True class × predicted class."""
    histogram: NDArray[np.int64]
    """Class × (other samples, its own) × bin of that class's score."""

    @classmethod
    def of(cls, cells: Tensors, num_classes: int) -> Self:
        def dense(name: str, *shape: int) -> NDArray[np.int64]:
            array = np.zeros(shape, np.int64)
            where, counts = cells[name].numpy()
            array.flat[where] = counts
            return array

        return cls(
            dense("confusion", num_classes, num_classes), dense("histogram", num_classes, 2, _BINS)
        )

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.confusion + other.confusion, self.histogram + other.histogram)

    def recalls(self) -> dict[int, float]:
        """For the classes that occur."""
        sizes = self.confusion.sum(1)
        return {int(at): float(self.confusion[at, at] / sizes[at]) for at in np.flatnonzero(sizes)}

    def scores(self) -> dict[str, float | None]:
        """Macro-F1 is over the classes that occur or are predicted, as in scikit-learn."""
        right = self.confusion.diagonal()
        either = self.confusion.sum(0) + self.confusion.sum(1)
        return {
            "accuracy": float(right.sum() / self.confusion.sum()),
            "balanced-accuracy": float(np.mean(list(self.recalls().values()))),
            "macro-f1": float(np.mean(2 * right[either > 0] / either[either > 0])),
            "auroc": self._auroc(),
        }

    def _auroc(self) -> float | None:
        """One class against the rest, averaged over those that occur. Undefined for one class."""
        occurring = self.confusion.any(1)
        if occurring.sum() < 2:
            return None
        others, own = self.histogram[occurring].astype(np.float64).transpose(1, 0, 2)
        beaten = others.cumsum(1) - others / 2
        return float(np.mean((own * beaten).sum(1) / (own.sum(1) * others.sum(1))))
