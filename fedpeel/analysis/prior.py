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

        The client's shares p are drawn towards the pooled shares q, as far as Pearson's χ² lays
        their difference to chance (a Dirichlet prior, fitted by its moments). So a client that is
        like the others gets 0. At least one sample is added, so that any class stays possible.
        """
        samples, pooled = self.counts.sum(), self.pooled.clamp(min=1e-12)
        ratios = self.counts / samples / pooled
        dispersion = samples * (pooled @ (ratios - 1) ** 2) / ((self.pooled > 0).sum() - 1).clamp(1)
        chance = (samples / dispersion - 1) / (samples - 1).clamp(min=1)
        chance = chance.clamp(max=1).maximum(1 / (samples + 1))
        return ((1 - chance) * ratios + chance).log()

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
