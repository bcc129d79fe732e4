"""torch's update rules, started afresh for each `fit`.

They leave out torch's classes, whose first use imports the compiler for seconds: a deployed site
would pay for that with every message. And their state begins as zeros, so that the first step does
what all others do, and a captured step can serve the next client too.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

Groups = Mapping[float, list[nn.Parameter]]
"""Parameters by learning rate."""


class Optimizer:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._state = {each: self._zeros(each) for group in groups.values() for each in group}

    @torch.no_grad()
    def step(self) -> None:
        for lr, group in self._groups.items():
            if gradients := {each: each.grad for each in group if each.grad is not None}:
                state = map(list, zip(*map(self._state.__getitem__, gradients), strict=True))
                self._update(lr, list(gradients), list(gradients.values()), *state)

    def zero_grad(self) -> None:
        for parameter in self._state:
            parameter.grad = None

    def restart(self) -> None:
        self.zero_grad()
        for own in self._state.values():
            for tensor in own:
                tensor.zero_()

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
            fused=can_fuse(parameters) or None,
            weight_decay=self._weight_decay,
            momentum=self._momentum,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class Adam(Optimizer):
    def __init__(self, groups: Groups, weight_decay: float, decoupled: bool) -> None:
        self._weight_decay, self._rule = weight_decay, adamw if decoupled else adam
        self._fused = can_fuse([each for group in groups.values() for each in group])
        super().__init__(groups)

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        steps = torch.zeros((), device=parameter.device if self._fused else "cpu")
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
            fused=self._fused or None,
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
    """A user's, which is made as torch's are. No graph replays it."""

    def __init__(self, groups: Groups, make: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__(groups)
        self._own = make([{"params": groups[lr], "lr": lr} for lr in groups], lr=next(iter(groups)))

    def step(self) -> None:
        self._own.step()

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        return []


def can_fuse(parameters: list[Tensor]) -> bool:
    return all(each.is_cuda and each.is_floating_point() for each in parameters)
