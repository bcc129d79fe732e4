"""torch's update rules, started afresh for each `fit`."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

Groups = Mapping[float, list[nn.Parameter]]
"""Parameters by learning rate."""


class Optimizer(Protocol):
    def step(self) -> None: ...
    def zero_grad(self) -> None: ...


class SGD:
    """`torch.optim.SGD` without its class, whose first use imports the compiler for seconds.

    A deployed site would pay for that with every message.
    """

    def __init__(self, groups: Groups, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self._groups, self._momentum, self._weight_decay = groups, momentum, weight_decay
        self._velocities: dict[Tensor, Tensor | None] = {}

    @torch.no_grad()
    def step(self) -> None:
        for lr, group in self._groups.items():
            parameters: list[Tensor] = [each for each in group if each.grad is not None]
            gradients = [each.grad for each in parameters if each.grad is not None]
            velocities = [self._velocities.get(each) for each in parameters]
            sparse = any(each.is_sparse for each in gradients)
            # The fused kernel wants all of the velocities or none.
            even = len({each is None for each in velocities}) == 1
            sgd(
                parameters,
                gradients,
                velocities,
                has_sparse_grad=sparse,
                fused=(even and not sparse and can_fuse(parameters)) or None,
                weight_decay=self._weight_decay,
                momentum=self._momentum,
                lr=lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
            self._velocities.update(zip(parameters, velocities, strict=True))

    def zero_grad(self) -> None:
        for group in self._groups.values():
            for parameter in group:
                parameter.grad = None


def adamw(groups: Groups, weight_decay: float) -> Optimizer:
    fused = can_fuse([each for group in groups.values() for each in group]) or None
    listed = [{"params": group, "lr": lr} for lr, group in groups.items()]
    return torch.optim.AdamW(listed, weight_decay=weight_decay, fused=fused)


def can_fuse(parameters: list[Tensor]) -> bool:
    return all(each.is_cuda and each.is_floating_point() for each in parameters)
