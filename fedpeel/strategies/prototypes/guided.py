"""FedAR's classifier, in which text attributes weight positions and text vectors define classes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.errors import InputError, describe
from fedpeel.models.parts import last_map, linear_head

_ATTENTION = 64  # the size of queries and keys


class GuidedHead(nn.Module):
    """A replacement for a linear head, which also modulates the model's last feature map.

    Its output for class c is cos(projected features, T_c) / τ.
    """

    class_vectors: Tensor
    attributes: Tensor
    associations: Tensor

    def __init__(
        self,
        features: int,
        classes: int,
        channels: int,
        attributes: int,
        size: int,
        temperature: float,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.modulates = True
        self.project: nn.Module = nn.Linear(features, size)
        self.adapter = nn.Linear(size, size)
        self.key = nn.Linear(size, _ATTENTION, bias=False)
        self.query = nn.Linear(channels, _ATTENTION)
        self.register_buffer("class_vectors", torch.zeros(classes, size))
        self.register_buffer("attributes", torch.zeros(attributes, size))
        self.register_buffer("associations", torch.zeros(classes, attributes) > 0)
        self._seen: list[Tensor] | None = None
        self._means: list[Tensor] = []

    @classmethod
    def install(
        cls,
        model: nn.Module,
        example: Tensor,
        attributes: int,
        size: int,
        temperature: float,
        *,
        pool: bool = False,
    ) -> "GuidedHead":
        """Put a guided head in place of the model's head, and return the new head.

        With `pool`, the head reads the mean of the modulated map, and the layers between the map
        and the head are removed.
        """
        name, old = linear_head(model, "Guidance by language")
        if (found := last_map(model, example)) is None:
            raise InputError(
                "Guidance by language weighs the positions of a feature map, and this model makes "
                "none. Use images and a convolutional model, such as model=cnn.",
                code="strategy.needs-feature-map",
            )
        last, channels, later = found
        features = channels if pool else old.in_features
        head = cls(features, old.out_features, channels, attributes, size, temperature)
        model.set_submodule(name, head)
        last.register_forward_hook(head._modulate)
        if pool:
            last.register_forward_hook(head._keep_mean)
            head.register_forward_pre_hook(head._take_mean)
            _remove(model, [each for each in later if each != name], example)
        return head

    def forward(self, features: Tensor) -> Tensor:
        unit = functional.normalize(self.project(features))
        return unit @ self.class_vectors.T / self.temperature

    def correlations(self, maps: Tensor) -> Tensor:
        """Return S, each attribute's score at each position, as samples × attributes × H × W."""
        # Calling the modules would make the analysis take them for layers that the input passes.
        normed = functional.layer_norm(self.attributes, self.attributes.shape[1:])
        adapted = functional.linear(normed, self.adapter.weight, self.adapter.bias)
        keys = functional.linear(adapted, self.key.weight)
        queries = functional.linear(maps.movedim(1, -1), self.query.weight, self.query.bias)
        return (queries @ keys.T / math.sqrt(_ATTENTION)).movedim(-1, 1)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep S of the last forward pass in `last_correlations`, while the context is open."""
        self._seen = []
        try:
            yield
        finally:
            self._seen = None

    @property
    def last_correlations(self) -> Tensor:
        assert self._seen
        return self._seen[0]

    @staticmethod
    def modulation(correlations: Tensor) -> Tensor:
        """Return m: S's softmax over positions, averaged over attributes, with a mean of 1."""
        shares = correlations.flatten(2).softmax(2).mean(1)
        return (shares * shares.shape[1]).reshape(-1, 1, *correlations.shape[2:])

    def _modulate(self, module: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        correlations = self.correlations(maps)
        if self._seen is not None:
            self._seen[:] = [correlations]
        if not self.modulates:
            return maps
        # Dividing by 2 means that a flat modulation leaves the features unchanged.
        return maps * (1 + self.modulation(correlations)) / 2

    def _keep_mean(self, module: nn.Module, inputs: Any, maps: Tensor) -> None:
        self._means[:] = [maps.mean((2, 3))]

    def _take_mean(self, module: nn.Module, inputs: Any) -> tuple[Tensor]:
        return (self._means.pop(),)


@torch.no_grad()
def _remove(model: nn.Module, names: list[str], example: Tensor) -> None:
    """Replace the named layers by identities, and check that the model still runs."""
    for name in names:
        model.set_submodule(name, nn.Identity())
    try:
        model.eval()(example)
    except Exception as error:
        raise InputError(
            f"strategy.pool removes the layers after the last map, and this model cannot run "
            f"without them ({describe(error)}). Leave that setting out.",
            code="strategy.cannot-pool",
        ) from None
    model.train()
