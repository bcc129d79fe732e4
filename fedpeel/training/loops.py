"""Choosing the loop for a `fit`, and keeping what the next client's can use again."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from torch import nn

from fedpeel.randomness import seeded
from fedpeel.training.batches import Batches
from fedpeel.training.eager import Backward, EagerLoop
from fedpeel.training.flops import FlopMeter
from fedpeel.training.optimizers import Groups
from fedpeel.training.recipe import Recipe
from fedpeel.training.replay import ReplayedLoop, ReplayPolicy
from fedpeel.training.streams import Stream
from fedpeel.training.tracing import Trace

_MOST_KEPT = 2  # a method may train two parts in turn, and a schedule outdates both every round


@dataclass(frozen=True)
class Fit:
    modules: Mapping[str, nn.Module]
    groups: Groups
    data: Batches
    sizes: list[int]
    """Of each step's batch."""
    backward: Backward
    own_loss: bool


@dataclass
class _Rehearsed:
    """What is known of a step that all clients share, by the size of its batch."""

    flops: dict[int, int] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)

    def complete(self, fit: Fit) -> None:
        """Watch a step of each new size, and throw it away.

        Watching can change a gradient's last bits. So a real step is watched either in every fit
        or in none, and never by what its worker happens to have seen.
        """
        new = {size: at for at, size in enumerate(fit.data.sizes()) if size not in self.traces}
        for size, position in new.items():
            modules = nn.ModuleList(fit.modules.values())
            batch, trace = fit.data.batch(position), Trace(fit.data.labels.device)
            statistics = {buffer: buffer.clone() for buffer in modules.buffers()}
            with seeded("rehearsal"), FlopMeter().batch(size, self.flops), trace.watching():
                fit.backward(batch, 0)
            self.traces[size] = trace
            modules.zero_grad()
            for buffer, before in statistics.items():
                buffer.copy_(before)


@dataclass
class Loops:
    """Of one set of modules."""

    recipe: Recipe
    can_replay: Callable[[int, int], bool]
    policy: ReplayPolicy
    stream: Stream | None
    _rehearsed: dict[Hashable, _Rehearsed] = field(default_factory=dict)
    _kept: dict[Hashable, ReplayedLoop] = field(default_factory=dict)

    @property
    def replays(self) -> bool:
        return self.stream is not None and self.policy.enabled

    def begin(self, fit: Fit) -> EagerLoop:
        lasting, known = self.policy.keeps and not fit.own_loss, _Rehearsed()
        trained = *fit.modules, *(tuple(map(id, group)) for group in fit.groups.values())
        if lasting:
            known = self._rehearsed.setdefault(trained, known)
            known.complete(fit)
        if self.stream is None or not self.replays:
            return EagerLoop(self.recipe.new_optimizer(fit.groups), fit.data, known.flops)
        key = trained, *fit.groups  # a graph holds its learning rates
        if lasting and key in self._kept:
            loop = self._kept.pop(key)
            loop.restart()
        else:
            optimizer = self.recipe.new_optimizer(fit.groups)
            loop = ReplayedLoop(
                optimizer, fit.data, known.flops, known.traces, self.policy, self.stream, lasting
            )
        if lasting:
            self._kept = dict([*self._kept.items(), (key, loop)][-_MOST_KEPT:])
        loop.plan(fit.sizes, self.can_replay)
        return loop
