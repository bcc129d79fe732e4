"""Collecting the input of every convolution and linear layer."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = {
    3: functional.adaptive_avg_pool1d,
    4: functional.adaptive_avg_pool2d,
    5: functional.adaptive_avg_pool3d,
}


class FeatureTap:
    """Keeps each layer's pooled input for the first `samples` samples that pass through a model.

    Layers come in execution order. The first one sees the raw input and is left out, and a layer
    that is called twice counts once, at its first call. A module of your own counts as a layer if
    it has a `weight` and names that layer's class in an attribute `stands_for`.

        with FeatureTap(model) as tap:
            model(inputs)
        tap.features()
    """

    def __init__(self, model: nn.Module, samples: int | None = None) -> None:
        self._model, self._samples = model, samples
        self._chunks: dict[str, list[Tensor]] = {}
        self._called: set[str] = set()
        self._handles: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        self._handles = [self._model.register_forward_pre_hook(lambda *_: self._called.clear())]
        for name, module in self._model.named_modules():
            if issubclass(_kind(module), _LAYERS) or any(
                True for _ in module.parameters(recurse=False)
            ):
                self._handles.append(module.register_forward_pre_hook(partial(self._keep, name)))
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()

    def features(self) -> dict[str, Tensor]:
        """A samples × features matrix for each layer."""
        return {name: torch.cat(chunks) for name, chunks in self._chunks.items()}

    def _keep(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if module is self._model:
            return
        raw, again = not self._called, name in self._called
        self._called.add(name)
        if raw or again or not inputs or not issubclass(_kind(module), _LAYERS):
            return
        chunks = self._chunks.setdefault(name, [])
        room = None if self._samples is None else self._samples - sum(map(len, chunks))
        if room != 0:
            chunks.append(_pooled(module, inputs[0].detach()[:room].float()))


def _kind(module: nn.Module) -> type:
    return getattr(module, "stands_for", type(module))


def _pooled(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Maps are averaged to 2×2 and flattened channel by channel; tokens are averaged."""
    if issubclass(_kind(layer), nn.Linear):
        return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1)
    pooled: Tensor = _POOLS[inputs.ndim](inputs, 2)
    return pooled.flatten(1)
