"""A worker's room for one client at a time. A GPU has several, whose work runs side by side."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from fedpeel.training.replay import Replayer, ReplayPolicy
from fedpeel.training.streams import STREAMS
from fedpeel.trees import Tree


class Slot:
    """A set of modules for each variant and, on a GPU, a stream."""

    def __init__(self, device: torch.device, policy: ReplayPolicy) -> None:
        self._stream = STREAMS[device.type](device) if device.type in STREAMS else None
        self._policy = policy
        self.built: dict[Hashable, Reusable] = {}

    def reusable(self, variant: Hashable, build: Callable[[], nn.ModuleDict]) -> "Reusable":
        if variant not in self.built:
            replayer = Replayer(self._policy, self._stream) if self._stream else None
            self.built[variant] = Reusable(build(), replayer)
        return self.built[variant]

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._stream.active() if self._stream else nullcontext():
            yield

    def join(self) -> None:
        """Before anything that it has made is used elsewhere, or freed."""
        if self._stream:
            self._stream.join()


class Reusable:
    """Building a model takes longer than training a small client, so one serves them all."""

    def __init__(self, modules: nn.ModuleDict, replayer: Replayer | None) -> None:
        self.modules, self.replayer = modules, replayer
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
