"""Cutting any network into a few blocks, from its input to its head."""

import math
from collections.abc import Sequence

from torch import nn

from fedpeel.analysis.kinds import NORMS


def blocks(
    model: nn.Module,
    fewest: int,
    most: int,
    order: Sequence[str] = (),
    keys: Sequence[str] | None = None,
) -> dict[str, list[str]]:
    """Cut a model into blocks, and return the state-dict keys of each by the block's name.

    The blocks are the modules at the outermost level that gives at least `fewest`. If there are
    more than `most`, neighbours are merged. A normalisation layer joins the block before it.

    `order` lists the modules in the order in which they run. Modules that it lacks come last, in
    the order of their definition. With `keys`, only those tensors are assigned to blocks.
    """
    owned: dict[str, list[str]] = {}
    for key in model.state_dict() if keys is None else keys:
        owned.setdefault(key.rpartition(".")[0], []).append(key)
    loose = owned.pop("", [])  # tensors of the model itself, which go with the first block
    position = {name: at for at, name in enumerate(dict.fromkeys(order))}
    owners = sorted(owned, key=lambda name: position.get(name, len(position)))
    modules = dict(model.named_modules(remove_duplicate=False))
    norms = {name for name in owners if isinstance(modules.get(name), NORMS)}
    found: dict[str, list[str]] = {}
    for depth in range(1, 2 + max((name.count(".") for name in owners), default=0)):
        found = _cut(owners, depth, norms)
        if len(found) >= fewest:
            break
    names, size = list(found), max(1, math.ceil(len(found) / most))
    result: dict[str, list[str]] = {}
    for start in range(0, len(names), size):
        run = names[start : start + size]
        own = [key for name in run for owner in found[name] for key in owned[owner]]
        result[" … ".join(dict.fromkeys((run[0], run[-1])))] = loose + own if start == 0 else own
    return result


def _cut(owners: list[str], depth: int, norms: set[str]) -> dict[str, list[str]]:
    """Group modules by the first `depth` parts of their names. Norms join the group before."""
    groups: dict[str, list[str]] = {}
    for owner in owners:
        groups.setdefault(".".join(owner.split(".")[:depth]), []).append(owner)
    merged: dict[str, list[str]] = {}
    for name, members in groups.items():
        follows = merged and norms.issuperset(members)
        merged.setdefault(next(reversed(merged)) if follows else name, []).extend(members)
    return merged
