"""Builds FedAR's semantic space: class vectors, attribute prototypes, and their association."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.language.encoders import embed
from fedpeel.trees import Tensors


def semantic_space(
    encoder: str,
    prompts: Sequence[str],
    phrases: Mapping[str, Sequence[str]],
    count: int,
    size: int,
) -> tuple[Tensors, list[str]]:
    """Return the semantic space, and the most typical phrase of each attribute.

    The space holds the class vectors T and the attribute prototypes A, each with `size` columns,
    and Ω, which says which class has which attribute. If there are fewer distinct phrases than
    `count`, the remaining prototypes are zero.
    """
    distinct = sorted({phrase for own in phrases.values() for phrase in own})
    vectors = embed(encoder, [*prompts, *distinct]).double()
    # Raw encodings, especially BERT's, all point in nearly the same direction.
    centred = torch.cat([_centred(vectors[: len(prompts)]), _centred(vectors[len(prompts) :])])
    classes, points = _resized(centred, size).split([len(prompts), len(distinct)])
    clusters = _clusters(points, min(count, len(distinct)))
    members = functional.one_hot(clusters, count).T.double()
    prototypes = members @ points / members.sum(1, keepdim=True).clamp(min=1)
    owned = torch.tensor([[phrase in own for phrase in distinct] for own in phrases.values()])
    typical = ((prototypes @ points.T + 2) * members).argmax(1)
    names = [distinct[at] if own.any() else "" for at, own in zip(typical, members, strict=True)]
    space = {
        "class_vectors": functional.normalize(classes).float(),
        "attributes": prototypes.float(),
        "associations": owned.double() @ members.T > 0,
    }
    return space, names


def _centred(vectors: Tensor) -> Tensor:
    unit = functional.normalize(vectors)
    return functional.normalize(unit - unit.mean(0))


def _resized(vectors: Tensor, size: int) -> Tensor:
    """Return the vectors padded with zeros to `size`, or cut to their leading principal axes.

    If there are at most `size` vectors, all angles between them are kept.
    """
    if vectors.shape[1] > size:
        vectors = vectors @ torch.linalg.svd(vectors, full_matrices=False).Vh[:size].T
    return functional.pad(vectors, (0, size - vectors.shape[1]))


def _clusters(points: Tensor, count: int) -> Tensor:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        found = KMeans(count, n_init=10, random_state=0).fit_predict(points.numpy())
    return torch.from_numpy(found).long()
