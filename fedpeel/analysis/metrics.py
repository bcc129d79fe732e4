"""The measures of appendix F. Each takes tensors and returns numbers, or None where undefined."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional

# Eigenvalues of a Gram matrix below this share of the largest are rounding error.
_NOISE = {torch.float32: 1e-5, torch.float64: 1e-12}


def variances(features: Tensor, labels: Tensor) -> dict[str, float | None]:
    """tr Σ_W / tr Σ_T, tr Σ_B / tr Σ_T and tr Σ_T (eq. 3 to 7), without forming a covariance.

    Classes weigh N_c / N. That is the paper's definition when they are balanced, and keeps
    Σ_T = Σ_W + Σ_B when they are not.
    """
    centred = features.double() - features.double().mean(0)
    means, counts = _class_means(centred, labels)
    total = float(centred.square().sum()) / len(labels)
    between = float((counts * means.square().sum(1)).sum()) / len(labels)
    # Not total − between, whose rounding error would pass for a change where this is 0.
    own_means = means[(labels[:, None] > labels.unique()).sum(1)]
    within = float((centred - own_means).square().sum()) / len(labels)
    defined = len(counts) > 1 and total > 0
    return {
        "within_variance": min(1.0, within / total) if defined else None,
        "between_variance": min(1.0, between / total) if defined else None,
        "total_variance": total,
    }


class Subspace:
    """A matrix's leading left singular vectors, exactly, from the smaller Gram matrix.

    A full SVD is ten times slower, and a randomised one is wrong on the flat spectra of trained
    weights.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._matrix, self._vectors = matrix, matrix[:, :0]
        self._tall = False
        if matrix.isfinite().all():
            self._matrix = matrix = matrix / matrix.abs().max().clamp(min=1e-30)
            self._tall = matrix.shape[0] > matrix.shape[1]
            gram = matrix.T @ matrix if self._tall else matrix @ matrix.T
            values, vectors = torch.linalg.eigh(gram)
            rank = int((values > values[-1] * _NOISE[matrix.dtype]).sum())
            self._vectors = vectors.flip(1)[:, :rank]

    def leading(self, most: int) -> Tensor:
        vectors = self._vectors[:, :most]
        return functional.normalize(self._matrix @ vectors, dim=0) if self._tall else vectors


Subspaces = dict[Hashable, tuple[Tensor, Subspace]]
"""Each layer's last weight and its input subspace. After aggregation, clients have the same."""


def input_subspace(weight: Tensor, memory: Subspaces, key: Hashable) -> Subspace:
    weight = weight.detach().float()
    if key not in memory or not memory[key][0].equal(weight):
        memory[key] = weight.clone(), Subspace(weight.transpose(0, 1).flatten(1))
    return memory[key][1]


def alignment(
    features: Tensor, labels: Tensor, weight: Tensor, subspace: Subspace | None = None
) -> float | None:
    """The mean cosine of the principal angles between the class means and the weight (F.2).

    A convolution's weight and features are unfolded along the input channels. Both bases are cut
    to q = min(classes present, rank of the means, rank of the weight). With no more than q input
    channels they span the whole space and the answer says nothing, so it is None.
    """
    channels = weight.shape[1]
    means, _ = _class_means(features.double(), labels)
    unfolded = means.reshape(len(means), channels, -1).transpose(0, 1).flatten(1)
    spanned = Subspace(unfolded).leading(len(means))
    read = (subspace or input_subspace(weight, {}, None)).leading(len(means))
    rank = min(spanned.shape[1], read.shape[1])
    if not 0 < rank < channels:
        return None
    cosines = torch.linalg.svdvals(read[:, :rank].double().T @ spanned[:, :rank])
    return float(cosines.clamp(max=1).mean())


def distances(first: Tensor, second: Tensor) -> dict[str, float]:
    """Eq. 8 to 11 between two samples × features matrices. Each is exactly 0 when they are equal.

    The cosine is given as a distance, 1 − cos. In the normalised L1, 0/0 counts as 0.
    """
    gap = (first - second).abs()
    scale = first.abs() + second.abs()
    # Half the squared distance of unit vectors is 1 − cos, without its cancellation.
    chords = functional.normalize(first, eps=1e-30) - functional.normalize(second, eps=1e-30)
    one_is_zero = first.any(1) != second.any(1)
    return {
        "normalized_l1": float(torch.where(scale > 0, gap / scale, 0).mean()),
        "mse": float(gap.square().mean()),
        "l1": float(gap.mean()),
        "cosine_distance": float(torch.where(one_is_zero, 1, chords.square().sum(1) / 2).mean()),
    }


def _class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    members = (labels == labels.unique()[:, None]).to(features.dtype)
    counts = members.sum(1)
    return members @ features / counts[:, None], counts
