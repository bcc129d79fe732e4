"""Counting the floating-point operations (FLOPs) of a client's work."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry

from fedpeel.training.tracing import Observer

_COSTLY = re.compile(
    "fft|trilinear|rnn(?!_flatten)|attention|transformer|conv|mm$|linalg_(?!vec|check)"
)


class FlopMeter:
    """Adds up the FLOPs of convolutions, matrix products, attention and recurrent layers.

    Watching every operation would slow training. So a pass watches its first batch of each size,
    and assumes that later batches of that size cost the same.
    """

    def __init__(self) -> None:
        self._regular = 0
        self._occasional = 0
        self._watching: _Counter | None = None
        self.uncounted: set[str] = set()
        """The names of costly operations that were seen, but have no formula here."""

    @property
    def total(self) -> int:
        return self._regular + self._occasional

    def add(self, flops: int) -> None:
        """Add FLOPs that were counted in some other way."""
        self._occasional += flops

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Count the block's work once, and not as part of what every batch costs."""
        with _Counter(self.uncounted) as counter:
            yield
        self._occasional += counter.flops
        if self._watching:
            self._watching.flops -= counter.flops

    @contextmanager
    def batch(self, size: int, known: dict[int, int]) -> Iterator[None]:
        """Count the work on one batch. `known` holds the costs by size, and gains a missing one."""
        if self._watching:  # a pass inside a watched step is part of that step
            yield
        elif size in known:
            before = self._regular
            yield
            self._regular = before + known[size]
        else:
            self._watching = counter = _Counter(self.uncounted)
            try:
                with counter:
                    yield
            finally:
                self._watching = None
                self._regular += counter.flops
            known[size] = counter.flops


def count_as_done(flops: int) -> None:
    """Count work that a cache made unnecessary, so that FLOPs do not depend on the cache."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, _Counter):
            mode.flops += flops


class _Counter(Observer):
    """Counts each operation. Unlike `FlopCounterMode` it decomposes none, so results stay equal."""

    def __init__(self, uncounted: set[str]) -> None:
        super().__init__()
        self.flops, self._uncounted = 0, uncounted

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = func._overloadpacket.__name__
        if own := _FORMULAS.get(name):
            self.flops += own(*args)
        elif formula := flop_registry.get(func._overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif _is_costly(func.namespace, name):
            self._uncounted.add(name.strip("_").removesuffix("_backward"))


@cache
def _is_costly(namespace: str, name: str) -> bool:
    return namespace not in ("aten", "prim", "prims", "profiler") or bool(_COSTLY.search(name))


def _convolution_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *others: Any) -> int:
    """Return one forward pass's FLOPs for each gradient that is wanted.

    torch's own formula overlooks groups in the weight's gradient.
    """
    transposed, wanted = others[4], others[-1]
    forward = 2 * (inputs if transposed else gradient).numel() * weight.shape[1:].numel()
    return forward * int(sum(wanted[:2]))


def _recurrent(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    """Return the FLOPs of applying each matrix once to each time step of each sample."""
    return 2 * inputs.shape[:-1].numel() * sum(each.numel() for each in weights if each.ndim > 1)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


# A backward pass costs two forward ones. Fused attention also computes its scores again.
_FORMULAS: dict[str, Callable[..., int]] = {
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer": lambda x, *rest: _recurrent(x, rest[:2]),
    "mkldnn_rnn_layer_backward": lambda x, *rest: 2 * _recurrent(x, rest[:2]),
    "_cudnn_rnn": lambda x, weights, *_: _recurrent(x, weights),
    "_cudnn_rnn_backward": lambda x, weights, *_: 2 * _recurrent(x, weights),
    "_scaled_dot_product_flash_attention_for_cpu": lambda *given: _attention(*given[:3]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        lambda *given: 5 * _attention(*given[1:4]) // 2
    ),
    "mv": lambda matrix, *_: 2 * matrix.numel(),
    "addmv": lambda _, matrix, *__: 2 * matrix.numel(),
}
