"""The JSON files that describe a finished run's models."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from fedpeel.runs.exhibits import Exhibit


class Probe(BaseModel):
    """One row of `fedpeel probe`."""

    data: str
    model: str
    """`global`, or a client's name."""
    own_data: bool = False
    """Whether it is fitted and scored on that client's share alone."""
    labels: float
    """The share of the training samples that it is fitted on."""
    samples: int
    accuracy: float
    untrained: float
    """The same probe on the network's initial weights."""


class Landscape(BaseModel):
    """The loss on a plane through the last global model."""

    model_config = ConfigDict(ser_json_inf_nan="null")

    across: list[float]
    down: list[float]
    loss: list[list[float | None]]
    """By `down` and `across`."""
    rounds: list[int]
    path: list[tuple[float, float]]
    """Where those rounds' models fall on the plane."""
    explained: tuple[float, float]
    """Each axis's share of the squared distances from the last model."""
    samples: int


KINDS: dict[str, Any] = {"exhibits": list[Exhibit], "probes": list[Probe], "landscape": Landscape}
