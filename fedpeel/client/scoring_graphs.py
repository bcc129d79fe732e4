"""Replaying the pass over a client's held-out samples from a CUDA graph."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor
from torch.utils._pytree import tree_map

from fedpeel.training.batches import Batches
from fedpeel.training.loops import Loops
from fedpeel.training.replay_policy import GraphError, captured
from fedpeel.training.streams import Replay, Stream
from fedpeel.training.tracing import Trace
from fedpeel.trees import Tree, same_values, size_in_bytes

_MOST_GRAPHS, _MOST_BYTES = 64, 2**28
Pass = Callable[[Batches], Tree]


@dataclass(frozen=True)
class _Graph:
    replay: Replay
    result: Tree
    """Each replay writes into these tensors."""
    samples: Batches
    """It reads these."""


class ScoringGraphs:
    """One set of modules' graphs. A pass is captured when it comes up for the second time."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._room = _MOST_BYTES

    def run(self, key: Hashable, forward: Pass, samples: Batches) -> Tree:
        """Return `forward(samples)`. The same key must mean the same work on the same samples."""
        stream, policy = self._loops.stream, self._loops.policy
        if stream is None or not (policy.enabled and (policy.keeps or policy.pins)):
            return forward(samples)
        if graph := self._graphs.get(key):
            graph.replay()
            result: Tree = tree_map(Tensor.clone, graph.result)
            return result
        has_room = len(self._graphs) < _MOST_GRAPHS and self._room > 0
        if key not in self._seen or key in self._graphs or not has_room:
            self._seen.add(key)
            return forward(samples)
        trace, self._graphs[key] = Trace(samples.labels.device), None
        with trace.watching():
            result = forward(samples)
        if not trace.obstacle:
            self._graphs[key] = self._proven(stream, forward, samples, result)
        return result

    def _proven(self, stream: Stream, forward: Pass, samples: Batches, wanted: Tree) -> _Graph:
        """Capture the pass, and raise GraphError unless a replay gives the eager result."""
        result: Tree = {}
        replay = captured(stream, lambda: result.update(forward(samples)))
        replay()
        if not same_values(*tree_map(Tensor.nan_to_num, (result, wanted))):
            raise GraphError("they gave other scores than an eager pass")
        self._room -= size_in_bytes(result) + getattr(samples.inputs, "nbytes", 0)
        return _Graph(replay, result, samples)
