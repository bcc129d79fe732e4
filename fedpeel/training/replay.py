"""The training loop that replays steps from CUDA graphs.

Launching a step's kernels from Python can take ten times as long as a GPU needs to run them. So for
each batch size, the first step runs as usual and is watched, the second is captured as a graph, and
all later ones replay that graph.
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
_MOST_GRAPHS = 16  # in one loop, where each size of batch needs its own graph
_STAGED_BYTES = 2**26
_STAGED_BATCHES = 256


class ReplayedLoop(EagerLoop):
    """Runs the steps of a `fit` from graphs, with one trace and one graph for each batch size.

    A `lasting` loop will serve other clients too, so a capture pays even if few steps are left.
    """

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
        super().__init__(optimizer, fit.data, flops)
        self._policy, self._stream, self._lasting = policy, stream, lasting
        batches = _STAGED_BATCHES if lasting else min(_STAGED_BATCHES, len(fit.data))
        self._staged = _Staged(fit.data, batches, max(fit.sizes, default=0))
        self._traces = traces
        self._graphs: dict[int, Replay] = {}

    def restart(self, fit: Fit) -> bool:
        """Prepare the loop for another fit. Return False if its graphs cannot serve that fit."""
        self.total.zero_()
        fits = max(fit.sizes, default=0) <= self._staged.capacity
        return fits and self._optimizer.restart(list(fit.groups))

    def plan(self, fit: Fit, can_replay: Callable[[int, int], bool]) -> None:
        """Decide which of the fit's steps may be replayed."""
        steps = len(fit.sizes)
        self._tensors = fit.tensors
        self._replayable = [can_replay(index, steps) for index in range(steps)]
        self._left = Counter(size for at, size in enumerate(fit.sizes) if self._replayable[at])
        self._inherited = set(self._graphs)
        self._replayed: set[int] = set()

    def finish(self) -> None:
        """Tell the policy what was replayed, and drop the reference to the client's tensors."""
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
        """Take one step: eagerly, under a trace, or from a graph."""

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
        trace = Trace(self.total.device, follows_memory=not self._policy.trusted)
        self._policy.tracing = trace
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
        """Return the step as a graph. A user's step must repeat what the `first` trace saw."""

        def compare() -> None:
            again = self._traced(step)
            if problem := again.obstacle or again.difference_from(first):
                raise GraphError(f"a step {problem}")

        if not self._policy.trusted:
            # This graph is dropped, because watching a step can change its kernels.
            captured(self._stream, compare)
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
        self._columns = [each.new_empty(self.capacity, *each.shape[1:]) for each in samples]
        inputs, labels, domains, *known = self._columns
        outputs = PrefixOutputs(data.outputs.prefix, known) if data.outputs else None
        self._data = replace(
            data, inputs=inputs, labels=labels, domains=domains, meter=None, _outputs=outputs
        )
        self._cursor: Tensor = torch.zeros((), dtype=torch.long, device=inputs.device)

    def prepare(self, data: Batches, position: int) -> None:
        """Copy in the next samples if the staged ones are used up. Call this before each batch."""
        if position % self._batches == 0:
            rows = data.rows(position, position + self._batches)
            for column, own in zip(self._columns, rows, strict=True):
                column[: len(own)].copy_(own)
            self._cursor.zero_()

    def next(self, size: int) -> Batch:
        """Return the batch at the cursor, and advance the cursor."""
        order = torch.arange(size, device=self._cursor.device) + self._cursor
        self._cursor.add_(size)
        return replace(self._data, order=order, batch_size=size).batch(0)
