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

PROTOCOLS = {
    "our probe": Protocol(),
    "ours, with BatchNorm recalibrated": Protocol(recalibrated=True),
    "their probe": Protocol.named("l-dawa"),
}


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


def kind(tensor):
    """Return the kind of a tensor by its name, such as `convolution.weight`."""
    *path, name = tensor.split(".")
    if path[0] == "fc":
        return f"projector.{name}"
    return f"{'batchnorm' if 'bn' in path[-1] or path[-1] == '1' else 'convolution'}.{name}"


def norms(run):
    tensors = SavedRun(run.path).network().state_dict()
    return pd.Series({n: float(t.norm()) for n, t in tensors.items() if t.is_floating_point()})


def main(folder):
    runs = by_method(folder)
    for title, protocol in PROTOCOLS.items():
        scores = {method: [probed(run, protocol) for run in own] for method, own in runs.items()}
        scores["untrained"] = [probed(run, protocol, trained=False) for run in runs["fedavg"]]
        show(title, scores, "fedavg")
    deltas = pd.concat(
        run.metrics.query("metric == 'delta'").assign(method=method)
        for method, own in runs.items()
        for run in own
    )
    deltas["kind"], deltas["stage"] = deltas["item"].map(kind), deltas["item"].str.split(".").str[0]
    print(deltas.pivot_table("value", ["method", "kind"], "round").to_string())
    weights = deltas.query("kind == 'convolution.weight'")
    print(weights.pivot_table("value", "method", "stage").to_string())
    pairs = zip(runs["l-dawa"], runs["fairavg"], strict=True)
    ratios = pd.concat(norms(scaled) / norms(plain) for scaled, plain in pairs)
    print("\nL-DAWA's last norms over FairAvg's\n", ratios.groupby(kind).mean().to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
