"""The steps of one `fit`, replayed from graphs.

Launching a step's kernels from Python can take ten times as long as a GPU needs to run them. So
a step of each size runs as usual and is watched, the next is captured, and the others are replays.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedpeel.errors import describe
from fedpeel.training.batches import Batch, Batches
from fedpeel.training.eager import Backward, EagerLoop
from fedpeel.training.optimizers import Optimizer
from fedpeel.training.streams import Replay, Stream
from fedpeel.training.tracing import Trace

_FEWEST_REPLAYS = 3  # a capture costs about two steps, and a check has to see several
_MOST_GRAPHS = 16  # of one loop: each size of a last batch needs its own
_STAGED_BYTES, _STAGED_BATCHES = 2**26, 256


class CaptureError(BaseException):
    """The step's Python has run and its kernels have not, so the client has to start again.

    It is no Exception, so that the client's own code does not catch it.
    """


@dataclass
class ReplayPolicy:
    """Which steps a worker replays. A replay repeats whatever Python decided in the capture."""

    trusted: bool
    """Whether all of a step's code is built in. If not, each kind of step needs a check first."""
    keeps: bool
    """Whether a step also reads only the modules and the batch: its graph serves any client."""
    declares: bool
    """Whether the method is built in, so that `can_replay` names every step of its own kind."""
    enabled: bool = True
    checked: dict[Hashable, int] = field(default_factory=dict)
    """By a step's operations: the longest `fit` in which its replays gave the eager result."""
    unchecked: dict[Hashable, int] = field(default_factory=dict)
    """The same for those that have run eagerly for want of a check."""
    notes: list[str] = field(default_factory=list)
    tracing: Trace | None = None

    def index_is_read(self) -> None:
        """By a hook, which may then do something else in each step."""
        if self.tracing and not self.declares:
            self.tracing.obstacle = self.tracing.obstacle or "reads `step.index`"

    def allows(self, trace: Trace, steps: int) -> bool:
        if trace.obstacle:
            self._note(trace.obstacle)
            return False
        kind = tuple(trace.operations)
        if self.trusted or steps <= self.checked.get(kind, 0):
            return True
        self.unchecked[kind] = max(steps, self.unchecked.get(kind, 0))
        return False

    def disable(self, reason: str) -> None:
        self.enabled = False
        self._note(reason)

    def _note(self, reason: str) -> None:
        note = (
            f"Training runs without CUDA graphs, and so more slowly, where a step {reason}. "
            "Its results are the same. graphs=false silences this."
        )
        self.notes += [note] * (note not in self.notes)


class ReplayedLoop(EagerLoop):
    def __init__(
        self,
        optimizer: Optimizer,
        data: Batches,
        flops: dict[int, int],
        traces: dict[int, Trace],
        policy: ReplayPolicy,
        stream: Stream,
        lasting: bool,
    ) -> None:
        """A `lasting` one will serve other clients too, so each of its captures pays."""
        super().__init__(optimizer, data, flops)
        self._policy, self._stream, self._lasting = policy, stream, lasting
        self._staged = _Staged(
            data, _STAGED_BATCHES if lasting else min(_STAGED_BATCHES, len(data))
        )
        self._traces = traces
        self._graphs: dict[int, Replay] = {}
        """Both by the size of the batch."""

    def restart(self) -> None:
        self._optimizer.restart()
        self.total.zero_()

    def plan(self, sizes: list[int], can_replay: Callable[[int, int], bool]) -> None:
        """For a fit whose steps have batches of these sizes."""
        self._replayable = [can_replay(index, len(sizes)) for index in range(len(sizes))]
        self._left = Counter(size for at, size in enumerate(sizes) if self._replayable[at])

    def epoch(self, data: Batches, backward: Backward, first: int) -> None:
        for position, size in enumerate(data.sizes()):
            self._staged.prepare(data, position)
            with data.counting(size, self._flops):
                self._advance(size, backward, first + position)

    def _advance(self, size: int, backward: Backward, index: int) -> None:
        def step() -> None:
            self._step(self._staged.next(size), backward, index)

        if not self._replayable[index]:
            return step()
        if size not in self._traces:
            self._traces[size] = self._traced(step)
        else:
            if size not in self._graphs and self._is_worth_capturing(size):
                self._graphs[size] = self._captured(step, self._traces[size])
            self._graphs.get(size, step)()
        self._left[size] -= 1
        return None

    def _is_worth_capturing(self, size: int) -> bool:
        return (
            (self._lasting or self._left[size] >= _FEWEST_REPLAYS)
            and len(self._graphs) < _MOST_GRAPHS
            and self._policy.allows(self._traces[size], len(self._replayable))
        )

    def _traced(self, step: Callable[[], None]) -> Trace:
        self._policy.tracing = trace = Trace(self.total.device)
        try:
            with trace.watching():
                step()
        finally:
            self._policy.tracing = None
        return trace

    def _captured(self, step: Callable[[], None], first: Trace) -> Replay:
        def compare() -> None:
            again = self._traced(step)
            if again.obstacle or not again.repeats(first):
                raise CaptureError(again.obstacle or "differs from the one before it")

        try:
            if not self._policy.trusted:
                self._stream.capture(compare)  # and dropped: watching can change the kernels
            return self._stream.capture(step)
        except Exception as error:
            raise CaptureError(f"cannot be captured ({describe(error)[:120]})") from None


class _Staged:
    """An epoch's next samples, in order and at fixed addresses, with a cursor on the device.

    A graph gathers its own batch from them, so a replay needs nothing from the host.
    """

    def __init__(self, data: Batches, most_batches: int) -> None:
        sample = data.inputs[:1]
        fitting = _STAGED_BYTES // (data.batch_size * sample.numel() * sample.element_size())
        self._batches = max(1, min(most_batches, fitting))
        rows = (self._batches + 1) * data.batch_size  # a last batch may be the larger
        inputs, labels, domains = self._columns = [
            each.new_empty(rows, *each.shape[1:]) for each in (sample, data.labels, data.domains)
        ]
        self._data = replace(data, inputs=inputs, labels=labels, domains=domains, meter=None)
        self._cursor: Tensor = torch.zeros((), dtype=torch.long, device=sample.device)

    def prepare(self, data: Batches, position: int) -> None:
        """Before each batch of an epoch."""
        if position % self._batches == 0:
            rows = data.rows(position, position + self._batches)
            for column, own in zip(self._columns, rows, strict=True):
                column[: len(own)].copy_(own)
            self._cursor.zero_()

    def next(self, size: int) -> Batch:
        order = torch.arange(size, device=self._cursor.device) + self._cursor
        self._cursor.add_(size)
        return replace(self._data, order=order, batch_size=size).batch(0)
