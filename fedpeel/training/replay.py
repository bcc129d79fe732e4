"""The steps of one `fit`, replayed from graphs.

Launching a step's kernels from Python can take ten times as long as a GPU needs to run them. So
a step of each size runs as usual and is watched, the next is captured, and the others are replays.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedpeel.tasks.batch import Batch
from fedpeel.training.batches import Batches, PrefixOutputs
from fedpeel.training.eager import Backward, EagerLoop, Fit
from fedpeel.training.optimizers import Optimizer
from fedpeel.training.replay_policy import REUSED, GraphError, ReplayPolicy, captured
from fedpeel.training.streams import Replay, Stream
from fedpeel.training.tracing import REBINDS, Trace, storages

_FEWEST_REPLAYS = 3  # a capture costs about two steps, and a check has to see several
_MOST_GRAPHS = 16  # of one loop: each size of a last batch needs its own
_STAGED_BYTES, _STAGED_BATCHES = 2**26, 256


class ReplayedLoop(EagerLoop):
    def __init__(
        self,
        optimizer: Optimizer,
        fit: Fit,
        flops: dict[int, int],
        traces: dict[int, Trace],
        policy: ReplayPolicy,
        stream: Stream,
        lasting: bool,
    ) -> None:
        """A `lasting` one will serve other clients too, so each of its captures pays."""
        super().__init__(optimizer, fit.data, flops)
        self._policy, self._stream, self._lasting = policy, stream, lasting
        batches = _STAGED_BATCHES if lasting else min(_STAGED_BATCHES, len(fit.data))
        self._staged = _Staged(fit.data, batches, max(fit.sizes, default=0))
        self._traces = traces
        self._graphs: dict[int, Replay] = {}
        """Both by the size of the batch."""

    def restart(self, fit: Fit) -> bool:
        """Make it ready for another fit. Return False if its graphs cannot serve that one."""
        self.total.zero_()
        fits = max(fit.sizes, default=0) <= self._staged.capacity
        return fits and self._optimizer.restart(list(fit.groups))

    def plan(self, fit: Fit, can_replay: Callable[[int, int], bool]) -> None:
        """Decide which of the fit's steps may be replayed."""
        steps, self._tensors = len(fit.sizes), fit.tensors
        self._replayable = [can_replay(index, steps) for index in range(steps)]
        self._left = Counter(size for at, size in enumerate(fit.sizes) if self._replayable[at])
        self._inherited, self._replayed = set(self._graphs), set[int]()

    def finish(self) -> None:
        """Tell the policy what was replayed, and let go of the client."""
        for size in self._replayed:
            self._policy.record(tuple(self._traces[size].operations), len(self._replayable))
        if self._replayed & self._inherited:
            self._policy.record(REUSED, 1)
        del self._tensors

    def epoch(self, data: Batches, backward: Backward, first: int) -> None:
        for position, size in enumerate(data.sizes()):
            self._staged.prepare(data, position)
            with data.counting(size, self._flops):
                self._advance(size, backward, first + position)

    def _advance(self, size: int, backward: Backward, index: int) -> None:
        def step() -> None:
            self._step(self._staged.next(size), backward, index)

        if not self._replayable[index]:
            step()
            return
        if size not in self._traces:
            self._traces[size] = self._traced(step)
        elif size in self._graphs or self._is_worth_capturing(size):
            if size not in self._graphs:
                self._graphs[size] = self._captured(step, self._traces[size])
            self._replayed.add(size)
            self._graphs[size]()
        else:
            step()
        self._left[size] -= 1

    def _is_worth_capturing(self, size: int) -> bool:
        return (
            (self._lasting or self._left[size] >= _FEWEST_REPLAYS)
            and len(self._graphs) < _MOST_GRAPHS
            and self._policy.allows(self._traces[size])
        )

    def _traced(self, step: Callable[[], None]) -> Trace:
        """Run the step and return its trace."""
        self._policy.tracing = trace = Trace(self.total.device, not self._policy.trusted)
        before = storages(self._tensors())
        try:
            with trace.watching():
                step()
        finally:
            self._policy.tracing = None
        if storages(self._tensors()).keys() != before.keys():
            trace.obstacle = trace.obstacle or REBINDS
        return trace

    def _captured(self, step: Callable[[], None], first: Trace) -> Replay:
        def compare() -> None:
            again = self._traced(step)
            if problem := again.obstacle or again.difference_from(first):
                raise GraphError(f"a step {problem}")

        if not self._policy.trusted:
            captured(self._stream, compare)  # and dropped: watching can change the kernels
        return captured(self._stream, step)


class _Staged:
    """An epoch's next samples, in order and at fixed addresses, with a cursor on the device.

    A graph gathers its own batch from them, so a replay needs nothing from the host.
    """

    def __init__(self, data: Batches, most_batches: int, largest: int) -> None:
        samples = replace(data, order=None, batch_size=1).rows(0, 1)
        sample_bytes = sum(each[0].numel() * each.element_size() for each in samples)
        fitting = _STAGED_BYTES // (data.batch_size * sample_bytes)
        self._batches = max(1, min(most_batches, fitting))
        # A last batch may be larger than the others, and DP-SGD's have any size.
        self.capacity = max((self._batches + 1) * data.batch_size, largest)
        inputs, labels, domains, *known = self._columns = [
            each.new_empty(self.capacity, *each.shape[1:]) for each in samples
        ]
        outputs = PrefixOutputs(data.outputs.prefix, known) if data.outputs else None
        self._data = replace(
            data, inputs=inputs, labels=labels, domains=domains, meter=None, _outputs=outputs
        )
        self._cursor: Tensor = torch.zeros((), dtype=torch.long, device=inputs.device)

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
