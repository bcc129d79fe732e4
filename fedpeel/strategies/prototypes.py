"""Class prototypes: the mean feature of each class."""

import torch
from torch import Tensor, nn

from fedpeel.models import head_name, linear_head
from fedpeel.training.client import Client


@torch.no_grad()
def class_means(client: Client) -> tuple[Tensor, Tensor]:
    """Each class's mean feature on the training data, and its count. An absent class has zeros."""
    client.model.eval()
    classes = torch.arange(client.data.num_classes, device=client.data.labels.device)
    sums: Tensor | int = 0
    for batch in client.data:
        features = client.step(batch).features
        sums = sums + (batch.labels == classes[:, None]).to(features.dtype) @ features
    counts = client.data.labels.bincount(minlength=client.data.num_classes)
    return sums / counts.clamp(min=1)[:, None], counts


class PrototypeHead(nn.Linear):
    """Trains as a linear layer, and predicts the nearest prototype once it has any."""

    prototypes: Tensor
    known: Tensor

    @classmethod
    def install(cls, model: nn.Module) -> nn.Module:
        """Take the place of the model's head, under the same name and with the same weights."""
        name, old = linear_head(model, "A method with prototypes")
        head = cls(old.in_features, old.out_features, device="meta")
        head.weight, head.bias = old.weight, old.bias
        head.register_buffer("prototypes", torch.zeros_like(old.weight))
        head.register_buffer("known", torch.zeros(old.out_features, dtype=torch.bool))
        model.set_submodule(name, head)
        return model

    @classmethod
    def of(cls, model: nn.Module) -> "PrototypeHead":
        head = model.get_submodule(head_name(model) or "")
        assert isinstance(head, cls)
        return head

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input)
        if self.training:
            return logits
        # Minus the squared distance, but for the term that all classes share.
        nearness = 2 * input @ self.prototypes.T - self.prototypes.square().sum(1)
        behind_all = nearness.min(1, keepdim=True).values - 100
        return torch.where(self.known.any(), torch.where(self.known, nearness, behind_all), logits)
