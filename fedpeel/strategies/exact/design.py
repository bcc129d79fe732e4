"""A network's head as a linear model: its design matrix, and its coefficients."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models, head_inputs, head_name, select
from fedpeel.models.dense import SkipMLP
from fedpeel.models.outputs import ending_of
from fedpeel.models.parts import head_of, with_ties
from fedpeel.tasks.features import features_of
from fedpeel.training.client import Client


@dataclass(frozen=True)
class Design:
    """A client's training samples as the head sees them, on the CPU."""

    features: Tensor
    labels: Tensor
    domains: Tensor

    @classmethod
    def of(cls, client: Client, features: Tensor | None = None) -> Self:
        """Return the client's design. Its `features` are computed, unless they are given."""
        data = client.data
        if features is None:
            features = features_of(client.model, data)[0][:, : width_of(client.model)]
        labels = data.labels.cpu()
        labels = labels.double() if labels.is_floating_point() else labels.long()
        return cls(features.cpu(), labels, data.domains.cpu())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.features[rows], self.labels[rows], self.domains[rows])

    @property
    def matrix(self) -> Tensor:
        """The features in float64, and then a column of ones for the intercept."""
        return functional.pad(self.features.double(), (0, 1), value=1.0)

    def outputs(self, head: Tensor) -> Tensor:
        """Return the outputs of a head that has a row for each, with the intercept last."""
        weights = head[:, :-1].to(self.features.dtype)
        return (self.features @ weights.T).double() + head[:, -1]


def width_of(model: nn.Module) -> int:
    """Return the number of features that an exact fit uses. It skips a SkipMLP's hidden layers."""
    return model.inputs if isinstance(model, SkipMLP) else head_of(model).in_features


def is_linear(model: nn.Module) -> bool:
    """Return whether the exact fit's features are the model's own inputs."""
    layers = [type(layer) for layer in model.children() if not isinstance(layer, nn.Flatten)]
    is_plain = isinstance(model, nn.Sequential) and layers[:1] == [nn.Linear]
    return isinstance(model, SkipMLP) or (is_plain and len(list(model.parameters())) == 2)


@torch.no_grad()
def set_head(model: nn.Module, coefficients: Tensor) -> None:
    """Give the head these coefficients: a row for each output, with the intercept last."""
    head = head_of(model)
    if ending_of(model).one_logit:
        coefficients = coefficients.diff(dim=0)
    coefficients = coefficients.to(head.weight.dtype)
    unused = head.in_features - width_of(model)
    head.weight.copy_(functional.pad(coefficients[:, :-1], (0, unused)))
    head.bias.copy_(coefficients[:, -1])


def with_frozen_extractor(make: Models) -> nn.Module:
    """Build the network with everything but its head frozen."""

    def freeze(network: nn.Module) -> None:
        head = select(network, ("head",))
        for name, parameter in network.named_parameters():
            if name not in head:
                parameter.requires_grad_(False)

    return replace(make, made=(freeze, *make.made))()


@torch.no_grad()
def why_not_solvable(model: nn.Module, example: Tensor) -> str:
    """Return why the model's output is not a linear function that can be solved for, or ""."""
    name = head_name(model)
    head = model.get_submodule(name) if name else None
    if not isinstance(head, nn.Linear) or head.bias is None:
        return "the model has no linear head with a bias"
    if not all(each.requires_grad for each in head.parameters()):
        return "the model's head is frozen"
    if len(with_ties(model, {f"{name}.weight"})) > 1:
        return "the model's head is tied to another layer"
    with head_inputs(model.eval()) as tapped:
        output = model(example)
    model.train()
    if len(tapped) == 1 and tapped[0].ndim == 2:
        own = ending_of(model).for_both_classes(head(tapped[0]))
        if ending_of(model).softmax:
            own = own.log_softmax(1)
        if own.shape == output.shape and own.allclose(output.to(own.dtype), atol=1e-3):
            return ""
    return "the model's output is not that of its head"
