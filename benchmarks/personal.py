"""`personal` against its baselines and without each of its parts, as Markdown tables.

python benchmarks/personal.py DATA OUT [SETTING ...] [--no-ablation]

DATA is the folder of the data sets. Each method gets the best of three learning rates, judged by
validation accuracy at its better stage on a separate seed. It is then measured on three other
seeds. Running the command again continues where it stopped.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev

from paired import by_method
from scipy.stats import ttest_rel

import fedpeel

COMMON = {"evaluate.every": 10, "analysis.every": 0, "engine": "inline", "threads": 1}
DOMAINS = {"data.train-samples": 500, "data.test-samples": 500}
LABELS = {"data.train-samples": 250, "data.test-samples": 250, "clients": 8}
LABELS |= {"partition": "dirichlet", "partition.alpha": 0.1}
FEW = {"data.train-samples": 64, "data.size": 64, "epochs": 1, "batch-size": 16, "freeze": ["norm"]}
FEW |= {"model": "resnet18", "model.weights": "hf://timm/resnet18.a1_in1k"}
RATES = [0.03, 0.1, 0.3]
SETTINGS = {
    "office_caltech": ("office_caltech", DOMAINS, RATES),
    "amazon_reviews": ("amazon_reviews", DOMAINS, RATES),
    "cifar100": ("cifar100", LABELS, RATES),
    "tiny_imagenet": ("tiny_imagenet", LABELS, RATES),
    "pre-trained": ("office_caltech", FEW, [0.003, 0.01, 0.03]),
}
TARGETS = list(SETTINGS)[:4]
LOCAL = f"{Path(__file__).with_name('local_average.py')}:LocalAverage"
BASELINES = {"local": LOCAL} | {name: name for name in ("fedavg", "fedbn", "fedbabu", "fedpac")}
ABLATIONS = {
    "no prototypes": {"name": "personal", "lambda": 0},
    "no prior": {"name": "personal", "prior": False},
    "no choice": {"name": "personal", "validation": 0},
}
STAGES = ("pre", "post")


def measure(name, data, out, ablate):
    """Tune and run every method in one setting, and return each method's runs in seed order."""
    source, settings, rates = SETTINGS[name]
    settings = COMMON | settings | {"data": str(data / source), "run-reports": False}
    strategies = BASELINES | {"personal": "personal"}
    if name in ("amazon_reviews", "pre-trained"):
        del strategies["fedbn"]  # with no BatchNorm that trains, it is FedAvg

    def compare(folder, methods, **more):
        fedpeel.compare(methods=methods, out=out / name / folder, quiet=True, **settings | more)
        return by_method(out / name / folder)

    def merit(run):
        scores = (run.score("accuracy", stage, "validation") or 0 for stage in STAGES)
        return max(scores) if run.summary["status"] == "finished" else 0

    chosen = {}
    for label, strategy in strategies.items():
        tuning = {"seed": 100, "lr": rates, "data.validation": 0.25}
        tried = compare(f"tuning-{label}", [{"strategy": strategy}], **tuning)
        chosen[label] = max((run for (run,) in tried.values()), key=merit).settings["lr"]
    methods = [
        {"label": label, "strategy": strategy, "lr": chosen.get(label, chosen["personal"])}
        for label, strategy in (strategies | (ABLATIONS if ablate else {})).items()
    ]
    return compare("test", methods, seed=[0, 1, 2])


def accuracies(runs, stages):
    """Return each seed's accuracy, at whichever of the stages has the higher mean."""
    return max(([100 * run.accuracy[stage] for run in runs] for stage in stages), key=fmean)


def gap(ours, theirs):
    if ours == theirs:
        return "the same"
    low, high = ttest_rel(ours, theirs).confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"


def show(results):
    """Print the tables. Each baseline is shown at its better stage, and `personal` at `post`."""
    columns = {}
    for name, runs in results.items():
        runs = {"fedbn": runs["fedavg"]} | runs
        columns[name] = {"local, not averaged": accuracies(runs["local"], ["pre"])}
        for label in filter(runs.get, [*BASELINES, "personal", *ABLATIONS]):
            stages = STAGES if label in BASELINES else ["post"]
            columns[name][label] = accuracies(runs[label], stages)
    if set(TARGETS) <= set(columns):
        columns["mean of four"] = {
            label: list(map(fmean, zip(*(columns[at][label] for at in TARGETS), strict=True)))
            for label in columns[TARGETS[0]]
        }

    def row(title, cells):
        print(f"| {title} | {' | '.join(cells)} |")

    row("accuracy (%)", columns)
    row("---", ["---:"] * len(columns))
    labels = list(next(iter(columns.values())))
    for label in labels[: labels.index("personal") + 1]:
        row(label, (f"{fmean(at[label]):.1f} ± {stdev(at[label]):.1f}" for at in columns.values()))
    best = [max((at[label] for label in BASELINES), key=fmean) for at in columns.values()]
    row("less the best baseline", map(gap, (at["personal"] for at in columns.values()), best))
    for label in filter(labels.count, ABLATIONS):
        row(f"{label}, less personal", (gap(at[label], at["personal"]) for at in columns.values()))
    for name, runs in results.items():
        print(f"\n{name}:")
        for label, (run, *_) in runs.items():
            flops = run.summary["flops"] / runs["fedavg"][0].summary["flops"]
            stages = (f"{at} {fmean(accuracies(runs[label], [at])):.1f}" for at in STAGES)
            print(f"- {label}: lr {run.settings['lr']}, {flops:.2f} × FLOPs,", *stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS))
    parser.add_argument("--no-ablation", action="store_true")
    given = parser.parse_args()
    show({at: measure(at, given.data, given.out, not given.no_ablation) for at in given.settings})


if __name__ == "__main__":
    main()
