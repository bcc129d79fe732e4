"""Probes and weight norms of a finished l-dawa-width.toml, paired by seed, as Markdown tables.

python benchmarks/l_dawa_width.py DIR CIFAR10
"""

import sys
from collections import defaultdict
from statistics import geometric_mean

from l_dawa import kind, norms
from paired import by_method, show

from fedpeel.data import DataSettings
from fedpeel.trained import SavedRun
from fedpeel.trained.probe import Prober
from fedpeel.trained.protocols import Protocol

PROBED = 18_000  # the runs' own 400 test images are too few to tell the methods apart


def probed(run, data):
    prober = Prober(SavedRun(run.path), [1], Protocol.named("l-dawa"))
    (probe,) = prober.pooled(None, DataSettings(name=data, limit=PROBED))
    return 100 * probe.accuracy, 100 * probe.untrained


def size(run):
    """Return the geometric mean of the convolutions' norms."""
    return geometric_mean(norms(run).groupby(kind).get_group("convolution.weight"))


def main(folder, data):
    widths = defaultdict(lambda: defaultdict(list))
    for method, runs in by_method(folder).items():
        for run in runs:
            widths[run.settings["model"]["width"]][method].append(run)
    for width, methods in widths.items():
        found = {method: [probed(run, data) for run in own] for method, own in methods.items()}
        scores = {method: [trained for trained, _ in own] for method, own in found.items()}
        scores["untrained"] = [untrained for _, untrained in found["fedavg"]]
        show(f"probe accuracy (%) at width {width}", scores, "fedavg")
        sizes = {method: list(map(size, own)) for method, own in methods.items()}
        show(f"the convolutions' norm at width {width}", sizes, "fedavg")


if __name__ == "__main__":
    main(*sys.argv[1:])
