"""A worker's room for one client at a time. A GPU has several, whose work runs side by side."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from fedpeel.models.origins import Origins
from fedpeel.training.loops import Loops
from fedpeel.training.streams import STREAMS
from fedpeel.trees import Tree, unchanged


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
        self._start = self._initial
        self._trainable = {name: p.requires_grad for name, p in modules.named_parameters()}

    @torch.no_grad()
    def reset(self, stored: Tree) -> nn.ModuleDict:
        own = {
            f"{module}.{name}": stored[module][name] for module in stored for name in stored[module]
        }
        self._start = self._initial | own
        for name, tensor in self._tensors().items():
            tensor.copy_(self._start[name])
        for name, parameter in self.modules.named_parameters():
            parameter.requires_grad_(self._trainable[name]).grad = None
        return self.modules.train()

    def changed_frozen(self) -> str | None:
        """A frozen parameter that is not as `reset` left it."""
        if not (frozen := Origins.of(self.modules).frozen):
            return None
        own = {name: each for name, each in self.modules.named_parameters() if name in frozen}
        changed = own.keys() - unchanged(own, self._start)
        return min(changed).partition(".")[2] if changed else None

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict([*self.modules.named_parameters(), *self.modules.named_buffers()])
