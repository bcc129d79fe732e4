"""Counting the floating-point operations of passes over a client's data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fedpeel.training.tracing import Observer

if TYPE_CHECKING:
    from fedpeel.training.batches import Batch


class FlopMeter:
    """Adds up what torch's FLOP counter knows: convolutions, matrix products and attention.

    Watching every operation would slow training, so a pass watches its first batch of each size
    and counts later ones as the same.
    """

    def __init__(self) -> None:
        self._regular = self._occasional = 0
        self._watching: _Counter | None = None

    @property
    def total(self) -> int:
        return self._regular + self._occasional

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Count this block by itself, and not as a part of every batch."""
        with _Counter() as counter:
            yield
        self._occasional += counter.flops
        if self._watching:
            self._watching.flops -= counter.flops

    def watching(self, batches: Iterator["Batch"], known: dict[int, int]) -> Iterator["Batch"]:
        """Yield the batches, and count what the caller does with each."""
        for batch in batches:
            with self.batch(len(batch.labels), known):
                yield batch

    @contextmanager
    def batch(self, size: int, known: dict[int, int]) -> Iterator[None]:
        """Count the work on one batch. `known` is what earlier ones cost, by size."""
        if self._watching:  # a pass inside a watched step is part of that step
            yield
        elif size in known:
            before = self._regular
            yield
            self._regular = before + known[size]
        else:
            self._watching = counter = _Counter()
            try:
                with counter:
                    yield
            finally:
                self._watching = None
                self._regular += counter.flops
            known[size] = counter.flops


class _Counter(Observer):
    """Unlike `FlopCounterMode` it decomposes nothing, so the step stays the same."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func._overloadpacket is torch.ops.aten.convolution_backward:
            self.flops += _convolution_backward(*args)
        elif formula := flop_registry.get(func._overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)


def _convolution_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *others: Any) -> int:
    """Each gradient costs a forward pass. torch's formula overlooks groups in the weight's."""
    transposed, wanted = others[4], others[-1]
    forward = 2 * (inputs if transposed else gradient).numel() * weight.shape[1:].numel()
    return forward * int(sum(wanted[:2]))
