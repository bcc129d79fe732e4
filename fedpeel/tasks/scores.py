"""Computes scores from statistics that add up over clients, so no client sends a prediction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.tasks.batch import Batch, Samples
from fedpeel.threads import pinned_threads
from fedpeel.trees import Tensors, Tree

AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv")
"""The scores that only two classes have."""
CLASS_METRICS: tuple[str, ...] = (
    *("accuracy", "balanced-accuracy", "macro-f1", "auroc", "auprc", "brier"),
    *AT_THRESHOLD,
)
BRIER = "squared errors of probabilities"
"""The name of the sum behind the Brier score."""

# Bins are even in asinh(log-odds): fine near the decision, and still apart where softmax saturates.
_BINS = 1024
_REACH = 5.0
BIN_LOG_ODDS = np.sinh(np.linspace(-_REACH, _REACH, _BINS))
"""The log-odds at each bin's centre."""
BIN_CHANCES = 1 / (1 + np.exp(-BIN_LOG_ODDS))
"""The probability at each bin's centre."""
BIN_EDGES = 1 / (1 + np.exp(-np.sinh(np.arcsinh(BIN_LOG_ODDS) - _REACH / (_BINS - 1))))
"""The probability at each bin's lower edge."""


def by_domain(
    statistics: Callable[[Tensor, Batch], Tensors],
    outputs: Tensor,
    batches: Samples,
    at_once: bool = False,
    chosen: Tensor | None = None,
) -> Tree:
    """Return the summed statistics of each domain, `packed` and keyed by the domain's index.

    Only one domain's are unpacked at a time, since a histogram takes 16 kB for each class.
    With `at_once`, all samples form one batch, which has no inputs. With `chosen`, only the samples
    for which it is true count.
    """
    parts: dict[int, list[Tree]] = {}
    pieces: Iterable[tuple[Tensor, Batch]]
    if at_once:
        pieces = [(outputs, Batch(torch.empty(len(outputs), 0), batches.labels, batches.domains))]
    else:
        pieces = zip(outputs.split(batches.sizes()), batches, strict=True)
    if chosen is not None:
        pieces = _only(pieces, chosen)
    with pinned_threads(1):
        for output, batch in pieces:
            for domain in (domains := batch.domains.unique().tolist()):
                rows = batch.domains == domain if len(domains) > 1 else slice(None)
                own = statistics(output[rows], Batch(*(column[rows] for column in batch)))
                own = {name: tensor.cpu() for name, tensor in own.items()}
                own["samples"] = torch.tensor(len(batch.labels[rows]))
                parts.setdefault(domain, []).append(all_packed(own))
        return {
            str(domain): own[0] if len(own) == 1 else all_packed(added(map(unpacked, own)))
            for domain, own in parts.items()
        }


def _only(pieces: Iterable[tuple[Tensor, Batch]], chosen: Tensor) -> Iterator[tuple[Tensor, Batch]]:
    first = 0
    for output, batch in pieces:
        rows, first = chosen[first : first + len(output)], first + len(output)
        own, *columns = (each[rows.to(each.device)] for each in (output, *batch))
        yield own, Batch(*columns)


def all_packed(statistics: Tensors) -> Tree:
    """Return each of the statistics `packed`."""
    return {name: packed(tensor) for name, tensor in statistics.items()}


def summed(domains: Tree) -> Tree:
    """Return the packed sum of several domains' packed statistics."""
    return all_packed(added(map(unpacked, domains.values())))


def zeroed(sent: Tree) -> Tree:
    """Return packed statistics of the same names and shapes, for no samples."""
    return {
        name: each | {"cells": each["cells"][:0], "values": each["values"][:0]}
        for name, each in sent.items()
    }


def packed(tensor: Tensor) -> Tensors:
    """Return a tensor's shape and its cells that are not zero, indexed as if it were flat."""
    shape = torch.tensor(tensor.shape, dtype=torch.int64)
    if not tensor.is_sparse:
        cells = tensor.flatten().nonzero()[:, 0]
        return {"shape": shape, "cells": cells.int(), "values": tensor.flatten()[cells]}
    indices, values = nonzero_cells(tensor)
    flat = torch.from_numpy(np.ravel_multi_index(tuple(indices), tensor.shape))
    return {"shape": shape, "cells": flat, "values": torch.tensor(values)}


def unpacked(sent: Tree) -> Tensors:
    """Return one domain's statistics from what `by_domain` gave. The confusion matrix is sparse."""
    total = {}
    for name, each in sent.items():
        shape, cells, values = each["shape"].tolist(), each["cells"].long(), each["values"]
        if name == "confusion":
            total[name] = _sparse(np.unravel_index(cells.numpy(), shape), values, shape)
        else:
            total[name] = values.new_zeros(shape).put_(cells, values)
    return total


def _sparse(indices: Sequence[Any], values: Tensor, shape: Sequence[int]) -> Tensor:
    places = torch.from_numpy(np.stack(indices))
    # With the argument `check_invariants` in place of this, torch 2.11 warns that it is off.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(places, values, tuple(shape))


