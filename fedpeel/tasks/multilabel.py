"""The multi-label classification task."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import Reference
from fedpeel.tasks import scores
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.labelled import Criterion, Labelled
from fedpeel.trees import Tensors


class Multilabel(Labelled):
    """Predict, for each of several labels, whether it applies.

    AUROC and AUPRC are means over the labels that some samples have and some lack. For macro-F1, a
    label is predicted if its probability is above one half.
    """

    loss: Reference = "cross-entropy"
    """The loss: binary `cross-entropy`, or your function of (output, labels)."""

    target = "labels"
    metric_names = ("auroc", "auprc", "macro-f1")
    _losses = ("cross-entropy",)

    def _criterion(self, data: Samples) -> Criterion:
        return functional.binary_cross_entropy_with_logits

    def statistics(self, output: Tensor, batch: Batch) -> Tensors:
        output, truth = output.cpu().double(), batch.labels.cpu() > 0
        counts = torch.stack([(output > 0) & truth, truth, output > 0]).sum(1)
        return {"histogram": scores.histogram(output, truth), "overlap": counts}

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        histogram = total["histogram"].numpy()
        return {
            "auroc": scores.auroc(histogram),
            "auprc": scores.auprc(histogram),
            "macro-f1": scores.mean_f1(*total["overlap"].numpy()),
        }

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's contribution to the mean AUROC.

        It comes from the sample's rank among those of the other kind (DeLong et al., 1988).
        """
        found = []
        for logits, truth in zip(outputs.cpu().numpy().T, labels.cpu().numpy().T > 0, strict=True):
            if truth.all() or not truth.any():
                continue
            placements = np.zeros(len(truth))
            for own, sign in ((truth, 1), (~truth, -1)):
                others = np.sort(sign * logits[~own])
                beaten = (
                    np.searchsorted(others, sign * logits[own], at) for at in ("left", "right")
                )
                placements[own] = sum(beaten) / (2 * len(others))
            area, share = placements[truth].mean(), np.where(truth, truth.mean(), 1 - truth.mean())
            found.append(area + (placements - area) / share)
        return torch.from_numpy(np.mean(found or [np.full(len(labels), 0.5)], 0))
