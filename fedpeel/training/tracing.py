"""Watching the operations of a step, to see whether a replay would do the same."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fedpeel.randomness import host_generators

REBINDS = "replaces a tensor by a new one instead of changing it in place"
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Observer(TorchDispatchMode):
    """A context that sees each operation below autograd, including those of the backward pass.

    It changes no operation, but under it autograd adds gradients out of place. On feature maps of
    one pixel that can give other strides, hence other kernels and other last bits.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler in the first step, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.observe(func, args, kwargs or {}, result)
        return result


class Trace(Observer):
    """The operations of one step, and the first `obstacle` that keeps a graph from holding it."""

    def __init__(self, device: torch.device, follows_memory: bool = False) -> None:
        super().__init__()
        self._follows_memory = follows_memory
        self._made: set[int] = set()
        self._given: dict[int, torch.UntypedStorage] = {}
        """The storages that the step used but did not make. Holding them keeps addresses unique."""
        self.operations: list[Any] = []
        self.numbers: list[Any] = []
        """The Python numbers that the operations got. A graph fixes them at capture."""
        self.obstacle = ""
        self._on_host = device.type == "cpu"

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace the block, and also notice if it draws random numbers in Python or NumPy."""
        before = host_generators()
        with self:
            yield
        if host_generators() != before:
            self.obstacle = self.obstacle or "draws random numbers in Python or NumPy"

    def difference_from(self, earlier: "Trace") -> str:
        """Return why a graph of the earlier step could not stand for this one, or ""."""
        if (self.operations, self.numbers) != (earlier.operations, earlier.numbers):
            return "differs from the one before it"
        return REBINDS if self._given.keys() != earlier._given.keys() else ""

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = list(flattened([*args, *kwargs.values()]))
        # Whether autograd adds a `detach` depends on who else holds the tensor.
        if func is not _aten.detach.default:
            self.operations.append(func)
        self.numbers += [each for each in given if isinstance(each, int | float)]
        if self._follows_memory:
            self._follow([] if func is _aten.lift_fresh.default else given, flattened([result]))
        if not self.obstacle and (problem := self._problem(func, args, given, result)):
            self.obstacle = f"{problem} ({func.overloadpacket.__name__})"

    def _follow(self, given: Iterable[Any], results: Iterable[Any]) -> None:
        self._given |= {at: own for at, own in storages(given).items() if at not in self._made}
        self._made |= storages(results).keys() - self._given.keys()

    def _problem(self, func: Any, args: Any, given: list[Any], result: Any) -> str:
        """Return why a graph cannot hold this operation, or "" if it can."""
        if func.overloadpacket in _INDEXING:
            masked = any(each is not None and each.dtype == torch.bool for each in args[1])
            # Writing one value through a mask needs no count of its entries, so a graph can.
            if masked and (func.overloadpacket is _aten.index or args[2].ndim):
                return "indexes by a mask"
        elif _WAITING.intersection(func.tags):
            return "reads a value back from the device"
        tensors = [each for each in (*given, *flattened([result])) if isinstance(each, Tensor)]
        if func is _aten.lift_fresh.default:
            is_number = result.is_cpu and result.ndim == 0
            return "" if is_number else "makes a tensor from Python's values"
        if self._on_host or not (hosted := [each for each in tensors if each.is_cpu]):
            return ""
        # A single number on the host may go into an operation on the device.
        copies = func.overloadpacket in (_aten._to_copy, _aten.copy_)
        crosses = copies or len(hosted) == len(tensors) or any(each.ndim for each in hosted)
        return "works on the CPU" if crosses else ""


def flattened(values: Any) -> Iterator[Any]:
    """Yield the values, with nested lists and tuples opened."""
    for value in values:
        yield from flattened(value) if isinstance(value, list | tuple) else [value]


def storages(values: Iterable[Any]) -> dict[int, torch.UntypedStorage]:
    """Return the memory of the tensors among the values, by its identity."""
    dense = (each for each in values if isinstance(each, Tensor) and not each.is_sparse)
    return {storage._cdata: storage for storage in map(Tensor.untyped_storage, dense)}
