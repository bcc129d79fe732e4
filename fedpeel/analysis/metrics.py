"""The measures of appendix F. Each takes tensors and returns numbers, or None where undefined.

The steps that pass over all samples are separate functions that return tensors. That lets a GPU do
them for every layer before any result is read back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedpeel.analysis.subspaces import leading_vectors
from fedpeel.precision import as_float64

DISTANCES = ("normalized_l1", "mse", "l1", "cosine_distance")


def members_of(labels: Tensor) -> Tensor:
    """Return a one-hot matrix with a row for each class present and a column for each sample."""
    return as_float64(labels.eq(labels.unique()[:, None]))


def moments(features: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means, and the traces of Σ_W, Σ_B and Σ_T (eq. 3 to 7).

    No covariance matrix is formed. Each class is weighted by N_c / N. That is the paper's
    definition when the classes are balanced, and keeps Σ_T = Σ_W + Σ_B when they are not.
    """
    features, counts = as_float64(features), members.sum(1, keepdim=True)
    centre = features.mean(0)
    centred = features - centre
    means = members @ centred / counts
    # Σ_W is summed directly. Where it is 0, the rounding of Σ_T − Σ_B would look like a change.
    gaps = means.index_select(0, members.argmax(0)).sub_(centred)
    sums = [_square(gaps), _square(means * counts.sqrt()), _square(centred)]
    return members @ features / counts, torch.stack(sums) / len(features)


def variance_shares(traces: Sequence[float], classes: int) -> dict[str, float | None]:
    within, between, total = traces
    defined = classes > 1 and total > 0
    return {
        "within_variance": min(1.0, within / total) if defined else None,
        "between_variance": min(1.0, between / total) if defined else None,
        "total_variance": total,
    }


def mean_cosine(means: Tensor, read: Tensor) -> float | None:
    """Return the alignment (F.2) of the class means with a weight's input subspace, `read`.

    The alignment is the mean cosine of the principal angles between the two subspaces.

    A convolution's weight and features are unfolded along the input channels. Both bases are cut
    to q = min(classes present, rank of the means, rank of the weight). With no more than q input
    channels both span the whole space, which would trivially give 1, so the result is None.
    """
    channels = len(read)
    unfolded = means.reshape(len(means), channels, -1).transpose(0, 1).flatten(1)
    spanned = leading_vectors(unfolded, len(means))
    rank = min(spanned.shape[1], read.shape[1])
    if not 0 < rank < channels:
        return None
    cosines = torch.linalg.svdvals(read[:, :rank].double().T @ spanned[:, :rank])
    return float(cosines.clamp(max=1).mean())


def distance_values(first: Tensor, second: Tensor) -> Tensor:
    """Return the `DISTANCES` (eq. 8 to 11) between two samples × features matrices.

    All are exactly 0 for equal matrices. The cosine is given as a distance, 1 − cos. In the
    normalised L1, 0/0 counts as 0.
    """
    gap, sizes = (first - second).abs_(), (first.abs(), second.abs())
    one_is_zero = (sizes[0].amax(1) == 0) != (sizes[1].amax(1) == 0)
    norms = [each.norm(dim=1, keepdim=True).clamp(min=1e-30) for each in (first, second)]
    # Half the squared distance of unit vectors equals 1 − cos, and avoids its cancellation error.
    chords = (first / norms[0]).sub_(second / norms[1])
    scale = sizes[0].add_(sizes[1]).clamp_(min=torch.finfo(gap.dtype).tiny)
    values = [
        torch.div(gap, scale, out=scale).mean(),
        gap.square().mean(),
        gap.mean(),
        torch.where(one_is_zero, 1, chords.square_().sum(1) / 2).mean(),
    ]
    return torch.stack(values)


def _square(tensor: Tensor) -> Tensor:
    return tensor.flatten() @ tensor.flatten()
