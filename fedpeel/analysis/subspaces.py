"""The leading singular vectors of a matrix, exactly, from the smaller of its Gram matrices.

A full SVD is ten times slower, and a randomised one is wrong on trained weights' flat spectra.
"""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Eigenvalues of a Gram matrix below this share of the largest are rounding error.
_NOISE = {torch.float32: 1e-5, torch.float64: 1e-12}
_FEW = 32

Subspaces = dict[Hashable, tuple[Tensor, Tensor]]
"""A cache of each layer's last weight and its input subspace. Post models often share weights."""


def leading_vectors(matrix: Tensor, most: int) -> Tensor:
    """Return up to `most` left singular vectors as columns, strongest first and within the rank."""
    largest = float(matrix.abs().amax())
    if not 0 < largest < math.inf:
        return matrix[:, :0]
    matrix, tall = matrix / largest, matrix.shape[0] > matrix.shape[1]
    values, vectors = _largest_eigenpairs(matrix.T @ matrix if tall else matrix @ matrix.T, most)
    vectors = vectors.flip(1)[:, : int((values > values[-1] * _NOISE[matrix.dtype]).sum())]
    return functional.normalize(vectors.T @ matrix.T).T if tall else vectors


def input_subspace(weight: Tensor, most: int, memory: Subspaces, key: Hashable) -> Tensor:
    """Return the `most` input directions that a weight amplifies most, as columns on the CPU.

    A convolution's weight is unfolded along its input channels.
    """
    # Clients ask for different numbers of directions, one for each of their classes. A fixed number
    # is computed, so that the cached bits do not depend on which client asked first.
    weight, kept = weight.detach().float(), _FEW if most <= _FEW else weight.shape[1]
    if (key, kept) not in memory or not memory[key, kept][0].equal(weight):
        vectors = leading_vectors(weight.transpose(0, 1).flatten(1), kept)
        memory[key, kept] = weight.clone(), vectors.cpu()
    return memory[key, kept][1][:, :most]


def _largest_eigenpairs(gram: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return the `most` largest eigenvalues in rising order, and their eigenvectors.

    LAPACK finds a few of them in half the time of all, but only SciPy offers that.
    """
    if not gram.is_cpu or len(gram) < 8 * max(most, _FEW):
        values, vectors = torch.linalg.eigh(gram)
        return values[-most:], vectors[:, -most:]
    from scipy.linalg import eigh

    with _libraries().limit(limits=torch.get_num_threads(), user_api="blas"):
        values, vectors = eigh(gram.numpy(), subset_by_index=(len(gram) - most, len(gram) - 1))
    return torch.from_numpy(values), torch.from_numpy(vectors)


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
