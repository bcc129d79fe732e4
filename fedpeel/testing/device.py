"""A stand-in device that computes on the CPU but, like CUDA, refuses to mix with CPU tensors.

Its tensors wrap CPU tensors. They use the name of torch's lazy device, so that autograd accepts
them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedpeel.precision import WITHOUT_FLOAT64
from fedpeel.training.tracing import Observer, flattened

_NAME = "lazy"
_CROSSING = ("copy_", "_foreach_copy_", "_to_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@contextmanager
def stand_in_device() -> Iterator[str]:
    """Enable the stand-in device, and yield its name."""
    _start()
    with _Arrivals():
        yield _NAME


@cache
def _start() -> None:
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


class _Away(Tensor):
    """A tensor on the stand-in device."""

    on_cpu: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, inner: Tensor) -> "_Away":
        away: _Away = Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=torch.device(_NAME),
        )
        away.on_cpu = inner
        return away

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(func, args, kwargs or {})

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if hasattr(self, "_is_param") else copy


class _Arrivals(Observer):
    """Intercepts the calls that create a tensor on the device from none that is there already."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default and args[0].device.type == _NAME:
            return _Away(args[0].cpu())  # what `torch.tensor` makes
        plain = _Away not in types and "device" not in (kwargs or {})
        return func(*args, **(kwargs or {})) if plain else _run(func, args, kwargs or {})


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on the wrapped CPU tensors, after checking that it mixes no devices."""
    name = func.overloadpacket.__name__
    tensors = [each for each in flattened([*args, *kwargs.values()]) if isinstance(each, Tensor)]
    away = any(isinstance(each, _Away) for each in tensors)
    # CUDA accepts CPU tensors as single numbers, as indices, and in copies between devices.
    if name in _INDEXING:
        bound = [args[0], *args[2:3]]
    elif name in _CROSSING:
        bound = []
    else:
        bound = tensors
    written = args[:1] if func._schema.is_mutable and name not in _CROSSING else ()
    strangers = [each for each in bound if each.ndim] + list(flattened(written))
    if away and not all(isinstance(each, _Away) for each in strangers):
        raise RuntimeError(f"{name} got tensors on two devices, {_NAME} and cpu")
    if kwargs.get("device") is not None:
        away = torch.device(kwargs["device"]).type == _NAME
        kwargs = kwargs | {"device": "cpu"}
    inner = mapped(lambda each: getattr(each, "on_cpu", each), [args, [*kwargs.values()]])
    result = func(*inner[0], **dict(zip(kwargs, inner[1], strict=True)))
    if away and _NAME in WITHOUT_FLOAT64 and getattr(result, "dtype", None) == torch.float64:
        raise TypeError(f"{name} asks {_NAME} for float64")
    if name.endswith("_") and result is not None:
        return args[0]
    return mapped(_Away, result) if away else result


def mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `change` applied to each tensor in its lists and tuples.

    torch's pytree functions could do this, but would take as long as the operation itself.
    """
    if isinstance(value, list | tuple):
        return type(value)([mapped(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value
