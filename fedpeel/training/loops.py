"""Choosing the loop for a `fit`, and keeping what the next client's can use again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from fedpeel.training.batches import Batches
from fedpeel.training.eager import EagerLoop
from fedpeel.training.optimizers import Groups
from fedpeel.training.recipe import Recipe
from fedpeel.training.replay import ReplayedLoop, ReplayPolicy
from fedpeel.training.streams import Stream

_MOST_KEPT = 2  # a method may train two parts in turn, and a schedule outdates both every round


@dataclass(frozen=True)
class Fit:
    modules: tuple[str, ...]
    groups: Groups
    data: Batches
    epochs: int
    own_loss: bool


@dataclass
class Loops:
    """Of one set of modules."""

    recipe: Recipe
    can_replay: Callable[[int, int], bool]
    policy: ReplayPolicy
    stream: Stream | None
    _flops: dict[Hashable, dict[int, int]] = field(default_factory=dict)
    _kept: dict[Hashable, ReplayedLoop] = field(default_factory=dict)

    @property
    def replays(self) -> bool:
        return self.stream is not None and self.policy.enabled

    def begin(self, fit: Fit) -> EagerLoop:
        lasting = self.policy.keeps and not fit.own_loss
        trained = fit.modules, *(tuple(map(id, group)) for group in fit.groups.values())
        flops = self._flops.setdefault(trained, {}) if lasting else {}
        if self.stream is None or not self.replays:
            return EagerLoop(self.recipe.new_optimizer(fit.groups), fit.data, flops)
        key = trained, *fit.groups  # a graph holds its learning rates
        if loop := self._kept.pop(key, None) if lasting else None:
            loop.restart()
        else:
            optimizer = self.recipe.new_optimizer(fit.groups)
            loop = ReplayedLoop(optimizer, fit.data, flops, self.policy, self.stream, lasting)
        if lasting:
            self._kept = dict([*self._kept.items(), (key, loop)][-_MOST_KEPT:])
        loop.plan(fit.data.sizes() * fit.epochs, self.can_replay)
        return loop
