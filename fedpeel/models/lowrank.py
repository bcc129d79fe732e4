"""Linear and convolutional layers that hold two thin factors in place of their weight."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.parts import Layers, select

_CONVOLUTIONS: dict[type, Any] = {
    nn.Conv1d: functional.conv1d,
    nn.Conv2d: functional.conv2d,
    nn.Conv3d: functional.conv3d,
}


def split(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight's two factors √S·Vᵀ and U·√S at full rank, largest singular values first.

    A k×k convolution is unfolded to (c_out·k) × (c_in·k), so its factors run as k×1 and then 1×k.
    """
    kernel = weight.shape[2:]
    matrix = weight.movedim(-1, 1).flatten(0, 1).flatten(1) if kernel else weight
    u, values, vt = torch.linalg.svd(matrix.detach(), full_matrices=False)
    first, second = values.sqrt()[:, None] * vt, u * values.sqrt()
    if not kernel:
        return first, second
    first_shape, second_shape = _factor_shapes(weight.shape, len(values))
    second = second.reshape(len(weight), kernel[-1], -1).transpose(1, 2)
    return first.reshape(first_shape), second.reshape(second_shape)


def product(first: Tensor, second: Tensor) -> Tensor:
    """Return the weight that two factors stand for."""
    if first.ndim == 2:
        return second @ first
    return torch.einsum("ork,ri...->oi...k", second.flatten(2), first.squeeze(-1))


def compress(tensor: Tensor, energy: float) -> dict[str, Tensor]:
    """Return the thinnest two factors that keep the share `energy` of the tensor's squared norm.

    If the factors would not be smaller, return the tensor itself under the key `whole`.
    """
    if tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.isfinite().all():
        return {"whole": tensor}
    first, second = split(tensor.flatten(1))
    kept = first.square().sum(1).square().cumsum(0)
    rank = 1 + int((kept < energy * kept[-1]).sum())
    if rank * (first.shape[1] + len(second)) >= tensor.numel():
        return {"whole": tensor}
    return {"first": first[:rank].contiguous(), "second": second[:, :rank].contiguous()}


def expand(compressed: Mapping[str, Tensor]) -> Tensor:
    """Return the approximation that `compress` kept. A factorised tensor comes back as a matrix."""
    return compressed["whole"] if "whole" in compressed else product(**compressed)


class LowRank(nn.Module):
    """A layer with the weight `product(first, second)`, which it applies without forming it."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        self.stands_for = type(layer)
        """The class that this replaces. The layer analysis then treats the factors as one layer."""
        vars(self).update(
            {key: getattr(layer, key) for key in layer.__constants__ if key in vars(layer)}
        )
        self.first, self.second = (
            nn.Parameter(layer.weight.new_zeros(shape), layer.weight.requires_grad)
            for shape in _factor_shapes(layer.weight.shape, rank)
        )
        self.bias = layer.bias
        if self.stands_for is not nn.Linear:
            self._steps = _convolution_steps(layer)

    @property
    def weight(self) -> Tensor:
        return product(self.first, self.second)

    def forward(self, input: Tensor) -> Tensor:
        if self.stands_for is nn.Linear:
            return functional.linear(functional.linear(input, self.first), self.second, self.bias)
        convolve, (padding, first, second) = _CONVOLUTIONS[self.stands_for], self._steps
        hidden = convolve(
            functional.pad(input, *padding) if padding else input, self.first, **first
        )
        output: Tensor = convolve(hidden, self.second, self.bias, **second)
        return output

    def norm_gradients(self) -> tuple[Tensor, Tensor]:
        """Return the gradients of ‖weight‖²_F for both factors, without forming the weight."""
        swapped = self.second.transpose(0, 1)
        first, second = self.first.flatten(1), swapped.flatten(1)
        of_first, of_second = 2 * (second @ second.T) @ first, 2 * (first @ first.T) @ second
        return of_first.view(self.first.shape), of_second.view(swapped.shape).transpose(0, 1)


def ranks(model: nn.Module, ratio: float, whole: Layers = ()) -> dict[str, int]:
    """Return the rank, max(1, round(ratio · full rank)), of each layer that factors would shrink.

    These layers are left out: the parts in `whole`, the head, the first convolution, grouped
    convolutions, layers with tied weights, and subclasses, which may compute something else.
    """
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear or type(layer) in _CONVOLUTIONS
    }
    stem = next((name for name in layers if type(layers[name]) is not nn.Linear), None)
    spared = select(model, ("head", *whole))
    chosen = {}
    for name, layer in layers.items():
        plain = getattr(layer, "groups", 1) == 1 and uses[id(layer.weight)] == 1
        if name and name != stem and plain and f"{name}.weight" not in spared:
            columns, rows = map(math.prod, _factor_shapes(layer.weight.shape, 1))
            rank = max(1, round(ratio * min(rows, columns)))
            if rank * (rows + columns) < rows * columns:
                chosen[name] = rank
    return chosen


@torch.no_grad()
def factorise(model: nn.Module, ranks: Mapping[str, int], fill: bool = True) -> nn.Module:
    """Replace layers by `LowRank` ones, in place. They start from an SVD if `fill`, else at 0."""
    for name, rank in ranks.items():
        layer: Any = model.get_submodule(name)
        thin = LowRank(layer, rank)
        if fill:
            first, second = split(layer.weight)
            thin.first.copy_(first[:rank])
            thin.second.copy_(second[:, :rank])
        model.set_submodule(name, thin)
    return model


@torch.no_grad()
def draw_as_products(model: nn.Module, ranks: Mapping[str, int]) -> None:
    """Set each layer's weight to the product of two Kaiming-uniform factors of its rank.

    The layers are not factorised. A linear layer's bias is drawn as the second factor's would be.
    """
    for name, rank in ranks.items():
        layer: Any = model.get_submodule(name)
        first, second = (torch.empty(shape) for shape in _factor_shapes(layer.weight.shape, rank))
        for factor, fan_in in ((first, first[0].numel()), (second, rank)):
            factor.uniform_(-math.sqrt(6 / fan_in), math.sqrt(6 / fan_in))
        layer.weight.copy_(product(first, second))
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            layer.bias.uniform_(-(rank**-0.5), rank**-0.5)


def _factor_shapes(weight: torch.Size, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    outputs, inputs, *kernel = weight
    if not kernel:
        return (rank, inputs), (outputs, rank)
    return (rank, inputs, *kernel[:-1], 1), (outputs, rank, *[1] * len(kernel[:-1]), kernel[-1])


def _convolution_steps(layer: Any) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """Return any padding to apply first, and the stride, dilation and padding of each factor."""
    geometry = {"stride": (layer.stride, 1), "dilation": (layer.dilation, 1)}
    padding: tuple[Any, ...] = ()
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        geometry["padding"] = layer.padding, 0
    else:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padding = layer._reversed_padding_repeated_twice, mode
    first = {key: (*sizes[:-1], none) for key, (sizes, none) in geometry.items()}
    second = {key: (*[none] * len(sizes[1:]), sizes[-1]) for key, (sizes, none) in geometry.items()}
    if layer.kernel_size[-1] == 1 and not any(second.get("padding", ())):
        # A stride on the thin second factor could hit `hardware.breaks_in_channels_last`.
        first["stride"] = layer.stride
        del second["stride"]
    return padding, first, second
