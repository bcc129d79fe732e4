"""Pooling the clients' restorations, and deciding which part of a model caused a loss."""

from collections.abc import Sequence

import numpy as np

from fedpeel.analysis.attribution import Restorations

_EXPLAINS = 1 / 3
"""The least share of a loss that a part must recover to be named as its cause."""


def pooled(clients: Sequence[Restorations]) -> Restorations:
    """Add up the clients' sums, keeping only the variants that all clients have."""
    names = [name for name in clients[0].names if all(name in each.names for each in clients)]
    places = [[each.names.index(name) for name in names] for each in clients]
    pairs = list(zip(clients, places, strict=True))
    both_right = np.sum([np.array(each.both_right)[np.ix_(at, at)] for each, at in pairs], 0)
    inside = set.intersection(
        *(
            {(at.index(a), at.index(b)) for a, b in each.inside if a in at and b in at}
            for each, at in pairs
        )
    )
    samples = sum(each.samples for each in clients)
    sums = np.sum([np.array(each.sums)[at] for each, at in pairs], 0) if clients[0].sums else []
    grouped = [np.array(each.excess)[np.ix_(at, at)] for each, at in pairs if each.repeats]
    return Restorations(
        names,
        both_right.tolist(),
        samples,
        sorted(inside),
        [*map(float, sums)],
        np.sum(grouped, 0).tolist() if grouped else [],
        sum(each.repeats for each in clients),
    )


def largest(found: Restorations) -> list[int]:
    """Return the position of the restoration that recovers most, then of those level with it.

    The list is empty unless the loss is beyond noise, and the best restoration recovers at least a
    third of it. Its gain must also be significant after a Bonferroni correction for the number of
    candidates. A list of one is therefore a cause that stands apart from all others.
    """
    everything = found.names.index(("part", "everything"))
    loss, inside = found.between(0, everything), set(found.inside)
    candidates = [
        at
        for at, (kind, _) in enumerate(found.names)
        if kind != "prefix" and at not in (0, everything)
    ]
    if not candidates or loss.interval()[0] <= 0:
        return []
    candidates.sort(key=lambda at: -found.between(0, at).change)
    best, gain = candidates[0], found.between(0, candidates[0])
    if gain.change < _EXPLAINS * loss.change or gain.interval(0.05 / len(candidates))[0] <= 0:
        return []
    level = [
        at
        for at in candidates
        if found.between(at, best).interval()[0] <= 0 < found.between(0, at).change
    ]

    def adds_nothing(at: int) -> bool:
        """Return whether a subset of its tensors does as well, or an earlier entry is the same."""
        return any(
            (other, at) in inside and ((at, other) not in inside or other < at) for other in level
        )

    return [at for at in level if not adds_nothing(at)]
