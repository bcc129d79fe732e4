"""How FedARA's accuracy depends on the split, as a Markdown table.

python benchmarks/fedara_splits.py [DIR]

It gives the accuracy of predicting each client's largest class, over 200 splits of FedARA's kind.
With a finished fedara-authors.toml in DIR, it also gives each seed's scores beside that accuracy.
"""

import sys

import numpy as np
from paired import by_method, show

from fedpeel.data.partitions import Dirichlet
from fedpeel.report.largest_class import largest_class_score

LABELS = np.arange(60_000) % 10  # CIFAR-10's classes are of equal size


def largest_class(seed):
    partition = Dirichlet(alpha=0.1, self_balancing=True, min_samples=40)
    owners = partition.assign_labelled(LABELS, 20, np.random.default_rng(seed))
    return 100 * sum(np.bincount(LABELS[owners == at]).max() for at in range(20)) / len(LABELS)


def by_split(folder):
    runs = by_method(folder)
    scores = {method: [100 * run.accuracy["pre"] for run in own] for method, own in runs.items()}
    largest = [100 * largest_class_score(run, "accuracy") for run in runs["fedara"]]
    for name, own in {"each client's largest class": largest, **scores}.items():
        print(f"| {name} |", " | ".join(f"{own[at]:.1f}" for at in np.argsort(largest)), "|")
    print(f"\nCorrelation with FedARA's score: {np.corrcoef(largest, scores['fedara'])[0, 1]:.2f}")
    show("pre accuracy (%)", scores, "fedara")


if __name__ == "__main__":
    scores = [largest_class(seed) for seed in range(200)]
    low, high = np.percentile(scores, [5, 95])
    print(f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}, 90% in {low:.1f} to {high:.1f}")
    if len(sys.argv) > 1:
        by_split(sys.argv[1])
