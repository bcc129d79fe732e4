"""Pictures that a strategy asks for, as data. So the report draws them, and names no method."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


Matrix = Annotated[list[list[float]], BeforeValidator(_listed)]


class Panel(BaseModel):
    """A matrix, drawn as a heat map. A tensor will do for `values` and `behind`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    values: Matrix
    title: str = ""
    rows: list[str] = []
    columns: list[str] = []
    behind: Annotated[list[list[list[float]]], BeforeValidator(_listed)] = []
    """An image to draw it over: channels × height × width, in any range."""


class Exhibit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    title: str
    caption: str
    panels: Annotated[list[Panel], Field(min_length=1)]
    across: str = ""
    down: str = ""
    """What the columns and the rows are."""
    unit: str = ""
    legend: list[str] = []
    """Where the values are kinds and not amounts: the names of 0, 1, and so on."""
