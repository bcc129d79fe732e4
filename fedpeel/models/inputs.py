"""Making a batch what a network takes: several tensors, or another precision."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WIDENED = "The model's 16-bit weights are trained and sent as float32. See precision=bf16."
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Part(NamedTuple):
    """One of the tensors that a sample holds one after another. A tuple's have no names."""

    name: str
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class _Split:
    parts: Sequence[Part]
    spread: bool
    """Whether each is an argument of its own."""

    def __call__(self, network: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        widths = [part.shape.numel() for part in self.parts]
        if kwargs or len(args) != 1 or getattr(args[0], "shape", ())[1:] != (sum(widths),):
            return None  # its user calls it as it was written
        tensors = tuple(
            flat.reshape(-1, *part.shape).to(part.dtype)
            for part, flat in zip(self.parts, args[0].split(widths, 1), strict=True)
        )
        if not self.parts[0].name:
            return tensors if self.spread else (tensors,), {}
        named = {part.name: tensor for part, tensor in zip(self.parts, tensors, strict=True)}
        return ((), named) if self.spread else ((named,), {})


def expect_parts(network: nn.Module, parts: Sequence[Part]) -> None:
    """As arguments where `forward` has them, and else as one dict or tuple."""
    names = [part.name for part in parts]
    args, kwargs = ((), dict.fromkeys(names)) if all(names) else (names, {})
    try:
        spread = bool(inspect.signature(network.forward).bind(*args, **kwargs))
    except TypeError:
        spread = False
    network.register_forward_pre_hook(_Split(parts, spread), with_kwargs=True, prepend=True)


def suit_precision(network: nn.Module) -> bool:
    """For a network that fails on float32 inputs. False: that is not for its weights.

    Steps and averages of 16-bit weights would mostly be lost to rounding.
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
