"""Matrix products through oneDNN, on processors where torch's usual library holds back.

On an AMD EPYC with AVX-512, MKL multiplies at half oneDNN's speed. Elsewhere nothing changes.
The choice follows from the processor and torch alone, so a run and its resume make the same one.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fedpeel.training.hardware import processor

_TESTED_ON = ("2.6.", "2.14.")  # torch has no public way to these kernels
_LEAST_WORK = 2**20  # multiplications, below which the detour costs more than it saves


def mkl_holds_back() -> bool:
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    tested = torch.__version__.startswith(_TESTED_ON)
    return bool(both) and tested and processor() == ("AMD", "AVX512")


@contextmanager
def through_onednn() -> Iterator[None]:
    """The kernels are replaced below autograd, so any model and its gradients get them."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        yield


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _is_worth_it(left, right):
        return _linear(left, right, None)
    return torch.mm(left, right, out=left.new_empty(0))


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    plain = not factors and bias.shape == right.shape[1:] and bias.dtype == right.dtype
    if plain and _is_worth_it(left, right):
        return _linear(left, right, bias.contiguous())
    return torch.addmm(bias, left, right, **factors, out=left.new_empty(0))


def _is_worth_it(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == len(right)
        and left.numel() * right.shape[1] > _LEAST_WORK
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def _linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        left, right.T, bias, "none", [], ""
    )
    return product