def nonzero_cells(tensor: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the indices and the values of a sparse tensor."""
    merged = tensor.coalesce()
    return merged.indices().numpy(), merged.values().numpy()


def added(parts: Iterable[Tensors]) -> Tensors:
    """Return the sum of the tensors of each name."""
    total: Tensors = {}
    for part in parts:
        total |= {name: total[name] + part[name] if name in total else part[name] for name in part}
    return total


def class_statistics(output: Tensor, labels: Tensor) -> Tensors:
    """Return the sparse confusion matrix (true × predicted), and the sums of the probabilities.

    Those are the histogram of log-odds and the squared errors, which two classes count only once.
    """
    output, labels, count = output.cpu().double(), labels.cpu().long(), output.shape[1]
    truth = labels[:, None] == torch.arange(count)
    gaps = output.detach().softmax(1)
    gaps[torch.arange(len(labels)), labels] -= 1
    errors = gaps.square_().nansum()
    return {
        "confusion": _sparse([labels, output.argmax(1)], torch.ones_like(labels), (count, count)),
        "histogram": histogram(_log_odds(output), truth),
        BRIER: errors / 2 if count == 2 else errors,
    }


def binned_errors(histogram: Tensor) -> Tensor:
    """Return the sum behind the Brier score, as far as a histogram shows it."""
    errors = histogram.sum(0) * torch.from_numpy(np.stack([BIN_CHANCES, 1 - BIN_CHANCES]) ** 2)
    return errors.sum() / 2 if len(histogram) == 2 else errors.sum()


def histogram(log_odds: Tensor, truth: Tensor) -> Tensor:
    """Return counts of shape classes × (other samples, the class's own) × bins of the score."""
    count = log_odds.shape[1]
    position = (log_odds.asinh() / _REACH).nan_to_num(0).clamp(-1, 1)
    bins = ((position + 1) / 2 * (_BINS - 1)).round().long()
    cells = (torch.arange(count) * 2 + truth) * _BINS + bins
    return cells.flatten().bincount(minlength=count * 2 * _BINS).view(count, 2, _BINS)


def _log_odds(outputs: Tensor) -> Tensor:
    """Return log(p / (1 − p)) under softmax.

    For the top class, 1 − p is summed from the other classes, because its p may round to 1.
    """
    log_p = outputs.log_softmax(1)
    top = log_p.argmax(1, keepdim=True)
    others = log_p.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
    return log_p - torch.log1p(-log_p.exp()).scatter(1, top, others)


def class_metrics(total: Tensors) -> dict[str, float | None]:
    """Return the classification scores for summed statistics.

    AUROC and AUPRC set each class against the rest. With two classes, AUPRC is that of the
    second in `histogram`.
    """
    right, sizes, predicted = class_counts(total)
    occurring = sizes > 0
    ranked, ranked_for_auprc = ranked_classes(total)
    found = {
        "accuracy": float(right.sum() / sizes.sum()),
        "balanced-accuracy": float(np.mean(right[occurring] / sizes[occurring])),
        "macro-f1": mean_f1(right, sizes, predicted),
        "auroc": auroc(ranked),
        "auprc": auprc(ranked_for_auprc),
    }
    return found | {"brier": float(total[BRIER] / total["samples"])} if BRIER in total else found


def ranked_classes(total: Tensors) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the histograms of the classes that AUROC is a mean over, and those for AUPRC."""
    sizes = class_counts(total)[1]
    ranked = total["histogram"].numpy()[(sizes > 0) & (sizes < sizes.sum())]
    return ranked, ranked[1:] if len(sizes) == 2 else ranked


def mean_f1(right: NDArray[Any], sizes: NDArray[Any], predicted: NDArray[Any]) -> float | None:
    """Return the mean F1 over the classes that occur or are predicted, as scikit-learn does."""
    either = sizes + predicted
    return float(np.mean(2 * right[either > 0] / either[either > 0])) if either.any() else None


def class_counts(total: Tensors) -> list[NDArray[Any]]:
    """Return each class's number of correct predictions, of samples, and of predictions."""
    (true, predicted), counts = nonzero_cells(total["confusion"])
    correct = np.where(true == predicted, counts, 0)
    sums = (true, correct), (true, counts), (predicted, counts)
    return [np.bincount(at, weights, len(total["confusion"])) for at, weights in sums]


def recalls(total: Tensors) -> dict[int, float]:
    """Return the recall of each class that occurs."""
    right, sizes, _ = class_counts(total)
    return {int(at): float(right[at] / sizes[at]) for at in np.flatnonzero(sizes)}


def with_both_kinds(histogram: NDArray[Any]) -> NDArray[Any]:
    """Return the histograms of the classes that some samples have and some lack."""
    return np.asarray(histogram[histogram.sum(2).min(1) > 0])


def auroc(histogram: NDArray[Any]) -> float | None:
    """Return the mean area under the classes' ROC curves, or None if no class has a curve."""
    if not len(histogram := with_both_kinds(histogram)):
        return None
    others, own = histogram.astype(np.float64).transpose(1, 0, 2)
    beaten = others.cumsum(1) - others / 2
    return float(np.mean((own * beaten).sum(1) / (own.sum(1) * others.sum(1))))


def auprc(histogram: NDArray[Any]) -> float | None:
    """Return the mean average precision, as scikit-learn defines it, or None if there is none."""
    if not len(histogram := with_both_kinds(histogram)):
        return None
    return float(average_precisions(histogram).mean())


def average_precisions(histogram: NDArray[Any]) -> NDArray[Any]:
    """Return the average precision of each class. Each must have samples of its own."""
    others, own = histogram[..., ::-1].astype(np.float64).transpose(1, 0, 2)
    precision = own.cumsum(1) / np.maximum((own + others).cumsum(1), 1e-12)
    return np.asarray((own * precision).sum(1) / own.sum(1))
