"""Holds complex weights as pairs of real numbers, which every method and protection suits."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn


def hold_as_pairs(network: nn.Module) -> None:
    """Give each complex tensor a last axis of 2 in the state dict. Its layer sees it as before."""
    pairs: dict[Tensor, Tensor] = {}
    for layer in network.modules():
        names = []
        held: Any
        for held in (layer._parameters, layer._buffers):
            for name, tensor in held.items():
                if tensor is not None and tensor.is_complex():
                    held[name] = pairs.setdefault(tensor, _pair(tensor))  # tied ones stay tied
                    names.append(name)
        if names:
            plain: Any = type(layer)
            layer.__class__ = _viewing(plain, tuple(names))
            layer.register_load_state_dict_pre_hook(_load_as_pairs)


def as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _pair(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.detach().resolve_conj()).clone()
    return nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real


@cache
def _viewing(cls: type, names: tuple[str, ...]) -> type:
    views = {name: property(partial(_as_complex, name)) for name in names}
    return type(cls.__name__, (cls,), views)


def _as_complex(name: str, layer: nn.Module) -> Any:
    tensor: Any = nn.Module.__getattr__(layer, name)
    return tensor if tensor.is_complex() else torch.view_as_complex(tensor.contiguous())


def _load_as_pairs(layer: nn.Module, given: dict[str, Tensor], *_: Any) -> None:
    given.update({name: as_pairs(tensor) for name, tensor in given.items()})
