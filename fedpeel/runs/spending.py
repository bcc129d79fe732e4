"""What a run has spent of its budget of differential privacy."""

from pydantic import BaseModel


class Spending(BaseModel):
    """privacy.json. It lies outside the commits, since a round that is lost has been seen."""

    epsilon: float = 0.0
    """Of the client that has spent most."""
    delta: float
    level: str
    budget: float
    charges: dict[str, list[tuple[float, float, int]]] = {}
    """By client: the noise multiplier, the sampling rate, and the number of such steps."""

    def add(self, client: str, charge: tuple[float, float, int]) -> None:
        noise, rate, steps = charge
        own = self.charges.setdefault(client, [])
        if own and own[-1][:2] == (noise, rate):
            steps += own.pop()[2]
        own.append((noise, rate, steps))
