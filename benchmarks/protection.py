"""The tables of a finished `protection.toml`: what each key costs, and where the noise does harm.

python benchmarks/protection.py DIR
"""

import sys
from statistics import fmean, stdev

import pandas as pd
from paired import by_method
from scipy.stats import ttest_rel

NOISELESS = "GroupNorm"


def within_variance(runs):
    """Return the last post models' within-class variance (%), by layer (rows) and seed."""
    rows = (run.layers.query("metric == 'within_variance' and stage == 'post'") for run in runs)
    last = (own[own["round"] == own["round"].max()] for own in rows)
    return 100 * pd.concat([own.groupby("layer", sort=False).value.mean() for own in last], axis=1)


def gap(own, other):
    low, high = ttest_rel(own, other).confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"


def main(folder):
    runs = by_method(folder)
    scores = {name: [100 * run.accuracy["post"] for run in own] for name, own in runs.items()}
    layers = {name: within_variance(own) for name, own in runs.items()}
    rises = {
        name: (layers[name] - layers[NOISELESS]).mean(axis=1)
        for name, own in runs.items()
        if "privacy" in own[0].summary
    }

    def mean(name, key):
        return fmean(run.summary[key] for run in runs[name])

    print("| | accuracy (%) | less plain | upload (MB) | of plain | seconds | most harmed |")
    print("|---|---:|---:|---:|---:|---:|---|")
    for name, own in scores.items():
        harmed = rises[name].nlargest(2).items() if name in rises else ()
        cells = [
            name,
            f"{fmean(own):.1f} ± {stdev(own):.1f}",
            "" if name == "plain" else gap(own, scores["plain"]),
            f"{mean(name, 'bytes_up') / 1e6:.1f}",
            f"{mean(name, 'bytes_up') / mean('plain', 'bytes_up'):.3f}",
            f"{mean(name, 'seconds'):.0f}",
            ", ".join(f"`{layer}` {rise:+.0f}" for layer, rise in harmed),
        ]
        print(f"| {' | '.join(cells)} |")
    print("\nWithin-class variance (%) at each layer's input:")
    print(pd.DataFrame({name: own.mean(axis=1) for name, own in layers.items()}).T.round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
