"""Choosing the loop for a `fit`, and keeping graphs and measurements for the next client."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from fedpeel.randomness import seeded
from fedpeel.training.eager import EagerLoop, Fit
from fedpeel.training.flops import FlopMeter
from fedpeel.training.pinned import Pinned
from fedpeel.training.recipe import Recipe
from fedpeel.training.replay import ReplayedLoop
from fedpeel.training.replay_policy import ReplayPolicy
from fedpeel.training.streams import Stream
from fedpeel.training.tracing import Trace
from fedpeel.trees import copy_all

_MOST_KEPT = 2  # a method may train two parts in turn


@dataclass
class _Rehearsed:
    """The FLOPs and traces of a step that all clients share, by batch size."""

    flops: dict[int, int] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)

    def complete(self, fit: Fit) -> None:
        """Measure a trial step for each batch size that is new, and undo its effects.

        Watching a step can change its gradients' last bits. So real steps must be watched in every
        fit or in none, whatever their worker has happened to see before.
        """
        for size in sorted(set(fit.sizes) - self.traces.keys() - {0}):
            batch, trace = fit.data.example(size), Trace(fit.data.labels.device)
            # Restoring through `data` keeps a frozen buffer from counting as changed.
            changing = [each.data for each in fit.tensors() if not isinstance(each, nn.Parameter)]
            before = [each.clone() for each in changing]
            with seeded("rehearsal"), FlopMeter().batch(size, self.flops), trace.watching():
                fit.backward(batch, 0)
            self.traces[size] = trace
            nn.ModuleList(fit.modules.values()).zero_grad()
            copy_all(changing, before)


@dataclass
class Loops:
    """Chooses the eager or replayed loop for each `fit`, and keeps one set of modules' graphs."""

    recipe: Recipe
    can_replay: Callable[[int, int], bool]
    policy: ReplayPolicy
    stream: Stream | None
    _rehearsed: dict[Hashable, _Rehearsed] = field(default_factory=dict)
    _kept: dict[Hashable, tuple[ReplayedLoop, Pinned]] = field(default_factory=dict)

    @property
    def replays(self) -> bool:
        """Whether steps may be replayed from graphs."""
        return self.stream is not None and self.policy.enabled

    @contextmanager
    def running(self, fit: Fit) -> Iterator[EagerLoop]:
        """Yield the loop that takes this fit's steps."""
        pins = self.policy.pins and self.stream is not None
        lasting = fit.repeats and (self.policy.keeps or pins)
        trees = [fit.draw, *fit.trees()] if lasting and pins else [fit.draw]
        trained = (tuple(map(id, group)) for group in fit.groups.values())
        key = *fit.modules, *trained, Pinned.layout(trees), fit.data.outputs is None
        known = _Rehearsed()
        if lasting:
            known = self._rehearsed.setdefault(key, known)
            known.complete(fit)
        if self.stream is None or not self.replays:
            yield EagerLoop(self.recipe.new_optimizer(fit.groups), fit.data, known.flops)
            return
        if lasting and key in self._kept and self._kept[key][0].restart(fit):
            loop, pinned = self._kept[key]
        else:
            optimizer = self.recipe.new_optimizer(fit.groups)
            pinned = Pinned(trees)
            loop = ReplayedLoop(
                optimizer, fit, known.flops, known.traces, self.policy, self.stream, lasting
            )
        if lasting:
            self._keep(key, loop, pinned)
        loop.plan(fit, self.can_replay)
        try:
            with pinned.holding(trees):
                yield loop
        finally:
            loop.finish()

    def _keep(self, key: Hashable, loop: ReplayedLoop, pinned: Pinned) -> None:
        """Keep the loop for later fits, and drop the least recently used if there are too many."""
        self._kept.pop(key, None)
        self._kept[key] = loop, pinned
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
