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
    """Keeps each layer's pooled input for the first `samples` samples that pass through a model.

    The layers are convolutions, linear and recurrent layers, attention, and LayerNorm over tokens,
    in execution order. One that sees the raw input is left out, and so is one that is not fed a
    row for every sample. One that is called twice counts once, at its first call. With `chosen`,
    only those count that hold one of these tensors. With `pools`, a global pooling is a layer too.
    With `places`, from `pixels.sampled`, the rows are those pixels of a convolution's input.
    `without` names modules at the model's start that are not to be watched.

        with FeatureTap(model) as tap:
            model(inputs)
        tap.features()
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
        self._layers |= global_pools(model) if pools else {}
        self._modules |= self._layers
        for name in without:
            self._modules.pop(name, None)
            self._layers.pop(name, None)
        self._starts_raw = not without
        self._first: set[str] = set()
        self._chunks: dict[str, list[Tensor]] = {}
        self._called: set[str] = set()
        self._raw, self._batch, self._wanted, self._seen = True, 0, 0, 0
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
        """A samples × features matrix for each layer."""
        rows = self._seen * (1 if self._places is None else self._places.shape[1])
        return {
            name: torch.cat(chunks)
            for name, chunks in self._chunks.items()
            if sum(map(len, chunks)) == rows
        }

    def left_out(self) -> list[str]:
        """The modules with a weight matrix that have no features, but for the first that runs."""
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
        self._raw, self._batch = self._starts_raw, 0 if first is None else len(first)
        self._wanted = min(self._batch, (self._samples or self._seen + self._batch) - self._seen)
        self._seen += self._wanted
        self._called.clear()
        self._present = kwargs.get("attention_mask")

    def _mark_processed(self, name: str, *_: object) -> None:
        self._first.update([name] * self._raw)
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
        """Maps are averaged to 2×2 and flattened channel by channel; sequences are averaged."""
        if issubclass(kind(layer), (*CONVOLUTIONS, *POOLS)):
            pooled: Tensor = _POOLS[inputs.ndim](inputs, 2)
            return pooled.flatten(1)
        tokens = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        if self._present is not None and self._present.shape[1:] == tokens.shape[1:2]:
            present = self._present[: len(tokens), :, None].float()  # padding is no part of a text
            return (tokens * present).sum(1) / present.sum(1).clamp(min=1)
        return tokens[:, int(self._has_class_token and tokens.shape[1] > 1) :].mean(1)


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    for each in (*args, *kwargs.values()):
        if isinstance(each, Mapping | tuple):  # a PackedSequence begins with its data
            each = _first_tensor(tuple(each.values() if isinstance(each, Mapping) else each), {})
        if isinstance(each, Tensor):
            return each
    return None


def _holds(layer: str, tensors: Collection[str]) -> bool:
    return any(is_inside(name, [layer]) for name in tensors)
