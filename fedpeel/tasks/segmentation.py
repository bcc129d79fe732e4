"""The segmentation task."""

import numpy as np
import torch
from torch import Tensor

from fedpeel.config import Reference
from fedpeel.tasks import intervals, scores
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.labelled import Criterion, Labelled
from fedpeel.trees import Tensors


class Segmentation(Labelled):
    """Give each pixel or voxel a class.

    Dice and IoU count the pixels of all samples together. They are means over the classes that
    occur or are predicted, except the first class, which is the background.
    """

    loss: Reference = "dice+cross-entropy"
    """The loss: `dice+cross-entropy`, `cross-entropy`, or your function of (output, masks)."""

    target = "mask"
    metric_names = ("dice", "iou")
    _losses = ("dice+cross-entropy", "cross-entropy")

    def _criterion(self, data: Samples) -> Criterion:
        def loss(output: Tensor, masks: Tensor) -> Tensor:
            # Written out, since torch's cross-entropy over pixels is not deterministic on a GPU.
            log_p = output.float().flatten(2).log_softmax(1)
            truth = (
                masks.flatten(1)[:, None]
                == torch.arange(log_p.shape[1], device=masks.device)[:, None]
            )
            counts = truth.any(1, keepdim=True)  # an ignored pixel is of no class
            entropy = -(log_p * truth).sum(1).mean() / counts.float().mean().clamp(min=1e-9)
            if self.loss == "cross-entropy":
                return entropy
            p, truth = log_p[:, 1:].exp() * counts, truth[:, 1:]
            dice = (2 * (p * truth).sum((0, 2)) + 1) / ((p + truth).sum((0, 2)) + 1)
            return entropy + 1 - dice.mean()

        return loss

    def statistics(self, output: Tensor, batch: Batch) -> Tensors:
        return {"overlap": _overlaps(output, batch.labels).sum(0)}

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        right, sizes, predicted = total["overlap"].numpy()[:, 1:]
        union = sizes + predicted - right
        iou = float(np.mean(right[union > 0] / union[union > 0])) if union.any() else None
        return {"dice": scores.mean_f1(right, sizes, predicted), "iou": iou}

    def sample_values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the shares of a sample's pixels that are right and wrong, for each class."""
        right, sizes, predicted = _overlaps(outputs, labels).double().unbind(1)
        return torch.stack([right, sizes + predicted - 2 * right], 2) / labels[0].numel()

    def intervals(self, total: Tensors) -> dict[str, tuple[float, float]]:
        """Return intervals by the delta method over samples, since pixels are not independent.

        The ends are means over the classes, which allows for any correlation between those.
        """
        count, spreads = float(total["samples"]), intervals.means_and_covariances(total)
        if spreads is None or count < 2 or "overlap" not in total:
            return {}
        right, sizes, predicted = total["overlap"].numpy()
        union = sizes + predicted - right
        if not len(present := np.flatnonzero(union[1:]) + 1):
            return {}
        iou, (means, covariances) = right[present] / union[present], spreads
        gradients = np.stack([1 - iou, -iou], 1) / means[present].sum(1, keepdims=True).clip(1e-30)
        variances = intervals.variance_along(gradients, covariances[present]) / (count - 1)
        ends = np.array(
            [
                intervals.of_share(share, own, count)
                for share, own in zip(iou, variances, strict=True)
            ]
        )
        found = {"dice": (2 * ends / (1 + ends)).mean(0), "iou": ends.mean(0)}
        return {name: (float(low), float(high)) for name, (low, high) in found.items()}

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's contribution to Dice, linearised in its pixel counts."""
        right, sizes, predicted = _overlaps(outputs, labels)[:, :, 1:].double().unbind(1)
        present = (sizes + predicted).any(0)
        right, both = right[:, present], (sizes + predicted)[:, present]
        dice = 2 * right.sum(0) / both.sum(0)
        return (dice + (2 * right - dice * both) / both.mean(0)).mean(1).nan_to_num(1)


def _overlaps(output: Tensor, masks: Tensor) -> Tensor:
    """Return pixel counts of shape samples × (correct, true, predicted) × classes."""
    count, classes = output.shape[:2]
    first = torch.arange(count)[:, None] * classes
    counts = masks.flatten(1).cpu() < classes
    truth, predicted = (
        (first + each.flatten(1).cpu())[counts] for each in (masks, output.max(1).indices)
    )
    cells = (truth[truth == predicted], truth, predicted)
    return torch.stack([at.bincount(minlength=count * classes).view(count, -1) for at in cells], 1)
