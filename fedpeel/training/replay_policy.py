"""Which steps a worker replays from graphs, and a record of those that it has replayed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from fedpeel.errors import describe
from fedpeel.training.streams import Replay, Stream
from fedpeel.training.tracing import Trace

REUSED = "a graph from an earlier fit"


class GraphError(BaseException):
    """A capture has failed or a replay has gone wrong, so the client has to start again.

    It does not derive from `Exception`, so that a strategy's own handlers cannot catch it.
    """

    def __init__(self, reason: str, cause: str = "") -> None:
        super().__init__(reason)
        self.cause = cause
        """The text of the error that led to this one."""


@dataclass
class ReplayPolicy:
    """The rules for replaying steps. A replay repeats whatever Python decided in the capture."""

    note: Callable[[str], None]
    """The function that shows a message to the user."""
    trusted: bool
    """Whether all of a step's code is built in."""
    keeps: bool
    """Whether a built-in step reads only modules and batch, so that its graph serves any client."""
    pins: bool
    """Whether a step's graph serves any client once `state` and `received` have fixed addresses."""
    declares: bool
    """Whether the strategy is built in, so that `can_replay` rules out every step that differs."""
    enabled: bool = True
    used: dict[Hashable, int] = field(default_factory=dict)
    """The kinds of step that the current client has replayed, each with its longest `fit`."""
    tracing: Trace | None = None
    """The trace of the step that is being watched right now."""

    def index_is_read(self) -> None:
        """Record that a hook has read `step.index`, and so may do something else in each step."""
        if self.tracing and not self.declares:
            self.tracing.obstacle = self.tracing.obstacle or "reads `step.index`"

    def allows(self, trace: Trace) -> bool:
        """Return whether a graph can hold this step. If not, tell the user why."""
        if trace.obstacle:
            self.note(
                "Training runs without CUDA graphs, and so more slowly, where a step "
                f"{trace.obstacle}. Its results are the same. graphs=false silences this."
            )
        return not trace.obstacle

    def record(self, kind: Hashable, steps: int) -> None:
        """Record a replay in a `fit` of so many steps. Only a user's step can depend on those."""
        self.used[kind] = max(1 if self.trusted else steps, self.used.get(kind, 0))


def captured(stream: Stream, step: Callable[[], None]) -> Replay:
    """Return the step as a graph, or raise GraphError."""
    try:
        return stream.capture(step)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise GraphError("a step cannot be captured", describe(error)) from None
