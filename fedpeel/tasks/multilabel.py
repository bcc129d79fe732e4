"""The multi-label classification task."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.config import Reference
from fedpeel.tasks import intervals, scores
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

    def sample_values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each label's absolute error, and then their mean."""
        errors = (outputs.cpu().double().sigmoid() - labels.cpu()).abs()
        return torch.cat([errors, errors.mean(1, keepdim=True)], 1)[:, :, None]

    def intervals(self, total: Tensors) -> dict[str, tuple[float, float]]:
        """Return each label's interval, combined as if they were as correlated as the errors."""
        if not {"histogram", "overlap"} <= total.keys():
            return {}
        found, correlation = {}, _correlation(total)
        total = intervals.allowing_for_rounding(total)
        if len(ranked := scores.with_both_kinds(total["histogram"].numpy())):
            areas, own, others = intervals.delong(ranked)
            ends = map(intervals.of_share, areas.clip(0, 1), own + others, ranked.sum(2).min(1))
            low, high = np.transpose(list(ends))
            found["auroc"] = intervals.of_mean(areas, (low, high), correlation)
            found["auprc"] = intervals.of_precisions(ranked, correlation)
        right, sizes, predicted = total["overlap"].numpy()
        if (present := sizes + predicted > 0).any():
            right, union = right[present], (sizes + predicted - right)[present]
            # F1 is 2J / (1 + J), where J is the share of the union that is right.
            shares = (right / union, *intervals.wilson(right / union, union))
            f1, low, high = (2 * each / (1 + each) for each in shares)
            found["macro-f1"] = intervals.of_mean(f1, (low, high), correlation)
        return found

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


def _correlation(total: Tensors) -> float:
    """Return the mean correlation between the labels' errors, or 1 if it is not known."""
    if (spreads := intervals.means_and_covariances(total)) is None:
        return 1.0
    variances = spreads[1][:, 0, 0].clip(0)
    own, of_sum = variances[:-1], variances[-1] * (len(variances) - 1) ** 2
    between = np.sqrt(own).sum() ** 2 - own.sum()
    return float(np.clip((of_sum - own.sum()) / between, 0, 1)) if between > 1e-12 else 1.0
