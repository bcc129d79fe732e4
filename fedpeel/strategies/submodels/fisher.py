"""The Fisher information of channels, from each sample's own gradient."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.strategies.submodels.pruning import Pruner
from fedpeel.tasks.batch import Batch
from fedpeel.training.client import Client, Step

_BATCH = 16  # every layer's inputs and gradients are held for this many samples at once


def by_domain(client: Client, most: int) -> dict[int, tuple[Tensor, Tensor]]:
    """Return, for each domain, the mean squared gradient of every channel's filter and gate.

    The gradients are taken on up to `most` random samples of each domain. The model is in eval
    mode, in which the samples of a batch do not affect each other.
    """
    client.model.eval()
    order = torch.randperm(client.data.samples)
    domains = client.data.domains.cpu()[order]
    result = {}
    for domain in domains.unique().tolist():
        rows = order[domains == domain][:most].to(client.data.labels.device)
        sums = [
            _summed(client, batch) for batch in replace(client.data, order=rows, batch_size=_BATCH)
        ]
        filters, gates = (torch.stack(each).sum(0) / len(rows) for each in zip(*sums, strict=True))
        result[domain] = filters, gates
    return result


def of_gates(step: Step, members: Tensor) -> Tensor:
    """Return the squares of each sample's gate gradients, summed by domain, as domains × channels.

    `members` is a domains × samples indicator matrix. The result is differentiable.
    """
    gates, count = Pruner.of(step.model).gates, len(step.batch.labels)
    (slopes,) = torch.autograd.grad(step.task_loss * count, gates, create_graph=True)
    return members @ slopes.square()


def of_filters(step: Step, members: Tensor) -> Tensor:
    """Return each filter's squared gradient norm by domain, as domains × channels.

    Unlike in `of_gates`, a domain's samples in the batch give one gradient together, which is then
    squared.
    """
    pruner = Pruner.of(step.model)
    weights = {
        name: weight
        for group in pruner.groups
        for name in group.filters
        if (weight := step.model.get_parameter(f"{name}.weight")).requires_grad
    }
    (slopes,) = torch.autograd.grad(step.task_loss, step.output, create_graph=True)
    rows = []
    for own in members:
        squares: dict[str, Tensor] = {}
        if weights and own.any():
            found = torch.autograd.grad(
                step.output, list(weights.values()), slopes * own[:, None], create_graph=True
            )
            squares = {n: g.flatten(1).square().sum(1) for n, g in zip(weights, found, strict=True)}
        parts = [
            sum((squares[name] for name in g.filters if name in squares), own.new_zeros(g.size))
            for g in pruner.groups
        ]
        rows.append(torch.cat(parts))
    return torch.stack(rows)


def _summed(client: Client, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the squared gradients of each channel's filter and gate, summed over the batch."""
    pruner = Pruner.of(client.model)
    layers = {name: client.model.get_submodule(name) for g in pruner.groups for name in g.filters}
    inputs: dict[str, Tensor] = {}
    nudges: dict[str, Tensor] = {}

    def tap(name: str, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # The gradient of an added zero is the output's, even if an in-place activation follows.
        inputs[name] = arguments[0].detach()
        nudges[name] = torch.zeros_like(output, requires_grad=True)
        return output + nudges[name]

    with ExitStack() as hooks, pruner.sensing():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(tap, name), prepend=True))
        loss = client.step(batch).task_loss * len(batch.labels)
        gates, *gradients = torch.autograd.grad(
            loss, [pruner.gates, *map(nudges.__getitem__, layers)]
        )
    squares = {
        name: _squared_norms(layers[name], inputs[name], gradient)
        for name, gradient in zip(layers, gradients, strict=True)
    }
    filters = [torch.stack([squares[name] for name in g.filters]).sum(0) for g in pruner.groups]
    return torch.cat(filters), gates.square().sum(0)


def _squared_norms(layer: Any, inputs: Tensor, gradient: Tensor) -> Tensor:
    """Return the sum over samples n of ‖∂L_n/∂w_j‖², for each filter j."""
    if isinstance(layer, nn.Linear):
        return inputs.square().sum(1) @ gradient.square()
    patches = _patches(layer, inputs)
    positions, width = patches.shape[2:]
    slopes = gradient.reshape(len(inputs), layer.groups, -1, positions)
    filters = slopes.shape[2]
    # A sample's gradient is slopes @ patches. On a small map, the patches' Gram matrix gives its
    # norms for less, and without a copy of the weights for each sample.
    if positions * (width + filters) < width * filters:
        squares = (slopes @ (patches @ patches.mT)) * slopes
    else:
        squares = (slopes @ patches).square()
    return squares.sum((0, 3)).flatten().clamp(min=0)


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    """Return a convolution's input patches, as samples × groups × positions × filter size."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    windows = torch.unflatten(windows, 1, (layer.groups, -1)).movedim(2, inputs.ndim)
    return windows.reshape(len(inputs), layer.groups, -1, layer.weight[0].numel())
