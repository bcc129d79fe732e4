"""Where a loss of accuracy comes from: put earlier layers back, and see how much of it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedpeel.analysis.blocks import blocks
from fedpeel.analysis.kinds import NORMS, is_inside, side_branches
from fedpeel.analysis.paired import Discordant, Estimate, Paired

Attribution = dict[str, dict[str, float]]
"""The accuracy with one `block`, a `prefix` up to a block, or a `part` put back, by name."""

Name = tuple[str, str]
"""A restoration's kind and name."""

_FEWEST_BLOCKS, _MOST_BLOCKS = 8, 20


@dataclass(frozen=True)
class Restorations:
    """Counts that add up over clients, from which any two restorations can be compared."""

    names: list[Name]
    """The first is the model as it is."""
    both_right: list[list[int | float]]
    """For each two of them, the samples that are right under both: the sum of scores' products."""
    samples: int
    inside: list[tuple[int, int]]
    """The pairs of which the second puts back all that the first does."""
    sums: list[float] = field(default_factory=list)
    """Of each one's scores, where a sample is not just right or wrong."""

    @classmethod
    def of(cls, right: Mapping[Name, Tensor], inside: Sequence[tuple[int, int]] = ()) -> Self:
        """From whether each restoration gets each sample right, or else the sample's score."""
        table = torch.stack(list(right.values())).cpu()
        products, sums = table.double() @ table.double().T, table.double().sum(1).tolist()
        if table.dtype == torch.bool:
            products, sums = products.long(), []
        return cls(list(right), products.tolist(), table.shape[1], list(inside), sums)

    def contrast(self, added: Sequence[Name], subtracted: Sequence[Name]) -> Estimate:
        """Of their scores."""
        signs = np.array([added.count(name) - subtracted.count(name) for name in self.names])
        total, squares = signs @ self._totals(), signs @ np.array(self.both_right) @ signs
        if not self.sums:
            return Estimate.of(int(total), int(squares), self.samples)
        paired = Paired(float(total), float(squares), self.samples)
        return Estimate(paired.change, *paired.interval())

    def between(self, first: int, second: int) -> Discordant | Paired:
        right, both = self.both_right, self.both_right[first][second]
        gained, lost = right[second][second] - both, right[first][first] - both
        if self.sums:
            return Paired(self.sums[second] - self.sums[first], gained + lost, self.samples)
        return Discordant(int(gained), int(lost), self.samples)

    def accuracies(self) -> Attribution:
        found: Attribution = {}
        for (kind, name), total in zip(self.names, self._totals(), strict=True):
            found.setdefault(kind, {})[name] = total / self.samples
        return found

    def _totals(self) -> list[float]:
        return self.sums or [row[at] for at, row in enumerate(self.both_right)]


@torch.no_grad()
def attribute(
    model: nn.Module,
    earlier: Mapping[str, Tensor],
    right: Callable[[], Tensor],
    head: str | None = None,
) -> Restorations:
    """Score `model`, in the mode that it is in, with groups of its tensors taken from `earlier`.

    `right` runs the model, and tells which samples it gets right. The default `head` is the last
    linear layer that runs. The model is left as it was.
    """
    own, known = model.state_dict(), dict[frozenset[str], Tensor]()
    changed = {key for key in own if not own[key].equal(earlier[key].to(own[key].device))}
    with execution_order(model) as order:
        known[frozenset()] = right().cpu()
    groups = groups_of(model, order, head)
    restored = [frozenset(changed.intersection(keys)) for keys in groups.values()]
    for keys in restored:
        if keys not in known:
            with replaced(own, {key: earlier[key] for key in keys}):
                known[keys] = right().cpu()
    inside = [
        (first, second)
        for first, keys in enumerate(restored)
        for second, others in enumerate(restored)
        if first != second and keys <= others
    ]
    right_under = {name: known[keys] for name, keys in zip(groups, restored, strict=True)}
    return Restorations.of(right_under, inside)


def groups_of(model: nn.Module, order: list[str], head: str | None) -> dict[Name, Iterable[str]]:
    """Blocks lie on the way from the input to the head. All else is a part."""
    every, modules = list(model.state_dict()), dict(model.named_modules())
    sides = side_branches(model)
    keys = [key for key in every if "." in key and not is_inside(key, sides)]
    linear = [n for n in order if isinstance(modules[n], nn.Linear) and not is_inside(n, sides)]
    head = head if head and not is_inside(head, sides) else next(reversed(linear), None)
    norm = [key for key in keys if isinstance(modules.get(key.rpartition(".")[0]), NORMS)]
    parts = {
        "head": [key for key in keys if key.startswith(f"{head}.")],
        "norm": norm,
        "norm statistics": [key for key in norm if ".running_" in key],
        **{side: [key for key in every if is_inside(key, [side])] for side in sides},
        **{key: [key] for key in every if "." not in key},
    }
    parts = {
        "nothing": [],
        **{name: own for name, own in parts.items() if own},
        "everything": every,
    }
    cut = blocks(model, _FEWEST_BLOCKS, _MOST_BLOCKS, order, keys)
    prefixes = dict(zip(cut, accumulate(cut.values()), strict=True))
    kinds = {"part": parts, "block": cut, "prefix": prefixes}
    return {(kind, name): own for kind, named in kinds.items() for name, own in named.items()}


@contextmanager
def execution_order(model: nn.Module) -> Iterator[list[str]]:
    order: list[str] = []

    def note(name: str, module: nn.Module, *_: Any) -> None:
        # Attention uses its output projection without calling it.
        inner = module.named_children() if isinstance(module, nn.MultiheadAttention) else ()
        order.extend([name, *(f"{name}.{child}" for child, _ in inner)])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        yield order


@contextmanager
def replaced(own: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Iterator[None]:
    kept = {key: own[key].clone() for key in other}
    try:
        for key, tensor in other.items():
            own[key].copy_(tensor)
        yield
    finally:
        for key, tensor in kept.items():
            own[key].copy_(tensor)
