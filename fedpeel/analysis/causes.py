"""Which part of a model to name as the cause of a loss, if the samples single one out."""

from collections.abc import Sequence

import numpy as np

from fedpeel.analysis.attribution import Restorations

_EXPLAINS = 1 / 3


def pooled(clients: Sequence[Restorations]) -> Restorations:
    """Where their models differ, it has what all of them have."""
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
    return Restorations(names, both_right.tolist(), samples, sorted(inside), [*map(float, sums)])


def largest(found: Restorations) -> list[int]:
    """The restoration that recovers most, and after it those that cannot be told from it.

    It is empty unless there is a loss beyond noise, of which that one recovers a third or more,
    beyond the noise of the best among so many. So a list of one is a cause that stands apart.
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
        """A part of it does as well, or it is another's second name."""
        return any(
            (other, at) in inside and ((at, other) not in inside or other < at) for other in level
        )

    return [at for at in level if not adds_nothing(at)]
