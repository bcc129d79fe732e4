"""Optimisers that call torch's update functions, and start afresh for each `fit`.

torch's optimiser classes are not used, because their first use imports the compiler. That takes
seconds, which a deployed site would pay for every message. The state here begins as zeros, so the
first step is like all others, and a captured step can serve the next client too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

Groups = Mapping[float, list[nn.Parameter]]
"""Parameters by learning rate."""


class Optimizer:
    """The base of the optimisers. A subclass gives a parameter's first state and the update."""

    def __init__(self, groups: Groups, fusable: bool = True) -> None:
        self._groups = list(groups.values())
        parameters = [each for group in self._groups for each in group]
        self.fused = fusable and can_fuse(parameters)
        """Whether one kernel updates a group. Its learning rates are then tensors on the device."""
        self._rates: list[Any] = [
            torch.full((), lr, device=parameters[0].device) if self.fused else lr for lr in groups
        ]
        self._state = {each: self._zeros(each) for each in parameters}

    @torch.no_grad()
    def step(self) -> None:
        for lr, group in zip(self._rates, self._groups, strict=True):
            gradients = {each: each.grad for each in group if each.grad is not None}
            if not gradients:
                continue
            if self.fused:
                gradients = {each: _laid_out_like(each, gradients[each]) for each in gradients}
            by_parameter = [self._state[each] for each in gradients]
            by_kind = [list(kind) for kind in zip(*by_parameter, strict=True)]
            self._update(lr, list(gradients), list(gradients.values()), *by_kind)

    def zero_grad(self) -> None:
        for parameter in self._state:
            parameter.grad = None

    def restart(self, rates: Sequence[float]) -> bool:
        """Reset the state and set these rates. Return False if a graph would keep the old rates."""
        if not self.fused and list(rates) != self._rates:
            return False
        if self.fused:
            for tensor, lr in zip(self._rates, rates, strict=True):
                tensor.fill_(lr)
        self.zero_grad()
        if state := [tensor for own in self._state.values() for tensor in own]:
            torch._foreach_zero_(state)
        return True

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def _update(
        self, lr: float, parameters: list[Tensor], gradients: list[Tensor], *state: list[Any]
    ) -> None:
        raise NotImplementedError


class SGD(Optimizer):
    def __init__(self, groups: Groups, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self._momentum, self._weight_decay = momentum, weight_decay
        super().__init__(groups)

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        return [torch.zeros_like(parameter)] if self._momentum else []

    def _update(
        self, lr: float, parameters: list[Tensor], gradients: list[Tensor], *state: list[Any]
    ) -> None:
        sgd(
            parameters,
            gradients,
            state[0] if state else [None] * len(parameters),
            fused=self.fused or None,
            weight_decay=self._weight_decay,
            momentum=self._momentum,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class Adam(Optimizer):
    def __init__(self, groups: Groups, weight_decay: float, decoupled: bool) -> None:
        self._weight_decay = weight_decay
        self._rule = adamw if decoupled else adam
        super().__init__(groups)

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        steps = torch.zeros((), device=parameter.device if self.fused else "cpu")
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]

    def _update(
        self, lr: float, parameters: list[Tensor], gradients: list[Tensor], *state: list[Any]
    ) -> None:
        means, squares, steps = state
        self._rule(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=self.fused or None,
            has_complex=any(each.is_complex() for each in parameters),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )


class Own(Optimizer):
    """A user's optimiser, which is built as torch's are. Its steps are never replayed."""

    def __init__(self, groups: Groups, make: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__(groups, fusable=False)
        self._own = make([{"params": groups[lr], "lr": lr} for lr in groups], lr=next(iter(groups)))

    def step(self) -> None:
        self._own.step()

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        return []


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient with the parameter's strides, which a fused kernel requires.

    A hook that assigns `p.grad = flat.view_as(p)` gives other strides under channels-last.
    """
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def can_fuse(parameters: Sequence[Tensor]) -> bool:
    """Return whether one fused kernel can update all of these parameters."""
    return all(each.is_cuda and each.is_floating_point() for each in parameters)
