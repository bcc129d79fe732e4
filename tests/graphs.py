"""Graphs without a GPU: a step's operations are recorded once, and replayed without its Python.

As with CUDA's, capturing changes no tensor, and a replay reads and writes the very memory that the
capture saw. Whatever Python decided meanwhile stays decided.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fedpeel.testing.device import mapped
from fedpeel.training.streams import STREAMS, Replay
from fedpeel.training.tracing import Observer, flattened


@contextmanager
def stand_in_graphs(device: str = "cpu") -> Iterator[Counter[str]]:
    """Give the device streams and graphs, and yield the counts of `captures` and `replays`."""
    with patch.dict(STREAMS, {device: lambda _: _Stream()}), counting_graphs(device) as counts:
        yield counts


@contextmanager
def altered_streams(device: str, **changes: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of a device's streams, real or not. Each change gets the old method first."""
    make = STREAMS[device]

    def altered(device: torch.device) -> Any:
        stream = make(device)
        for name, change in changes.items():
            setattr(stream, name, partial(change, getattr(stream, name)))
        return stream

    with patch.dict(STREAMS, {device: altered}):
        yield


@contextmanager
def counting_graphs(device: str) -> Iterator[Counter[str]]:
    """Yield the counts of `captures` and `replays` on a device's streams, real or not."""
    counts: Counter[str] = Counter()

    def capture(real: Callable[..., Replay], step: Callable[[], None]) -> Replay:
        replay = real(step)
        counts["captures"] += 1

        def counted() -> None:
            counts["replays"] += 1
            replay()

        return counted

    with altered_streams(device, capture=capture):
        yield counts


class _Stream:
    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def join(self) -> None:
        pass

    def free_memory(self) -> int:
        return 2**40

    def empty_cache(self) -> None:
        pass

    def capture(self, step: Callable[[], None]) -> Replay:
        recorder = _Recorder()
        try:
            with torch.random.fork_rng([]), recorder:
                step()
        finally:
            recorder.undo()
        return recorder.replay


class _Recorder(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, Any]] = []
        self._before: dict[int, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        for each in flattened([*args, *(kwargs or {}).values()]):
            if (
                isinstance(each, Tensor)
                and (memory := _memory(each)).data_ptr() not in self._before
            ):
                self._before[memory.data_ptr()] = memory, memory.clone()
        # Aliases, since the step may go on to reshape a tensor in place.
        given = (
            mapped(Tensor.detach, args),
            {at: mapped(Tensor.detach, kwargs[at]) for at in kwargs or {}},
        )
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._calls.append((func, *given, mapped(Tensor.detach, result)))
        return result

    def undo(self) -> None:
        for memory, content in self._before.values():
            memory.copy_(content)
        self._before.clear()

    @torch.no_grad()
    def replay(self) -> None:
        for func, args, kwargs, kept in self._calls:
            result = func(*args, **kwargs)
            for old, new in zip(flattened([kept]), flattened([result]), strict=True):
                if isinstance(old, Tensor) and _memory(old).data_ptr() != _memory(new).data_ptr():
                    _memory(old).copy_(_memory(new))


def _memory(tensor: Tensor) -> Any:
    """Return a tensor's storage, also for a tensor on the stand-in device."""
    return getattr(tensor, "on_cpu", tensor).untyped_storage()
