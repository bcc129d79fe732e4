"""Correcting a model's logits for a client whose class shares differ from the pooled ones."""

from dataclasses import dataclass

from torch import Tensor

_HALVINGS = 12


@dataclass(frozen=True)
class ClassPrior:
    counts: Tensor
    """The number of the client's training samples in each class."""
    pooled: Tensor
    """Each class's share of all clients' training samples."""

    @property
    def offsets(self) -> Tensor:
        """The offsets log(p / q) that Bayes' rule adds to the logits (Saerens et al., 2002).

        The client's shares p are shrunk towards the pooled shares q, as far as Pearson's χ² says
        that their difference is chance. This is a Dirichlet prior, fitted by its moments. A client
        that is like the others therefore gets offsets of 0. The prior counts as at least one
        sample, so that no class becomes impossible.
        """
        samples, pooled = self.counts.sum(), self.pooled.clamp(min=1e-12)
        ratios = self.counts / samples / pooled
        dispersion = samples * (pooled @ (ratios - 1) ** 2) / ((self.pooled > 0).sum() - 1).clamp(1)
        chance = (samples / dispersion - 1) / (samples - 1).clamp(min=1)
        chance = chance.clamp(max=1).maximum(1 / (samples + 1))
        return ((1 - chance) * ratios + chance).log()

    def corrected(self, logits: Tensor) -> Tensor:
        """Return the logits plus the share of the offsets that the model has not already learned.

        The share lies between 0 and 1. Its maximum-likelihood value gives the predictions the same
        mean offset as the client's training samples, so the logits' own labels are not needed.
        """
        offsets = self.offsets
        wanted = self.counts / self.counts.sum() @ offsets
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            amount = (low + high) / 2
            found = (logits + amount * offsets).softmax(1).mean(0) @ offsets
            if found < wanted:
                low = amount
            else:
                high = amount
        return logits + low * offsets
