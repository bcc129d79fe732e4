"""Probes of a finished l-dawa.toml, paired by seed, and L-DAWA's δ by tensor, as Markdown tables.

python benchmarks/l_dawa.py DIR
"""

import sys

import numpy as np
import pandas as pd
import torch
from paired import by_method, show

from fedpeel.trained import SavedRun
from fedpeel.trained.evaluate import batches_of
from fedpeel.trained.protocols import Protocol
from fedpeel.training.hardware import choose_device

PROTOCOLS = {"our probe": Protocol(), "their probe": Protocol.named("l-dawa", epochs=10)}


def probed(run, protocol, trained=True):
    saved, device = SavedRun(run.path), torch.device(choose_device(None))
    dataset, shares = saved.site.dataset, saved.site.shares.values()
    train, test = (
        batches_of(dataset, np.concatenate([each[split] for each in shares]), device)
        for split in ("train", "test")
    )
    everything = [list(range(train.samples))]
    (found,) = protocol.accuracies(lambda: saved.network(None, trained), train, test, everything)
    return 100 * found


def main(folder):
    runs = by_method(folder)
    for title, protocol in PROTOCOLS.items():
        scores = {method: [probed(run, protocol) for run in own] for method, own in runs.items()}
        scores["untrained"] = [probed(run, protocol, trained=False) for run in runs["fedavg"]]
        show(title, scores, "fedavg")
    metrics = pd.concat(run.metrics for run in runs["l-dawa"]).query("metric == 'delta'")
    print(metrics.pivot_table("value", "item", "round", sort=False).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
