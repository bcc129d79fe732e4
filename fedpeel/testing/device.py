"""A device that computes on the CPU but, like CUDA, refuses to mix with CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv"}


@contextmanager
def stand_in_device() -> Iterator[str]:
    _start()
    with _SinglePrecision():
        yield "lazy"


@cache
def _start() -> None:
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


class _SinglePrecision(TorchFunctionMode):
    """torch's lazy device makes a double of `0.1 * loss`, as no real one does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in _ARITHMETIC and len(args) == 2:
            tensor, number = args
            lone = isinstance(tensor, Tensor) and tensor.device.type == "lazy" and not tensor.ndim
            if lone and tensor.is_floating_point() and isinstance(number, float):
                args = tensor, torch.tensor(number, dtype=tensor.dtype).to(tensor.device)
        return func(*args, **(kwargs or {}))
