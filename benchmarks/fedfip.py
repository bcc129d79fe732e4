"""Accuracy, uploads and masks of a finished fedfip.toml, paired by seed, as Markdown tables.

python benchmarks/fedfip.py DIR
"""

import sys

import numpy as np
from paired import by_method, show

PRUNED, PRIVATE, SHARED = range(3)


def roles(run):
    """Return each channel's role in each round, as the matrix that the report draws."""
    (exhibit,) = run.attachment("exhibits")
    return np.concatenate([panel.values for panel in exhibit.panels], axis=1)


def returning(run):
    """Return the share (%) of unshared channels that are shared in the next round."""
    outside = roles(run) != SHARED
    return 100 * (outside[:-1] & ~outside[1:]).sum() / outside[:-1].sum()


def reactivated(run):
    """Return the share (%) of unshared channels that a client has switched on for itself."""
    found = roles(run)
    return 100 * (found == PRIVATE).sum() / (found != SHARED).sum()


FIGURES = {
    "global accuracy (%), mean over domains": lambda run: (
        100 * run.score("domain-mean-accuracy", "global")
    ),
    "global accuracy (%), pooled": lambda run: 100 * run.accuracy["global"],
    "post accuracy (%), mean over domains": lambda run: (
        100 * run.score("domain-mean-accuracy", "post")
    ),
    "uploads (MB)": lambda run: run.clients.bytes_up.sum() / 1e6,
}
MASKS = {
    "pruned channels (%) that are shared in the next round": returning,
    "pruned channels (%) that a client switches on": reactivated,
}


def main(folder):
    runs = by_method(folder)
    pruning = [method for method in runs if method != "fedavg"]
    parts = ["no contrast", "fedfip keep=0.8", "the mask alone keep=0.8"]
    for figures, methods in ((FIGURES, list(runs)), (FIGURES, parts), (MASKS, pruning)):
        for title, figure in figures.items():
            show(title, {each: [figure(run) for run in runs[each]] for each in methods}, methods[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
