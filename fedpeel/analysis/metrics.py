"""The measures of appendix F. Each takes tensors and returns numbers, or None where undefined.

The passes over all samples are apart from the rest and return tensors, so that a GPU can do them
for every layer before anything is read back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedpeel.analysis.subspaces import leading_vectors
from fedpeel.precision import as_float64

DISTANCES = ("normalized_l1", "mse", "l1", "cosine_distance")


def members_of(labels: Tensor) -> Tensor:
    """Classes that are present × samples: 1 where the sample is of that class."""
    return as_float64(labels.eq(labels.unique()[:, None]))


def moments(features: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The class means, and the traces of Σ_W, Σ_B and Σ_T (eq. 3 to 7), without any covariance.

    Classes weigh N_c / N. That is the paper's definition when they are balanced, and keeps
    Σ_T = Σ_W + Σ_B when they are not.
    """
    features, counts = as_float64(features), members.sum(1, keepdim=True)
    centre = features.mean(0)
    centred = features - centre
    means = members @ centred / counts
    # Not total − between, whose rounding error would pass for a change where this is 0.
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
    """Alignment (F.2): the principal angles between the class means and a weight's input subspace.

    A convolution's weight and features are unfolded along the input channels. Both bases are cut
    to q = min(classes present, rank of the means, rank of the weight). With no more than q input
    channels they span the whole space and the answer says nothing, so it is None.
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
    """`DISTANCES` (eq. 8 to 11) of two samples × features matrices, exactly 0 when they are equal.

    The cosine is given as a distance, 1 − cos. In the normalised L1, 0/0 counts as 0.
    """
    gap, sizes = (first - second).abs_(), (first.abs(), second.abs())
    one_is_zero = (sizes[0].amax(1) == 0) != (sizes[1].amax(1) == 0)
    norms = [each.norm(dim=1, keepdim=True).clamp(min=1e-30) for each in (first, second)]
    # Half the squared distance of unit vectors is 1 − cos, without its cancellation.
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
