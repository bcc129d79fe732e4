"""A strategy that this package offers by the name `smooth`: see pyproject.toml."""

from torch.nn.functional import cross_entropy

import fedpeel


class Smooth(fedpeel.Strategy):
    """FedAvg with label smoothing."""

    smoothing: float = 0.1

    def loss(self, step):
        return cross_entropy(step.output, step.batch.labels, label_smoothing=self.smoothing)
