"""Adapting a batch to what a network takes: several tensors, or another precision."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WIDENED = "The model's 16-bit weights are trained and sent as float32. See precision=bf16."
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Part(NamedTuple):
    """One of several input tensors that a sample stores end to end. Only a dict's have names."""

    name: str
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class _Split:
    """A forward pre-hook that cuts a flat batch into its parts."""

    parts: Sequence[Part]
    spread: bool
    """Whether each part is an argument of its own, and not an item of one dict or tuple."""

    def __call__(self, network: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        widths = [part.shape.numel() for part in self.parts]
        if kwargs or len(args) != 1 or getattr(args[0], "shape", ())[1:] != (sum(widths),):
            return None  # the caller passes the parts separately already
        tensors = tuple(
            flat.reshape(-1, *part.shape).to(part.dtype)
            for part, flat in zip(self.parts, args[0].split(widths, 1), strict=True)
        )
        if not self.parts[0].name:
            return tensors if self.spread else (tensors,), {}
        named = {part.name: tensor for part, tensor in zip(self.parts, tensors, strict=True)}
        return ((), named) if self.spread else ((named,), {})


def expect_parts(network: nn.Module, parts: Sequence[Part]) -> None:
    """Make the network take flat batches that hold these parts.

    The parts become separate arguments if `forward` declares them, and else one dict or tuple.
    """
    names = [part.name for part in parts]
    args, kwargs = ((), dict.fromkeys(names)) if all(names) else (names, {})
    try:
        spread = bool(inspect.signature(network.forward).bind(*args, **kwargs))
    except TypeError:
        spread = False
    network.register_forward_pre_hook(_Split(parts, spread), with_kwargs=True, prepend=True)


def suit_precision(network: nn.Module) -> bool:
    """Adapt a network with 16-bit or 64-bit weights to float32 inputs. Return False for others.

    16-bit weights become float32, because steps and averages would mostly be lost to rounding.
    float64 weights stay, and the inputs and outputs are converted.
    """
    dtypes = {each.dtype for each in network.parameters()}
    if dtypes & {torch.float16, torch.bfloat16}:
        vars(network.float())["fedpeel_precision"] = _WIDENED
    elif torch.float64 in dtypes:
        network.double().register_forward_pre_hook(_doubled, with_kwargs=True)
        network.register_forward_hook(_single)
    return bool(dtypes & {torch.float16, torch.bfloat16, torch.float64})


def _doubled(network: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    def doubled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: doubled(each) for key, each in value.items()}
        if isinstance(value, tuple):
            return tuple(map(doubled, value))
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    return doubled((args, kwargs))


def _single(network: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.float()
