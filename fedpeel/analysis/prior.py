"""A client's class prior against that of all clients, as offsets to a model's logits."""

from dataclasses import dataclass

from torch import Tensor

_HALVINGS = 12


@dataclass(frozen=True)
class ClassPrior:
    counts: Tensor
    """Of the client's training samples, by class."""
    pooled: Tensor
    """Each class's share of all clients' training samples."""

    @property
    def offsets(self) -> Tensor:
        """log(p / q), by Bayes' rule (Saerens et al., 2002).

        The client's shares p count one sample more, spread as the pooled shares q are. So a class
        that it lacks stays possible, and equal shares give exactly 0.
        """
        pooled = self.pooled.clamp(min=1e-12)
        return ((self.counts / pooled + 1) / (self.counts.sum() + 1)).log()

    def corrected(self, logits: Tensor) -> Tensor:
        """With as much of the offsets, from none to all, as the model has not learned by itself.

        The maximum-likelihood amount is that at which the predictions have the same mean offset
        as the client's samples, so it needs no label of these.
        """
        offsets = self.offsets
        wanted = self.counts / self.counts.sum() @ offsets
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            amount = (low + high) / 2
            found = (logits + amount * offsets).softmax(1).mean(0) @ offsets
            low, high = (amount, high) if found < wanted else (low, amount)
        return logits + low * offsets
