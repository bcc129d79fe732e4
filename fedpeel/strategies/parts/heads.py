"""Heads that do more than a linear layer."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.parts import head_name, linear_head


class Head(nn.Linear):
    """A replacement for a model's linear head, with the same name and the same weights."""

    @classmethod
    def install(cls, model: nn.Module) -> nn.Module:
        """Replace the model's head by one of this class, and return the model."""
        name, old = linear_head(model, "This method")
        head = cls(old.in_features, old.out_features, device="meta")
        head.weight, head.bias = old.weight, old.bias
        head.extend()
        model.set_submodule(name, head)
        return model

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Return the head that `install` gave the model."""
        head = model.get_submodule(head_name(model) or "")
        assert isinstance(head, cls)
        return head

    def extend(self) -> None:
        """Add the subclass's parameters and buffers."""


class PrototypeHead(Head):
    """A head that trains as a linear layer, and predicts the nearest prototype once it has any."""

    prototypes: Tensor
    known: Tensor

    def extend(self) -> None:
        self.register_buffer("prototypes", torch.zeros_like(self.weight))
        self.register_buffer("known", torch.zeros(self.out_features, dtype=torch.bool))

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input)
        if self.training:
            return logits
        # The negated squared distance, without the term that is the same for all classes.
        nearness = 2 * input @ self.prototypes.T - self.prototypes.square().sum(1)
        behind_all = nearness.min(1, keepdim=True).values - 100
        return torch.where(self.known.any(), torch.where(self.known, nearness, behind_all), logits)


class NoisyHead(Head):
    """A head that trains on draws from N(features, σ(features)²), and has a Gaussian per class."""

    def extend(self) -> None:
        size = self.in_features
        self.noise_weight = nn.Parameter(torch.zeros(size, size))
        self.noise_bias = nn.Parameter(torch.full((size,), -2.0))  # σ starts at 0.13
        self.class_means = nn.Parameter(torch.zeros_like(self.weight))
        self.class_log_sigmas = nn.Parameter(torch.zeros_like(self.weight))

    def sigma(self, features: Tensor) -> Tensor:
        raw = functional.linear(features, self.noise_weight, self.noise_bias)
        return functional.softplus(raw) + 1e-6

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            input = input + self.sigma(input) * torch.randn(input.shape, device=input.device)
        return super().forward(input)


class SphereHead(Head):
    """A head that classifies a linear projection of the features, scaled to length 1."""

    def extend(self) -> None:
        self.projection = nn.Parameter(nn.init.orthogonal_(torch.empty([self.in_features] * 2)))

    def embed(self, features: Tensor) -> Tensor:
        return functional.normalize(functional.linear(features, self.projection))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.embed(input))
