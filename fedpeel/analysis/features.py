"""Collecting the input of every layer."""

import copy
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from fedpeel.analysis import pixels
from fedpeel.analysis.kinds import (
    CONVOLUTIONS,
    POOLS,
    global_pools,
    is_inside,
    kind,
    layers_of,
    side_branches,
)

_POOLS = {
    3: functional.adaptive_avg_pool1d,
    4: functional.adaptive_avg_pool2d,
    5: functional.adaptive_avg_pool3d,
}


class FeatureTap:
    """A context manager that collects each layer's pooled input while a model runs.

    The layers are convolutions, linear and recurrent layers, attention, and LayerNorm over tokens,
    in execution order. A layer is left out if it sees the raw input, or if it is not fed a row for
    every sample. A layer that is called twice is measured at its first call.

    Args:
        model: The model to watch.
        samples: Collect only this many samples, the first to pass. Default: all.
        chosen: State-dict keys. If given, only the layers that hold one of them are watched.
        pools: Whether a global pooling module counts as a layer.
        places: Pixel positions from `pixels.sampled`. If given, each row of the features is one of
            these pixels in a convolution's input, and nothing is pooled.
        without: Modules at the start of the model that are not to be watched.

    Example:
        >>> with FeatureTap(model) as tap:
        ...     model(inputs)
        >>> tap.features()["head"]
    """

    def __init__(
        self,
        model: nn.Module,
        samples: int | None = None,
        chosen: Collection[str] | None = None,
        pools: bool = False,
        places: Tensor | None = None,
        without: Collection[str] = (),
    ) -> None:
        self._model, self._samples, self._places = model, samples, places
        self._present: Tensor | None = None
        sides = side_branches(model)
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if name and not is_inside(name, sides)
        }
        self._layers = {
            name: module
            for name, module in layers_of(model).items()
            if (name in self._modules if chosen is None else _holds(name, chosen))
        }
        if pools:
            self._layers |= global_pools(model)
        self._modules |= self._layers
        for name in without:
            self._modules.pop(name, None)
            self._layers.pop(name, None)
        self._starts_raw = not without
        self._first: set[str] = set()
        self._chunks: dict[str, list[Tensor]] = {}
        self._called: set[str] = set()
        self._raw = True  # until a module with parameters has run on this batch
        self._batch = 0  # the size of this batch
        self._wanted = 0  # how many of its samples are collected
        self._seen = 0  # how many samples are collected, including those
        self._hooks = ExitStack()
        names = [name for name, _ in model.named_parameters()]
        self._has_class_token = any(name.endswith(("cls_token", "class_token")) for name in names)
        self._time_first = {
            inner
            for module in model.modules()
            if getattr(getattr(module, "self_attn", module), "batch_first", True) is False
            for inner in module.modules()
        }

    def fresh(self) -> Self:
        """Return a tap on the same layers that has collected nothing."""
        twin = copy.copy(self)
        twin._first, twin._chunks, twin._called = set(), {}, set()
        twin._seen, twin._hooks = 0, ExitStack()
        return twin

    def __enter__(self) -> Self:
        hook = self._hooks.enter_context
        hook(self._model.register_forward_pre_hook(self._begin, with_kwargs=True))
        for name, module in self._layers.items():
            hook(module.register_forward_pre_hook(partial(self._keep, name), with_kwargs=True))
        for name, module in self._modules.items():
            if list(module.parameters(recurse=False)):
                hook(module.register_forward_hook(partial(self._mark_processed, name)))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def features(self) -> dict[str, Tensor]:
        """Return a samples × features matrix for each layer."""
        rows = self._seen * (1 if self._places is None else self._places.shape[1])
        return {
            name: torch.cat(chunks)
            for name, chunks in self._chunks.items()
            if sum(map(len, chunks)) == rows
        }

    def left_out(self) -> list[str]:
        """Return the unmeasured modules that have a weight matrix, except the first to run."""
        first = (name.removesuffix(".base_layer") for name in self._first)
        covered = [*self.features(), *first]
        return [
            name
            for name, module in self._modules.items()
            if any(each.ndim > 1 for each in module.parameters(recurse=False))
            and not (isinstance(module, nn.Embedding) and not module.weight.requires_grad)
            and not (is_inside(name, covered) or list(module.children()))
        ]

    def _begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = _first_tensor(args, kwargs)
        self._raw = self._starts_raw
        self._batch = 0 if first is None else len(first)
        self._wanted = self._batch
        if self._samples:
            self._wanted = min(self._batch, self._samples - self._seen)
        self._seen += self._wanted
        self._called.clear()
        self._present = kwargs.get("attention_mask")

    def _mark_processed(self, name: str, *_: object) -> None:
        if self._raw:
            self._first.add(name)
        self._raw = False

    def _keep(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        inputs, again = _first_tensor(args, kwargs), name in self._called
        self._called.add(name)
        if self._raw or again or not self._wanted or inputs is None or inputs.is_nested:
            return
        if args and isinstance(args[0], PackedSequence):
            padded, lengths = pad_packed_sequence(args[0], batch_first=True)
            inputs = padded.sum(1) / lengths[:, None].to(padded.device)
        elif module in self._time_first and inputs.ndim == 3:
            inputs = inputs.transpose(0, 1)
        if len(inputs) != self._batch or (isinstance(module, nn.LayerNorm) and inputs.ndim != 3):
            return
        inputs = inputs.detach()[: self._wanted].float()
        if self._places is None:
            self._chunks.setdefault(name, []).append(self._pooled(module, inputs))
        elif issubclass(kind(module), CONVOLUTIONS) and inputs.ndim == self._places.shape[2] + 2:
            places = self._places[self._seen - self._wanted : self._seen]
            self._chunks.setdefault(name, []).append(pixels.features_at(inputs, places))

    def _pooled(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """Average a map down to 2×2 and flatten it by channel, or average a sequence's tokens."""
        if issubclass(kind(layer), (*CONVOLUTIONS, *POOLS)):
            pooled: Tensor = _POOLS[inputs.ndim](inputs, 2)
            return pooled.flatten(1)
        tokens = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        if self._present is not None and self._present.shape[1:] == tokens.shape[1:2]:
            present = self._present[: len(tokens), :, None].float()  # padding does not count
            return (tokens * present).sum(1) / present.sum(1).clamp(min=1)
        if self._has_class_token and tokens.shape[1] > 1:
            tokens = tokens[:, 1:]
        return tokens.mean(1)


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    for each in (*args, *kwargs.values()):
        if isinstance(each, Mapping | tuple):  # a PackedSequence begins with its data
            each = _first_tensor(tuple(each.values() if isinstance(each, Mapping) else each), {})
        if isinstance(each, Tensor):
            return each
    return None


def _holds(layer: str, tensors: Collection[str]) -> bool:
    return any(is_inside(name, [layer]) for name in tensors)
