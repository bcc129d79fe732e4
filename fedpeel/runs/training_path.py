"""How a run's clients were trained, and what the check of that found."""

from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict

Check = Literal["not needed", "same bits", "within rounding", "failed"]
"""From the best finding to the worst."""


class TrainingPath(BaseModel):
    """What a worker reports with each update, and what the server keeps of all such reports."""

    model_config = ConfigDict(frozen=True)

    device: str = ""
    graphs: bool = False
    """Whether steps were replayed from CUDA graphs."""
    streams: int = 1
    """The most clients that trained at once on one GPU."""
    reuses_frozen: bool = False
    """Whether the frozen first layers ran only once for each sample."""
    check: Check = "not needed"
    """What the comparison of that with eager training found."""
    checked_rounds: tuple[int, ...] = ()
    reason: str = ""
    """Why the check failed. Training was eager from then on."""

    def joined(self, other: Self) -> Self:
        """Return the report of both together."""
        if other == self:
            return self
        changes = {
            "device": self.device or other.device,
            "graphs": self.graphs or other.graphs,
            "streams": max(self.streams, other.streams),
            "reuses_frozen": self.reuses_frozen or other.reuses_frozen,
            "check": max(self.check, other.check, key=get_args(Check).index),
            "checked_rounds": tuple(sorted({*self.checked_rounds, *other.checked_rounds})),
            "reason": self.reason or other.reason,
        }
        return self.model_copy(update=changes)

    @property
    def name(self) -> str:
        """The path on which the run ended: `eager`, `graphs`, `streams` or `graphs and streams`."""
        used = {"graphs": self.graphs, "streams": self.streams > 1}
        fast = " and ".join(name for name in used if used[name])
        return fast if fast and self.check != "failed" else "eager"

    def summary(self) -> dict[str, Any]:
        """Return it as summary.json has it."""
        return {"path": self.name, **self.model_dump(mode="json", exclude={"graphs"})}
