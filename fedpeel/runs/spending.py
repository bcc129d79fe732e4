"""What a run has spent of its budget of differential privacy."""

from pydantic import BaseModel

from fedpeel.accounting import Curve, composed, worst_curve


class Spending(BaseModel):
    """privacy.json. It lies outside the commits, since a round that is lost has been seen."""

    epsilon: float = 0.0
    """Of the client that has spent most, together with the `earlier` runs."""
    delta: float
    level: str
    budget: float
    charges: dict[str, list[tuple[float, float, int]]] = {}
    """By client: the noise multiplier, the sampling rate, and the number of such steps."""
    unit: str | None = None
    """`patient`, if all rows of a group are protected together."""
    earlier: Curve = []
    """What was spent on the models that the run starts from."""

    @property
    def protected(self) -> str:
        """What ε hides: a sample, a patient or a client."""
        return self.unit or self.level

    def curve(self) -> Curve:
        """Return what the run's models have cost, together with those that it starts from."""
        return composed([worst_curve(self.charges.values()), self.earlier])

    def add(self, client: str, charge: tuple[float, float, int]) -> None:
        noise, rate, steps = charge
        own = self.charges.setdefault(client, [])
        if own and own[-1][:2] == (noise, rate):
            steps += own.pop()[2]
        own.append((noise, rate, steps))
