"""A model's frozen first layers, its prefix: recording their outputs, and running without them.

The model's own `forward` still runs. A skipped module returns its recorded output if the rest of
the model needs that output, and NaN otherwise.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

INPUT = -1


class Cut(NamedTuple):
    """A tensor that passes between modules, with a row for each sample."""

    module: str
    leaf: int
    """The tensor's position among the module's outputs, or `INPUT` for the first argument."""
    shape: tuple[int, ...]
    """The shape of one sample's row."""
    dtype: torch.dtype
    layout: torch.memory_format

    @classmethod
    def of(cls, module: str, leaf: int, tensor: Tensor) -> Self:
        last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        layout = torch.channels_last if last else torch.contiguous_format
        return cls(module, leaf, tuple(tensor.shape[1:]), tensor.dtype, layout)


class Output(NamedTuple):
    """The structure of what a skipped module returns."""

    structure: TreeSpec
    leaves: tuple[Cut | None, ...]


class _RecordedError(Exception):
    """Raised to end a forward pass early, once every wanted tensor is recorded."""


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first layers of a model, whose output for a sample never changes."""

    skipped: dict[str, Output]
    """The prefix's outermost modules by name, each with what it returns."""
    kept: tuple[Cut, ...]
    """The tensors that the rest of the model needs."""
    covered: frozenset[str]
    """The names of all modules in the prefix, including nested ones."""
    flops: int = 0
    """The FLOPs that the prefix takes for one sample."""
    dense: bool = False
    """Whether each NaN has its own memory, which a `forward` that works in place needs."""
    trims: bool = False
    """Whether one pixel of each image is enough, since only the prefix reads the images."""

    @property
    def bytes(self) -> int:
        """The size of the `kept` tensors for one sample."""
        return sum(torch.Size(cut.shape).numel() * cut.dtype.itemsize for cut in self.kept)

    def trimmed(self, inputs: Tensor) -> Tensor:
        """Return what the model is given while it skips the prefix."""
        return inputs[..., :1, :1] if self.trims else inputs

    def record(self, model: nn.Module, inputs: Tensor) -> list[Tensor] | None:
        """Return the `kept` tensors for these inputs, or None if the pass misses one of them."""
        found: dict[Cut, Tensor] = {}

        def keep(cut: Cut, _: nn.Module, args: Any, output: Any = None) -> None:
            found[cut] = (args[0] if cut.leaf == INPUT else tree_leaves(output)[cut.leaf]).clone()
            if len(found) == len(self.kept):
                raise _RecordedError

        with ExitStack() as hooks, suppress(_RecordedError), torch.no_grad():
            for cut in self.kept:
                module, hook = model.get_submodule(cut.module), partial(keep, cut)
                if cut.leaf == INPUT:
                    hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
                else:
                    hooks.enter_context(module.register_forward_hook(hook))
            model(inputs.clone())
        if all(cut in found and found[cut].shape == (len(inputs), *cut.shape) for cut in self.kept):
            return [found[cut] for cut in self.kept]
        return None

    @contextmanager
    def skipping(self, modules: dict[str, nn.Module], values: Sequence[Tensor]) -> Iterator[None]:
        """Within the block the model runs on these values of `kept`, and skips the prefix."""
        given = dict(zip(self.kept, values, strict=True))

        def tensor(cut: Cut) -> Tensor:
            if cut in given:
                return given[cut].clone(memory_format=cut.layout)  # the model may write into it
            shape, device = (len(values[0]), *cut.shape), values[0].device
            nan = torch.full((), torch.nan, dtype=cut.dtype, device=device).expand(shape)
            return nan.contiguous(memory_format=cut.layout) if self.dense else nan

        def forward_of(output: Output) -> Callable[..., Any]:
            return lambda *_, **__: tree_unflatten(
                [None if cut is None else tensor(cut) for cut in output.leaves], output.structure
            )

        def feed(cut: Cut, _: nn.Module, args: Any) -> tuple[Any, ...]:
            return tensor(cut), *args[1:]

        with ExitStack() as undo:
            for name, output in self.skipped.items():
                vars(modules[name])["forward"] = forward_of(output)
                undo.callback(vars(modules[name]).pop, "forward")
            for cut in (cut for cut in self.kept if cut.leaf == INPUT):
                module, hook = modules[cut.module], partial(feed, cut)
                undo.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            yield
