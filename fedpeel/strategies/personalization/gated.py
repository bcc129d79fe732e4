"""Peel's model: a client's own network and the common one, mixed by a gate for each sample."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.parts import head_name, mark_head
from fedpeel.trees import Tensors

_FILTERS = 16


class Gated(nn.Module):
    """The model log(p · softmax(own(x)) + (1 − p) · softmax(common(x))).

    p is the gate's probability that the sample is from *home*: the client's own distribution.
    """

    side_branches = ("own", "gate")

    def __init__(self, own: nn.Module, common: nn.Module, gate: "Gate") -> None:
        super().__init__()
        self.own, self.common, self.gate = own, common, gate
        head = head_name(own)
        mark_head(self, f"own.{head}" if head else head)

    def forward(self, inputs: Tensor) -> Tensor:
        odds = self.gate(inputs)[:, None]
        home = functional.logsigmoid(odds) + self.own(inputs.clone()).log_softmax(1)
        away = functional.logsigmoid(-odds) + self.common(inputs).log_softmax(1)
        return torch.stack([home, away]).logsumexp(0)


class Gate(nn.Module):
    """The log-odds that a sample is from home, from two Gaussians over a descriptor of the sample.

    An image's descriptor is the mean and the log standard deviation of its response to each of a
    few random filters, and both Gaussians have full covariances. Any other sample is its own
    descriptor. That may be long, so there the two Gaussians share one diagonal covariance.
    """

    filters: Tensor
    quadratic: Tensor
    linear: Tensor
    constant: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._images = len(shape) == 3 and min(shape[1:]) > 5
        size = 2 * _FILTERS if self._images else math.prod(shape)
        if self._images:
            self.register_buffer("filters", nn.Conv2d(shape[0], _FILTERS, 5).weight.detach())
            self.register_buffer("quadratic", torch.zeros(size, size))
        self.register_buffer("linear", torch.zeros(size))
        self.register_buffer("constant", torch.zeros(()))

    def forward(self, inputs: Tensor) -> Tensor:
        described = self._describe(inputs)
        odds = described @ self.linear + self.constant
        if self._images:
            odds = odds + (described @ self.quadratic * described).sum(1)
        return odds

    def sums(self, inputs: Tensor) -> Tensors:
        """Return the sums of the descriptors and of their squares. `fit` takes their means."""
        described = self._describe(inputs).cpu().double()
        second = described.T @ described if self._images else described.square().sum(0)
        return {"first": described.sum(0), "second": second}

    def mean_odds(self, samples: Tensors) -> float:
        """Return the mean log-odds of a set of samples, given the means of their `sums`."""
        odds = samples["first"] @ self.linear.double() + self.constant
        if self._images:
            odds = odds + (samples["second"] * self.quadratic).sum()
        return float(odds)

    def blank(self) -> Tensors:
        """Return tensors with the shapes that `sums` returns."""
        return {"first": self.linear, "second": self.quadratic if self._images else self.linear}

    def fit(self, home: Tensors, away: Tensors, prior: float) -> None:
        """Set the gate from the moments of the client's own samples and of the other clients'.

        `prior` is the log-odds of home before a sample is seen.
        """
        means = [each["first"].cpu() for each in (home, away)]
        seconds = [each["second"].cpu() for each in (home, away)]
        if not self._images:
            variance = ((seconds[0] - means[0] ** 2 + seconds[1] - means[1] ** 2) / 2).clamp(min=0)
            linear = (means[0] - means[1]) / (variance + variance.mean() + 1e-12)
            self.linear.copy_(linear)
            self.constant.copy_(prior - linear @ (means[0] + means[1]) / 2)
            return
        spreads = torch.stack([s - m.outer(m) for m, s in zip(means, seconds, strict=True)])
        ridge = 0.01 * spreads.diagonal(0, 1, 2).mean() + 1e-6
        precisions = torch.linalg.inv(spreads + ridge * torch.eye(len(means[0])))
        pulls = [precision @ mean for precision, mean in zip(precisions, means, strict=True)]
        heights = [
            (p.logdet() - m @ pull) / 2 for p, m, pull in zip(precisions, means, pulls, strict=True)
        ]
        self.quadratic.copy_((precisions[1] - precisions[0]) / 2)
        self.linear.copy_(pulls[0] - pulls[1])
        self.constant.copy_(prior + heights[0] - heights[1])

    def _describe(self, inputs: Tensor) -> Tensor:
        if not self._images:
            return inputs.flatten(1).float()
        answers = functional.conv2d(inputs, self.filters, padding=2).flatten(2)
        return torch.cat([answers.mean(2), (answers.std(2) + 1e-3).log()], 1)
