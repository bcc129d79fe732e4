"""Each method of a finished comparison against one of them, paired by seed, as a Markdown table.

python benchmarks/paired.py DIR BASELINE [STAGE [METRIC [SPLIT]]]
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from scipy.stats import ttest_rel

from fedpeel import Run
from fedpeel.comparison.index import Index


def by_method(folder):
    """Return each method's runs, in the order of their seeds."""
    runs = defaultdict(list)
    for member in Index.read(Path(folder)).runs:
        runs[f"{member.method} {member.settings}".strip()].append(Run(Path(folder, member.folder)))
    return {name: sorted(own, key=lambda run: run.settings["seed"]) for name, own in runs.items()}


def show(title, figures, baseline):
    """Print each method's mean and its gap to the baseline.

    `figures` has a number for each seed. A method may lack the baseline's last seeds.
    """
    print(f"\n| | {title} | less {baseline}, with its 95% interval |\n|---|---:|---:|")
    for method, own in figures.items():
        gap = ""
        if method != baseline:
            low, high = ttest_rel(own, figures[baseline][: len(own)]).confidence_interval()
            gap = f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"
        print(f"| {method} | {fmean(own):.1f} ± {stdev(own):.1f} | {gap} |")


def main(folder, baseline, stage="post", metric="accuracy", split="test"):
    scores = {
        method: [100 * run.score(metric, stage, split) for run in own]
        for method, own in by_method(folder).items()
    }
    show(f"{stage} {metric} (%)", scores, baseline)


if __name__ == "__main__":
    main(*sys.argv[1:])
