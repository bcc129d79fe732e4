"""Skipping a model's frozen prefix whenever it is called on a batch whose outputs are known."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from fedpeel.models.parts import training_mode
from fedpeel.training import flops
from fedpeel.training.frozen.prefix import Prefix

_KNOWN = "fedpeel_known"


@dataclass(frozen=True)
class _Known:
    """The prefix's outputs for one batch, and the version of the inputs that gave them."""

    prefix: Prefix
    values: list[Tensor]
    version: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Become an empty tuple in a copy, so that copied inputs count as unknown."""
        return tuple, ()


def mark(inputs: Tensor, prefix: Prefix, values: list[Tensor]) -> None:
    """Attach the prefix's outputs to a batch's inputs. A changed or copied tensor has none."""
    vars(inputs)[_KNOWN] = _Known(prefix, values, inputs._version)


class Skipper:
    """Hooks that make one model skip its prefix on batches whose outputs are known.

    The model runs in full whenever the prefix is not exactly as it was found: after a new hook on
    one of its layers, in another mode, or with a changed attribute or weight.
    """

    def __init__(self, model: nn.Module, prefix: Prefix) -> None:
        self.prefix, self._modules = prefix, dict(model.named_modules())
        inner = [self._modules[name] for name in prefix.covered]
        outer = [
            module
            for name, module in self._modules.items()
            if name not in prefix.covered
            if not name or any(each.startswith(f"{name}.") for each in prefix.covered)
        ]
        tables: list[dict[Any, Any]] = [vars(each) for each in (*outer, *inner)]
        for each in inner:
            tables += [each._parameters, each._buffers, each._modules]
            tables += [each._forward_pre_hooks, each._forward_hooks]
        self._views = [table.values() for table in tables]
        self._found = []
        for enter_mode in (nn.Module.eval, training_mode):
            enter_mode(model)
            self._found.append(self._contents())
        self._parameters = list(nn.ModuleList(inner).parameters())
        self._buffers = [each for at in (*outer, *inner) for each in at.buffers(recurse=False)]
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self._weights = [each for each in (*self._parameters, *self._buffers) if id(each) in saved]
        self._buffers = [each for each in self._buffers if id(each) not in saved]
        self._versions: list[list[int]] = []
        self._skipping = ExitStack()
        model.register_forward_pre_hook(_Hook(self._begin), prepend=True)
        model.register_forward_hook(_Hook(self._end), always_call=True)

    def accept_all(self) -> None:
        """Record the current weights and buffers as those that the outputs were made with."""
        self._versions = [_versions(self._weights), _versions(self._buffers)]

    def accept_weights(self) -> None:
        """Record only the weights as current. A user's strategy loads them again every round."""
        self._versions[0] = _versions(self._weights)

    def is_as_found(self) -> bool:
        """Return whether the prefix is unchanged, so that its recorded outputs still hold."""
        now = self._contents()
        return (
            any(len(now) == len(then) and all(map(is_, now, then)) for then in self._found)
            and self._versions == [_versions(self._weights), _versions(self._buffers)]
            and not any(each.requires_grad for each in self._parameters)
        )

    def _contents(self) -> list[object]:
        return list(chain.from_iterable(self._views))

    def _begin(self, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        known: _Known | None = getattr(args[0], _KNOWN, None) if len(args) == 1 else None
        if not known or known.prefix is not self.prefix or known.version != args[0]._version:
            return None
        if args[0].requires_grad or not self.is_as_found():
            return None
        self._skipping.enter_context(self.prefix.skipping(self._modules, known.values))
        flops.count_as_done(self.prefix.flops * len(args[0]))
        return self.prefix.trimmed(args[0])

    def _end(self, *_: Any) -> None:
        self._skipping.close()


@dataclass
class _Hook:
    """A hook that a copy of the model does not inherit, since the copy may get other weights."""

    function: Callable[..., Any] | None

    def __call__(self, *args: Any) -> Any:
        return self.function(*args) if self.function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [each._version for each in tensors]
