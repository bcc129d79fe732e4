"""A worker's room for one client at a time. A GPU has several, whose work runs side by side."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from fedpeel.training.loops import Loops
from fedpeel.training.streams import STREAMS
from fedpeel.trees import Tree


class Slot:
    """A set of modules for each variant and, on a GPU, a stream."""

    def __init__(self, device: torch.device) -> None:
        self.stream = STREAMS[device.type](device) if device.type in STREAMS else None
        self.built: dict[Hashable, Reusable] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.stream.active() if self.stream else nullcontext():
            yield

    def join(self) -> None:
        """Before anything that it has made is used elsewhere, or freed."""
        if self.stream:
            self.stream.join()


class Reusable:
    """Building a model takes longer than training a small client, so one serves them all."""

    def __init__(self, modules: nn.ModuleDict, loops: Loops) -> None:
        self.modules, self.loops = modules, loops
        self._initial = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}
        self._trainable = {name: p.requires_grad for name, p in modules.named_parameters()}

    @torch.no_grad()
    def reset(self, stored: Tree) -> nn.ModuleDict:
        own = {
            f"{module}.{name}": stored[module][name] for module in stored for name in stored[module]
        }
        for name, tensor in self._tensors().items():
            tensor.copy_(own.get(name, self._initial[name]))
        for name, parameter in self.modules.named_parameters():
            parameter.requires_grad_(self._trainable[name]).grad = None
        return self.modules.train()

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict([*self.modules.named_parameters(), *self.modules.named_buffers()])
