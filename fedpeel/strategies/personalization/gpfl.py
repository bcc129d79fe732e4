from collections.abc import Hashable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models, head_name
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.heads import Head
from fedpeel.training.client import Client, Step

_PRIVATE = "weight", "bias", "personal"
"""The tensors of a `ValveHead` that stay with the client."""


class Conditioner(nn.Module):
    """A linear layer, ReLU and LayerNorm.

    It holds no such modules, since a model's last `nn.Linear` is taken for its head.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        linear = nn.Linear(size, size)
        self.weight, self.bias = linear.weight, linear.bias
        self.scale, self.offset = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, condition: Tensor) -> Tensor:
        hidden = functional.linear(condition, self.weight, self.bias).relu()
        return functional.layer_norm(hidden, self.scale.shape, self.scale, self.offset)


class ValveHead(Head):
    """A head that classifies gated features, and holds the gate and the class embeddings."""

    personal: Tensor
    anchors: Tensor

    def extend(self) -> None:
        self.embeddings = nn.Parameter(torch.randn(self.weight.shape))
        self.gamma, self.beta = Conditioner(self.in_features), Conditioner(self.in_features)
        self.register_buffer("personal", torch.zeros(self.in_features))
        self.register_buffer("anchors", torch.zeros(self.weight.shape), persistent=False)

    def valve(self, features: Tensor, condition: Tensor) -> Tensor:
        """Return V(features, condition)."""
        return functional.relu((1 + self.gamma(condition)) * features + self.beta(condition))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.valve(input, self.personal))


class GPFL(Strategy):
    """Gate the features for shared class embeddings, and for a private head (Zhang et al., 2023).

    The extractor, the embeddings C and the gate V(z, c) = ReLU((1 + γ(c)) ⊙ z + β(c)) are averaged.
    γ and β are each a linear layer, ReLU and LayerNorm. Ĉ is C as the client received it, u is the
    mean of Ĉ's rows, and v is their mean under the client's class shares.

    A client predicts head(V(z, v)). It adds two terms to its loss: the cross-entropy of the cosines
    between V(z, u) and C's rows, and λ‖V(z, u) − Ĉ_y‖. C and V have weight decay μ.

    As in PFLlib, that norm is taken once over the whole batch, so λ's effect depends on
    `batch-size`. PFLlib takes u and v from the client's previous C, and zeros in round 1, whereas
    we take them from Ĉ. C and V are trained by the experiment's optimiser, whose `weight-decay`
    adds to μ. On a frozen extractor, C, V and the head still train.
    """

    lambda_: NonNegativeFloat = 0.01
    """λ: the pull of the gated features towards the received embedding of their class."""
    mu: NonNegativeFloat = 0.1
    """μ: the weight decay of the embeddings and the gate."""

    needs = frozenset({"labels", "classes"})
    uploads = "the extractor, the gate and the class embeddings"
    steady_step = True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": ValveHead.install(make())}

    def kept_home(self, module: nn.Module) -> set[str]:
        own = {f"{head_name(module)}.{name}" for name in _PRIVATE}
        return super().kept_home(module) | (own & module.state_dict().keys())

    def receive(self, client: Client) -> None:
        super().receive(client)
        head, labels = ValveHead.of(client.model), client.data.labels
        shares = labels.bincount(minlength=client.data.num_classes) / len(labels)
        head.anchors.copy_(head.embeddings.detach())
        head.personal.copy_(shares @ head.anchors)

    def loss(self, step: Step) -> Tensor:
        head, labels = ValveHead.of(step.model), step.batch.labels
        generic = head.valve(step.features, head.anchors.mean(0))
        angle = prototypes.cosine_loss(generic, labels, head.embeddings, temperature=1)
        distance: Tensor = torch.linalg.vector_norm(generic - head.anchors[labels])
        return super().loss(step) + angle + self.lambda_ * distance

    def gradients(self, step: Step) -> None:
        head = ValveHead.of(step.model)
        for parameter in (head.embeddings, *head.gamma.parameters(), *head.beta.parameters()):
            if parameter.grad is not None:
                parameter.grad.add_(parameter, alpha=self.mu)
